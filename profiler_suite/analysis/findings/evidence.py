"""What the rules look at, and the figures that several of them derive from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler_suite import text
from profiler_suite.analysis.events.temporaries import Temporary
from profiler_suite.analysis.findings.settings import Cause, CurrentSettings
from profiler_suite.analysis.ops.kinds import OpKind, is_foreach, op_kind
from profiler_suite.analysis.ops.shapes import dtype_of, first_operand, tensor_shapes
from profiler_suite.analysis.ops.work import ModelledCalls, ideal_ms, modelled_calls, peak_gflops
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Line, Op, OpInputs, Phase, Timing
from profiler_suite.results.inspection import NearbyWait, StepSplit

TRIVIAL_SHARE = 0.05
MOSTLY = 0.5
NEARLY_ALL = 0.9
SMALL_CALL_MS = 0.025
SMALL_KERNEL_MS = 0.05
DISPATCH_MS = 0.001  # of an op's own time, whatever its tensors' size
TINY_ELEMENTS = 1024
MIN_TRACED_SHARE = 0.1  # of the cost that a finding names, in all lines together
MAX_ENTRY_MS = 0.04  # of torch's wrappers around `step`; more is the profiler's cost there, or a hook
_REASONS_FOR_PRODUCTS = {
    "root_inverse_shampoo": "It updates both factors and applies both roots at every step",
    "eigendecomposed_shampoo": "It rebuilds both roots at every step",
    "eigenvalue_corrected_shampoo": "It rotates into the eigenbasis and back at every step",
}


@dataclass
class Evidence:
    """All that is known of one step. A field is empty where that evidence does not exist."""

    step: Breakdown = field(default_factory=Breakdown)
    timing: Timing | None = None
    period: int | None = None
    is_regular: bool = True  # False: the period is only the mean gap between refreshes
    ceilings: Ceilings = field(default_factory=Ceilings)
    observed: Ceilings = field(default_factory=Ceilings)  # the best rates in the trace itself
    list_dtype: str | None = None  # of the tensors in foreach ops, which a trace does not record
    settings_for_cause: Callable[[Cause | None], CurrentSettings] = lambda cause: CurrentSettings()
    parameters: list[ParameterCost] = field(default_factory=list)
    parameter_bytes: int = 0
    temporary: Temporary | None = None  # only a large one
    communication_ms: float = 0.0
    split: StepSplit | None = None
    nearby_waits: list[NearbyWait] = field(default_factory=list)
    launching_share_of_idle: float = 1.0  # the rest has a cause that fewer calls would not touch
    torch_version: str | None = None
    optimizer: str = ""  # its class or the built-in's name; of the costliest part
    whole: str = "the step"  # what the shares are shares of, as messages name it
    has_config: bool = False  # its options are set in profsuite's config, and not in a script

    @property
    def step_ms(self) -> float:
        """The time of an amortized step: without the profiler, where that is known."""
        if self.timing:
            return self.timing.amortized_ms
        return self.step.profiled_ms if self.step.remainder_ms is None else self.step.ranked_ms + self.step.remainder_ms

    @property
    def on_device(self) -> bool:
        return self.step.ranked_by == "device"

    @property
    def unseen_ms(self) -> float:
        """The CPU time that the timed steps take and the profiled ones lack, where the two do not add up."""
        return max(0.0, self.step.remainder_ms or 0) if self.step.is_unreconciled else 0.0

    @property
    def state_bytes(self) -> int:
        return sum(cost.state_bytes or 0 for cost in self.parameters)

    def share(self, profiled_ms: float) -> float:
        """Return a time's share of the whole step. On a device that includes its idle time, unprofiled."""
        whole = max(self.step_ms, self.step.ranked_ms) if self.on_device else self.step.ranked_ms + self.unseen_ms
        return profiled_ms / whole if whole else 0.0

    def table_share(self, profiled_ms: float) -> float:
        """Return a time's share as the tables of ops and phases give it."""
        return profiled_ms / self.step.ranked_ms if self.step.ranked_ms else 0.0

    @property
    def table_whole(self) -> str:
        """The words for what the tables' shares are shares of."""
        part = "the device time in " if self.on_device else "the profiled part of " if self.unseen_ms else ""
        return part + self.whole

    def share_text(self, profiled_ms: float) -> str:
        return f"{text.percent(self.table_share(profiled_ms))} of {self.table_whole}"

    def cost_sentence(self, what: str, ops: list[Op]) -> str:
        """Give the share of some ops, costliest first, with their reason or leading call. `what` ends in its verb."""
        sentence = f"{what} {self.share_text(self_ms(ops))}"
        if op_kind(ops[0].name) is OpKind.PRODUCT and (reason := self._reason_for_products()):
            return f"{reason}. {sentence}."
        return f"{sentence}{led_by(ops[0], is_named=text.code(ops[0].name) in what)}."

    def _reason_for_products(self) -> str | None:
        current = self.settings_for_cause("products")
        if iterations := current.values.get("ns_steps"):
            return f"It runs {text.plural(iterations, 'Newton-Schulz iteration')} on each matrix at every step"
        return _REASONS_FOR_PRODUCTS.get(current.preconditioner or "")

    def ops(self, *kinds: OpKind) -> list[Op]:
        return [op for op in self.step.ops if op_kind(op.name) in kinds]

    @property
    def computes_factors(self) -> bool:
        return bool(self.ops(OpKind.DECOMPOSITION) or self.refresh_phase)

    @property
    def refresh_phase(self) -> Phase | None:
        return next((phase for phase in self.step.phases if phase.name == "refresh"), None)

    @property
    def is_refresh_timed(self) -> bool:
        return bool(self.timing and self.timing.refresh_ms is not None and self.period != 1)

    @property
    def refresh_ms(self) -> float:
        """The refresh's time in the profile."""
        return self.refresh_phase.ms if self.refresh_phase else self_ms(self.ops(OpKind.DECOMPOSITION))

    @property
    def refresh_share(self) -> float:
        if self.timing and self.is_refresh_timed:
            return 1 - self.timing.plain_ms / self.timing.amortized_ms
        return self.share(self.refresh_ms)

    @property
    def entry_ms(self) -> float:
        """The fixed cost of calling the step, as its first line shows it."""
        lines = (line for line in self.step.lines if line.is_entry and line.function.rpartition(".")[2] == "step")
        return min(MAX_ENTRY_MS, sum(line.share for line in lines) * self.step_ms)

    def line_with_most(self, amount: Callable[[Line], float], of_ms: float = 0.0) -> Line | None:
        """Return the statement with most of a cost, unless the statements lack nearly all of its `of_ms`."""
        lines = [line for line in self.step.lines if not line.is_entry and amount(line) > 0]
        return max(lines, key=amount) if sum(map(amount, lines)) > MIN_TRACED_SHARE * of_ms else None

    def line_calling(self, ops: list[Op]) -> Line | None:
        """Return the line that spends most in these ops; or the costliest, if they lead and no line's ops are known."""
        if ops and not any(line.ops for line in self.step.lines) and self.step.ops[0] in ops:
            return self.line_with_most(lambda line: line.ms)
        return self.line_with_most(lambda line: sum(line.ops.get(op.name, 0) for op in ops), self_ms(ops))

    def is_overhead(self, op: Op, inputs: OpInputs) -> bool:
        """Tell whether merging these calls on the CPU could save much of their time."""
        if self.on_device or op_kind(op.name) is OpKind.COMMUNICATION:
            return False
        is_small = op_kind(op.name) is OpKind.BOOKKEEPING or inputs.self_ms < SMALL_CALL_MS * inputs.calls
        return is_small or _only_calls_others(op, inputs)

    def is_small(self, op: Op, inputs: OpInputs) -> bool:
        """Tell whether these calls, or on a device their kernels, are small enough to gain from merging."""
        return inputs.self_ms < SMALL_KERNEL_MS * inputs.calls if self.on_device else self.is_overhead(op, inputs)

    def large_calls_ms(self, op: Op) -> float:
        return sum(inputs.self_ms for inputs in op.inputs if not self.is_small(op, inputs))

    def work_ms(self, op: Op) -> float:
        """Return the op's time on the CPU without the overhead of calling it."""
        if op_kind(op.name) is OpKind.BOOKKEEPING:
            return 0.0
        known = {id(group.inputs): group for group in modelled_calls(op, self.list_dtype)}
        small = [inputs for inputs in op.inputs if self.is_overhead(op, inputs) and not _only_calls_others(op, inputs)]
        return self.large_calls_ms(op) + sum(self._small_work_ms(inputs, known.get(id(inputs))) for inputs in small)

    def _small_work_ms(self, inputs: OpInputs, group: ModelledCalls | None) -> float:
        """Return the calls' time beyond dispatch; or at the ceilings, while the profiler's cost is in them."""
        call_ms = 0.0
        if group and group.is_leaf:
            call_ms = ideal_ms(group.work, peak_gflops(self.ceilings, group.work.dtype), self.ceilings.memory_gbps) or 0
        shapes = tensor_shapes(inputs.dims)
        is_tiny = inputs.dims is not None and all(math.prod(shape) < TINY_ELEMENTS for shape in shapes)
        beyond_ms = 0 if is_tiny or self.step.remainder_ms is None else inputs.self_ms - DISPATCH_MS * inputs.calls
        return min(inputs.self_ms, max(call_ms * inputs.calls, beyond_ms))


def _only_calls_others(op: Op, inputs: OpInputs) -> bool:
    # On the CPU a foreach op only loops over the ops inside it.
    return is_foreach(op.name) and inputs.self_ms < NEARLY_ALL * inputs.total_ms


def led_by(op: Op, is_named: bool = False) -> str:
    """Name an op with the shape of its costliest calls, as a clause."""
    shapes = first_operand(op.inputs[0].dims) if op.inputs else []
    if op_kind(op.name) is OpKind.DECOMPOSITION:  # a batch's length says nothing of the cost of each
        shapes = [shape[-2:] for shape in shapes]
    on_shape = f" on {text.shape(shapes[0])}" if len(shapes) == 1 else ""
    return on_shape and f", led by calls{on_shape}" if is_named else f", led by {text.code(op.name)}{on_shape}"


def self_ms(ops: list[Op]) -> float:
    return sum(op.self_ms for op in ops)


def total_ms(op: Op) -> float:
    """Return the op's time with that of the ops inside it."""
    return sum(inputs.total_ms for inputs in op.inputs)


def ms_in_dtype(ops: list[Op], dtype: str) -> float:
    return sum(inputs.self_ms for op in ops for inputs in op.inputs if dtype_of(inputs.types) == dtype)


def is_in_refresh(op: Op) -> bool:
    return op.phase == "refresh" and op.phase_share > MOSTLY
