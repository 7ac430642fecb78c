"""Rules about whether a measurement can be trusted."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from profiler_suite import text
from profiler_suite.analysis.findings.temporaries import TIMED_SHARE
from profiler_suite.analysis.ratios import log_margin
from profiler_suite.analysis.timing.annealing import MIN_CHANGE, Annealing
from profiler_suite.config.schema import Measure
from profiler_suite.results.common import Breakdown, Finding, Timing

LEAK_MIN_READINGS = 3
LEAK_GROWING_SHARE = 0.8
LEAK_MIN_BYTES = 10_000
HEAP_LEAK_MIN_READINGS = 5
HEAP_LEAK_MIN_BYTES = 16_000_000  # libraries keep less than this in buffers of their own
NOISY_RATIO = 1.7
DISTORTION_RATIO = 1.5
BUSY_MACHINE = "busy_machine"
_UNTIMED_IDS = ("non_finite", "no_op_step", "leak", "large_temporary", "not_compiled", "recompiles")


class MemoryReading(NamedTuple):
    """The memory in use after a step."""

    step: int
    live_bytes: int
    heap_bytes: int = 0
    timed_steps: int = 0  # so far; the heap bytes follow no other steps


def non_finite(detail: str) -> Finding:
    """Report NaN or infinity. `detail` says where it appeared."""
    return Finding(
        id="non_finite",
        message=f"{detail}, so the steps did not do their real work.",
        remedy="Lower the learning rate, raise epsilon or use a wider dtype.",
    )


def non_finite_by(step: int) -> Finding:
    return non_finite(f"The parameters hold NaN or infinity by step {step}")


def no_op_step(steps: int) -> Finding:
    return Finding(
        id="no_op_step",
        message=f"{text.plural(steps, 'step')} changed no parameter, so there is no real work to time.",
        remedy="Check that the learning rate is large enough for the dtype, and that step() writes to the parameters.",
        evidence={"steps": steps},
    )


def _keeps_growing(sizes: Sequence[int], min_bytes: int) -> bool:
    rises = [later > earlier for earlier, later in itertools.pairwise(sizes)]
    growth = sizes[-1] - sizes[0]
    late_growth = sizes[-1] - sizes[len(sizes) // 2]
    return (
        growth >= min_bytes and rises[-1] and statistics.fmean(rises) >= LEAK_GROWING_SHARE and late_growth > growth / 5
    )


def leak(readings: Sequence[MemoryReading]) -> Finding | None:
    """Detect live tensors, or else the process's memory, that keep growing."""
    live = [reading.live_bytes for reading in readings]
    heap = [reading.heap_bytes for reading in readings]
    if len(readings) >= LEAK_MIN_READINGS and _keeps_growing(live, LEAK_MIN_BYTES):
        what = "Live tensors grow"
        growth = live[-1] - live[0]
        steps = readings[-1].step - readings[0].step
    elif len(readings) >= HEAP_LEAK_MIN_READINGS and _keeps_growing(heap, HEAP_LEAK_MIN_BYTES):
        what = "The process's memory grows"
        growth = heap[-1] - heap[0]
        steps = readings[-1].timed_steps - readings[0].timed_steps
    else:
        return None
    return Finding(
        id="leak",
        message=f"{what} by {text.size(growth / steps)} a step: {text.size(growth)} over {steps:,} steps.",
        remedy="Find what is kept from step to step: a history, or tensors that still carry their autograd graph.",
        changes_results=False,
        evidence={"bytes_per_step": growth / steps},
    )


def busy_machine(waited_share: float, threads: int, times_hold: bool = False) -> Finding:
    """Report threads that waited for a core. With `times_hold`, only the profiled steps did."""
    waited = f"waited for a core for {text.percent(waited_share)} of"
    message = f"The machine was busy. Threads {waited} the time, so the times are too long."
    if times_hold:
        message = f"The machine was busy. The profiled steps {waited} their time. The step's time holds, "
        message += "but its ops and its cause are unknown."
    fewer_threads = ", or use fewer threads than there are free cores" if threads > 1 else ""
    return Finding(
        id=BUSY_MACHINE,
        message=message,
        remedy=f"Stop other work on the machine{fewer_threads}, and measure again.",
        evidence={"waited_share": waited_share},
    )


def busy_times(timings: Iterable[Timing | None], threads: int) -> Finding | None:
    """Detect a busy machine in any of several optimizers' times, and give the longest wait."""
    shares = [timing.waited_share for timing in timings if timing and timing.is_busy]
    return busy_machine(max(shares), threads) if shares else None


def withhold_times(step: Breakdown) -> None:
    """Empty a disturbed step's rankings. A wait falls on whichever op needs every thread, and not on all alike."""
    for name, value in msgspec.structs.asdict(Breakdown(ranked_by=step.ranked_by)).items():
        setattr(step, name, value)


def without_causes(busy: Finding, findings: Iterable[Finding]) -> list[Finding]:
    """Return the finding of a busy machine, and after it those that rest on no time."""
    kept = [msgspec.structs.replace(finding, saving_ms=None) for finding in findings if finding.id in _UNTIMED_IDS]
    for finding in kept:
        finding.message = finding.message.partition(TIMED_SHARE)[0]
    return [busy, *kept]


def annealed(annealing: Annealing | None, step_ms: float) -> Finding | None:
    """Report refreshes whose frequency changes as training goes on. `step_ms` is the step as it was timed."""
    if not annealing or (annealing.early_ms and 1 / MIN_CHANGE < annealing.early_ms / step_ms < MIN_CHANGE):
        return None
    message = f"Its refreshes become {'rarer' if annealing.is_falling else 'more frequent'} as it goes on"
    if annealing.early_ms is None:
        message += f", as a tiny copy showed by step {annealing.by_step:,}. The figures hold only for its first steps."
        remedy = "To see a later step's cost, set its schedule's options to the value that they end at."
        return Finding(id="drift", message=message, remedy=remedy)
    message += f": a step takes {text.duration(annealing.early_ms)} at first. "
    message += f"The figures are those after step {annealing.by_step:,}."
    evidence = {"early_ms": annealing.early_ms, "growth": step_ms / annealing.early_ms}
    return Finding(id="drift", message=message, remedy="In a short run, expect the early cost.", evidence=evidence)


def is_noisy(timing: Timing) -> bool:
    return log_margin(timing) > math.log(NOISY_RATIO)


def how_to_quieten(measure: Measure, threads: int, rounds_taken: int) -> str:
    """Advise on noise, with only what would help: more rounds are of no use to a run that ran out of seconds."""
    key, value = ("rounds", measure.rounds) if rounds_taken >= measure.rounds else ("seconds", measure.seconds_each)
    one_thread = "set `measure.threads: 1`, " if threads > 1 else ""
    return f"Stop other work on the machine, {one_thread}or raise `measure.{key}` above {value:g}."


def noisy(timing: Timing, remedy: str) -> Finding | None:
    """Detect a step time whose interval is too wide to act on."""
    if not is_noisy(timing):
        return None
    low, high = timing.amortized_ci_ms
    return Finding(
        id="noisy",
        message=f"The step time is uncertain: its interval runs from {text.duration(low)} to {text.duration(high)}.",
        remedy=remedy,
        evidence={"relative_width": (high - low) / timing.amortized_ms},
    )


def profiler_distortion(ratio: float | None, is_removed: bool) -> Finding | None:
    """Detect a step whose time under the profiler is far from its usual one. `ratio` is the first over the second."""
    if ratio is None or 1 / DISTORTION_RATIO <= ratio <= DISTORTION_RATIO or (is_removed and ratio < 1):
        return None
    if ratio < 1:
        remedy = "The profiled steps did less work, or the machine's speed changed; measure again."
    elif is_removed:
        remedy = "Only the timeline and the traces hold this cost. It has been removed from the ops and phases."
    else:
        remedy = "The timeline and the traces hold this cost; the step time was taken without it."
    message = f"Under the profiler a step took {text.times(ratio)} its usual time."
    return Finding(id="profiler_distortion", message=message, remedy=remedy, evidence={"ratio": ratio})
