"""From what was seen of a training loop to its result."""

import contextlib
import functools
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from profiler_suite import store, text
from profiler_suite.commands.inspect import Examined, Request, examine
from profiler_suite.diagnose import guards
from profiler_suite.diagnose.drift import STRETCHES, TimedStep, drift
from profiler_suite.diagnose.findings import by_saving
from profiler_suite.errors import TraceError
from profiler_suite.experiments.lines import add_lines
from profiler_suite.experiments.unprofiled import Observations, remainder_warning, without_profiler
from profiler_suite.instruments.ceilings import machine_ceilings
from profiler_suite.instruments.device import describe_environment
from profiler_suite.instruments.event_cost import measure_event_cost
from profiler_suite.instruments.profiler import is_profiling
from profiler_suite.instruments.state import StateCounter
from profiler_suite.results.common import Breakdown, Ceilings, Finding
from profiler_suite.results.inspection import ScriptRun, TraceResult, TrainingTimes
from profiler_suite.timing.weights import kind_weights
from profiler_suite.trace.optimizers import StepKinds, step_kinds
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.retiming import TYPICAL_COST, EventCost
from profiler_suite.trace.scopes import optimizer_steps
from profiler_suite.trace.tree import Trace
from profiler_suite.watching.steps import OptimizerSteps

STEPS_PER_STATE_SAMPLE = 25
STARTUP_STEPS = 3
STARTUP_RATIO = 10
_LONGER_WINDOW = "raise --steps if some steps do work that the window missed"

Refreshes = tuple[tuple[str, int], ...]  # of an iteration: each optimizer's scope, and its schedule's position


@dataclass(frozen=True)
class Iteration:
    step: int
    ms: float
    optimizer_ms: float
    forward_ms: float
    backward_ms: float
    refreshes: Refreshes = ()


@dataclass
class Observed:
    trace: Path
    rank: int | None
    top_k: int
    skip: int
    wanted: int
    steps: int = 0
    profiled: int = 0
    window: Trace | None = None
    moved: bool = True
    finite: bool = True
    optimizer: Any = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    iterations: list[Iteration] = field(default_factory=list)
    traced: Counter[Refreshes] = field(default_factory=Counter)  # iterations that were traced, and so not timed
    optimizers: dict[str, OptimizerSteps] = field(default_factory=lambda: defaultdict(OptimizerSteps))  # by scope
    started_in: Path = field(default_factory=Path.cwd)
    state_samples: list[guards.MemoryReading] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, iteration: Iteration) -> None:
        self.iterations.append(iteration)
        if len(self.iterations) % STEPS_PER_STATE_SAMPLE == 1:
            self.state_samples.append(guards.MemoryReading(iteration.step, self.state_bytes()))

    def read_window(self, folder: Path) -> None:
        self.window = read_trace(folder / self.trace, parts=1)
        for name, calls in optimizer_steps(self.window).items():
            if name in self.optimizers and self.optimizers[name].profiled == len(calls):
                self.optimizers[name].learn_from(step_kinds(self.window, name, calls))

    def state_bytes(self) -> int:
        return StateCounter(parameters_of(self.optimizer)).by_optimizer([self.optimizer])[0]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def summarize_script(seen: Observed, ending: str | None) -> tuple[ScriptRun, store.Timelines]:
    path, warnings = seen.trace.as_posix(), list(seen.warnings)
    examined = Examined(TraceResult(path=""))
    if seen.window is not None:
        knobs = {name: steps.knobs for name, steps in seen.optimizers.items()}
        break_down = functools.partial(_break_down, seen, _event_cost(seen))
        examined = examine(seen.window, path, Request(None, _ceilings(seen), True, knobs), break_down)
        warnings += [
            warning for step in examined.result.optimizer_steps for warning in remainder_warning(step, _LONGER_WINDOW)
        ]
    if seen.profiled < seen.wanted:
        warnings.append(
            f"the script {ending or 'ended early'} after {text.plural(seen.steps, 'step')}, so {seen.profiled} of "
            f"{seen.wanted} were profiled; the window opens after {seen.skip} (--skip, --steps)"
        )
    elif ending:
        warnings.append(f"the script {ending} after {text.plural(seen.steps, 'step')}; the window was complete")
    result = examined.result
    if result.ops and _lacks_kernels(seen, result):
        warnings.append(f"the profiler recorded no kernels on {seen.device}, so ops are ranked by host time")
    result.rank, result.partial = seen.rank, result.partial or seen.profiled < seen.wanted
    result.training = _times(seen, result)
    if result.training.steps_timed and result.training.forward_ms is None:
        warnings.append("the forward time is unknown: no module was called outside compiled code")
    if (result.period or 1) > 1 and seen.iterations and not any(one.refreshes for one in seen.iterations):
        warnings.append("no refresh is known to lie among the timed steps, so their mean may lack it; train for longer")
    result.warnings += warnings
    result.findings = _invalid(seen) + by_saving(result.findings + _guards(seen, result, result.training))
    return ScriptRun(created=store.now(), traces=[result], top_k=seen.top_k), {path: examined.timelines}


def _event_cost(seen: Observed) -> EventCost:
    if seen.device.type == "cpu" and not is_profiling():
        with contextlib.suppress(TraceError, RuntimeError):
            return measure_event_cost(full=True)
    return TYPICAL_COST


def _break_down(seen: Observed, cost: EventCost, trace: Trace, name: str, kinds: StepKinds) -> tuple[Breakdown, Trace]:
    steps = seen.optimizers.get(name)
    observations = Observations(
        None, {}, cost, why_no_lines="it steps inside another optimizer, whose lines hold its time"
    )
    if steps is not None:
        observations = steps.observations(kind_weights(kinds.kinds, kinds.schedules), cost)
    if seen.device.type != "cpu" and not len(trace.device):
        observations = Observations(None, {}, cost, why_no_lines="no kernels were recorded, so lines have no cost")
    step, timed_trace = without_profiler(trace, kinds, observations)
    add_lines(step, kinds, observations, seen.started_in)
    return step, timed_trace


def _lacks_kernels(seen: Observed, result: TraceResult) -> bool:
    return seen.device.type != "cpu" and not result.device_total_us


def _ceilings(seen: Observed) -> Ceilings | None:
    if seen.rank is not None or seen.device.type not in ("cpu", "cuda"):
        return None  # other ranks are using the machine
    try:
        with torch.random.fork_rng([seen.device] if seen.device.type == "cuda" else []):  # the caller may train on
            return machine_ceilings(seen.device, describe_environment(seen.device))
    except RuntimeError:
        return None  # the model may have left too little memory


def _steady(iterations: list[Iteration]) -> list[Iteration]:
    """Without early iterations that took far longer than any later one, as compiling does."""
    later = max((one.ms for one in iterations if one.step > STARTUP_STEPS), default=None)
    return [one for one in iterations if later is None or one.ms <= STARTUP_RATIO * later]


def _times(seen: Observed, result: TraceResult) -> TrainingTimes:
    timed = _steady(seen.iterations)
    times = TrainingTimes(steps_seen=seen.steps, steps_timed=len(timed), steps_profiled=seen.profiled)
    times.state_bytes = seen.state_bytes()
    if timed:
        times.optimizer_samples_ms = [one.optimizer_ms for one in timed]
        # The timed iterations of each kind stand in for the traced ones, or refreshes would lose or gain weight.
        alike = Counter(one.refreshes for one in timed)
        weights = [1 + seen.traced[one.refreshes] / alike[one.refreshes] for one in timed]
        times.optimizer_ms = statistics.fmean(times.optimizer_samples_ms, weights)
        times.iteration_ms = statistics.fmean([one.ms for one in timed], weights)
        # With no module or no call of backward, there was nothing to hook.
        times.forward_ms = statistics.fmean([one.forward_ms for one in timed], weights) or None
        times.backward_ms = statistics.fmean([one.backward_ms for one in timed], weights) or None
        if len(result.optimizer_steps) == 1 and times.optimizer_ms > 0 and not _lacks_kernels(seen, result):
            step = result.optimizer_steps[0]
            # Profiled steps do not synchronize, so their launches hide behind the backward pass's kernels.
            host_ms = step.total_cpu_us / step.calls / 1000 if step.ranked_by == "device" else 0
            if step.period in (None, 1) or any(one.refreshes for one in timed):
                times.profiler_overhead = max(step.profiled_ms, host_ms) / times.optimizer_ms
    return times


def _invalid(seen: Observed) -> list[Finding]:
    if seen.profiled and not seen.finite:
        return [guards.non_finite_by(seen.skip + seen.profiled)]
    return [guards.no_op_step(seen.profiled)] if seen.profiled and not seen.moved else []


def _guards(seen: Observed, result: TraceResult, times: TrainingTimes) -> list[Finding]:
    # The rest of the iteration serves as the probe.
    steps = [
        TimedStep(one.step, one.optimizer_ms, max(1e-6, one.ms - one.optimizer_ms)) for one in _steady(seen.iterations)
    ]
    found = (
        drift(steps) if len(steps) >= 3 * STRETCHES else None,
        guards.leak(seen.state_samples),
        guards.profiler_distortion(times.profiler_overhead, all(step.adds_up for step in result.optimizer_steps)),
    )
    return [finding for finding in found if finding]
