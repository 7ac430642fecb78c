"""What several kinds of document hold."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from profiler_suite import presentation_hook
from profiler_suite.live_objects import stored_json

SCHEMA_VERSION = 1
OUTSIDE_OPS = "(outside any op)"  # stands for an op's name
TF32 = "tf32"  # among the dtypes of the ceilings
MAX_REMAINDER = 0.05  # of the timed step
MISLEADING_SLOWDOWN = 3  # a step may do other work under the profiler; page faults alone can make it twice as slow
DISTURBED_SHARE = 0.05  # of a step, spent waiting for a core
DISTURBED_MS = 0.25  # other work takes a core for longer than this; shorter waits are the system's own
BUSY_SHARE = 0.1  # of a figure, after disturbed steps were dropped where they could be

Status = Literal["ok", "failed", "invalid"]


def is_disturbed(ms: float, waited_ms: float) -> bool:
    return waited_ms > max(DISTURBED_MS, DISTURBED_SHARE * ms)


class Finding(Struct, kw_only=True):
    """A cause of cost, or a reason to distrust a figure, with its remedy."""

    id: str
    message: str
    remedy: str
    saving_ms: float | None = None  # an upper bound, per amortized step
    measured_speedup: float | None = None
    changes_results: bool | None = None  # None: the remedy leaves the optimizer alone, or it depends
    evidence: dict[str, float] = {}
    outside_optimizer: bool = False  # about the rest of the training step
    location: str | None = None  # "file:line"
    cause: str | None = None  # which settings are its remedies


class Ceilings(Struct, kw_only=True):
    """The highest rates that a machine reaches."""

    matmul_gflops: dict[str, float] = {}  # by dtype
    memory_gbps: float | None = None
    cache_gbps: float | None = None

    def with_tf32(self) -> "Ceilings":
        """Return the ceilings for float32 products that run in TF32. If that was not measured, they have none."""
        gflops = {dtype: peak for dtype, peak in self.matmul_gflops.items() if dtype != "float32"}
        return msgspec.structs.replace(
            self, matmul_gflops=gflops | ({"float32": gflops[TF32]} if TF32 in gflops else {})
        )


class Rate(Struct, kw_only=True):
    """An op's achieved FLOP and byte rates, timed with the ops inside it."""

    bound: Literal["compute", "memory"]
    gflops: float
    gbps: float
    ceiling_share: float | None = None
    against_cache: bool = False  # the share is of the cache's bandwidth, since it beat memory's
    approximate: bool = False


class OpInputs(Struct, kw_only=True):
    """The calls of one op that had the same input shapes."""

    dims: list[Any] | None
    types: list[str]
    calls: float
    self_ms: float
    total_ms: float
    fastest_ms: float  # of one call, with the ops inside it
    seen: int = 0  # how many of these calls were recorded

    @property
    def signature(self) -> str:
        """A key that tells these calls from the op's others, since the shapes themselves are lists."""
        return repr((self.dims, self.types))


class Op(Struct, kw_only=True):
    """One op's cost in an amortized step."""

    name: str
    calls: float
    self_ms: float
    share: float
    self_ci_ms: tuple[float, float] | None = None
    phase: str = "other"  # where most of its time goes
    phase_share: float = 1.0
    inputs: list[OpInputs] = []
    rate: Rate | None = None


class Phase(Struct, kw_only=True):
    """A named part of a step, such as the refresh."""

    name: str
    ms: float
    share: float


class Wait(Struct, kw_only=True):
    """The calls of one op in which the host waits for the device."""

    op: str
    calls: float
    ms: float
    location: str | None = None  # "file:line", where stacks were recorded
    inside: str | None = None  # the op that its caller wrote


class HostTransfer(Struct, kw_only=True):
    """One op's copies between host and device, in one direction."""

    to_device: bool
    pinned: bool | None  # the host's memory; None where the trace does not say
    op: str | None
    calls: float
    ms: float
    exposed_ms: float  # while no kernel or earlier copy runs
    bytes: float | None


class SubclassDispatch(Struct, kw_only=True):
    """The Python code of a tensor subclass, which runs for each op on it."""

    name: str  # of its row among the ops
    calls: float
    host_share: float


class Line(Struct, kw_only=True):
    """A line of the optimizer's own code. It has the time of the libraries that it calls, and not of other lines."""

    file: str
    line: int
    code: str | None  # None: there is no source
    ms: float
    share: float
    function: str = ""
    refresh_ms: float = 0.0  # the part of `ms` that plain steps do not spend
    ops: dict[str, float] = {}  # its costliest ops' self time, where known
    compiled: bool = False  # it calls compiled code
    largest_allocation_bytes: int = 0  # only on the line that makes the largest of a step

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_entry(self) -> bool:
        """Whether it is a function's first line, which holds only the cost of being called."""
        return (self.code or "").startswith(("@", "def "))


class Function(Struct, kw_only=True):
    """The source around a function's costly lines, kept so that a stored run can show it."""

    file: str
    name: str
    ms: float
    source: list[tuple[int, str]]  # each line's number and text


class Breakdown(Struct, kw_only=True):
    """Where the time of one amortized step goes. `ops` and `outside_ops_ms` add up to `ranked_ms`."""

    ranked_by: Literal["cpu", "device"] = "cpu"
    ranked_ms: float = 0.0
    profiled_ms: float = 0.0  # on a device: the step's own work there, and the device's idle time meanwhile
    outside_ops_ms: float = 0.0
    # The timed step less `ranked_ms`: on a device, its idle time. None: all times are as the profiler saw them.
    remainder_ms: float | None = None
    slowdown: float = 1.0  # the ops took this many times the timed step, beyond noise, and were scaled down to it
    steps_seen: int = 0
    device_busy_ms: float | None = None
    launches: float = 0.0
    phases: list[Phase] = []
    ops: list[Op] = []
    host_waits: list[Wait] = []
    host_transfers: list[HostTransfer] = []
    subclass_dispatch: SubclassDispatch | None = None
    block_ms: dict[str, float] = {}  # built-ins only: time by block shape
    lines: list[Line] = []
    functions: list[Function] = []
    lines_note: str | None = None  # why lines are missing, or what limits them

    @property
    def has_shapes(self) -> bool:
        return any(inputs.dims is not None for op in self.ops for inputs in op.inputs)

    @property
    def adds_up(self) -> bool:
        """Whether its ops add up to the timed step, as far as noise explains."""
        if self.remainder_ms is None or self.slowdown > 1:
            return False
        return abs(self.remainder_ms) <= MAX_REMAINDER * (self.ranked_ms + self.remainder_ms)

    @property
    def is_unreconciled(self) -> bool:
        """Whether its ops differ from a timed step. A device's remainder is only its idle time."""
        return self.ranked_by == "cpu" and self.remainder_ms is not None and not self.adds_up


class Timing(Struct, kw_only=True):
    """An optimizer's step times, without a profiler."""

    plain_ms: float
    refresh_ms: float | None
    amortized_ms: float
    amortized_ci_ms: tuple[float, float]
    total_s: float | None
    first_step_ms: float | None = None
    startup_ms: float | None = None  # early steps that took far longer than steady ones, as compiling does
    waited_share: float = 0.0  # of `amortized_ms`, spent waiting for a core

    @property
    def is_busy(self) -> bool:
        """Whether other work on the machine has lengthened these times."""
        return self.waited_share > BUSY_SHARE


class Memory(Struct, kw_only=True):
    """An optimizer's memory."""

    state_bytes: int
    peak_bytes: int | None = None  # state, work buffers and temporaries; not parameters or gradients
    allocations: float | None = None  # per amortized step


class Difference(Struct, kw_only=True):
    """Where two optimizers' updates first differ."""

    step: int
    tensor: str


class ResultsCheck(Struct, kw_only=True):
    """Whether two optimizers make the same updates from the same gradients."""

    same_results: bool | None = None
    update_error: float | None = None  # of the tensor that differs most, relative to the base's
    rounding_error: float | None = None  # the same, between the base and itself on nudged gradients
    first_difference: Difference | None = None
    steps_compared: int | None = None
    results_note: str | None = None

    def copy_results_check(self, source: "ResultsCheck") -> None:
        for name in ResultsCheck.__struct_fields__:
            setattr(self, name, getattr(source, name))


class PartResult(Struct, kw_only=True):
    """One of the optimizers that a split optimizer steps in order."""

    name: str
    tensors: int | None  # None: it does not say which it holds
    state_bytes: int
    optimizer: str  # the built-in's name, or the class
    parameter_count: int | None = None
    parameters: list[str] = []
    period: int | None = None
    time: Timing | None = None
    settings: dict[str, Any] = {}


class Environment(Struct, kw_only=True):
    """The machine and the software that were measured."""

    profsuite: str
    python: str
    torch: str
    system: str
    cpu: str
    cores: int
    threads: int
    device: str
    device_name: str
    cache_bytes: int

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]


class Document(Struct, kw_only=True, tag_field="kind"):
    """The result of a command. Its kind is the command's name."""

    has_points: ClassVar[bool] = False  # runs of their own, inside its folder

    schema_version: int = SCHEMA_VERSION
    created: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def trace_files(self) -> list[str]:
        """Return the paths that it gives to the traces in its run's folder."""
        return []

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        return dict(msgspec.json.decode(stored_json(self)))

    def to_records(self) -> list[dict[str, Any]]:
        """Return its main table as flat rows, as `pandas.DataFrame` takes them."""
        return list(presentation_hook.of_kind(self.kind).records(self))

    def __repr__(self) -> str:
        return str(presentation_hook.of_kind(self.kind).short_repr(self))

    def _repr_html_(self) -> str:
        return str(presentation_hook.of_kind(self.kind).html_fragment(self))


class Timeline(Struct, kw_only=True):
    """One step, for the HTML report. A span is (row, start µs, duration µs, index into `labels`, calls merged)."""

    title: str
    rows: list[str]
    labels: list[tuple[str, str, str]]  # name, shapes, phase
    spans: list[tuple[int, float, float, int, int]]
    note: str = ""
