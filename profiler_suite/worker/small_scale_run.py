"""What an optimizer shows on small real tensors, which says how it can be weighed on large ones."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.measure.block_counts import weight_bytes
from profiler_suite.measure.protocol import OptimizerAssignment
from profiler_suite.measure.selection import by_kind, count_tensors, first_tensors
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.counters import telling_steps
from profiler_suite.worker.dry_run import DryRun, DryRunMemory, DryRunSetup, MemoryUnknown
from profiler_suite.worker.instruments.meta_device import RecordedValues
from profiler_suite.worker.parts import Part
from profiler_suite.worker.period_hints import PERIOD_OPTION, START_OPTION, hints
from profiler_suite.worker.workloads.targets import import_target, signature_of

SMALL_AXIS = 16
WATCHED_STEPS, WATCH_S = 260, 1.0  # with no option that hints at a period
MIN_WATCHED_STEPS = 32
HINTED_WATCH_S, UNHASTENED_WATCH_S = 8.0, 1.5  # the second, if its refresh can be brought forward
HASTENED_PERIOD = 2
FEW_STEPS = 6
MAX_TENSORS = 2000  # where a target refuses a part of its model
COPIES = 8
MAX_LATE_STATES = 32
STEPS_AROUND = 3  # taken on each side of a step that is jumped to
WORK_TOLERANCE = 1.2


@dataclass
class SmallScaleRun:
    spec: OptimizerSpec  # with its first refresh brought forward, where that leaves its state as it is
    steps: int  # after these, nothing new happens
    period: int  # of the entry as it was given
    weight: DryRunMemory
    answers: RecordedValues = field(default_factory=RecordedValues)
    is_complete: bool = True  # it went past every refresh that its options hint at
    is_growing: bool = False
    watched_steps: int | None = None  # None: its code is known
    jumps: dict[int, int] = field(default_factory=dict)  # to the late steps at which it makes more state
    works_on_meta: bool = False
    takes_subsets: bool = True
    state_adds_up: bool = True
    work_adds_up: bool = True
    passing_per_byte: float = 0.0  # of weights: temporaries that are made for all tensors at once, as foreach does
    fixed_bytes: int = 0  # of state that it keeps once, whatever its tensors


def shrunk(parameter: Parameter) -> Parameter:
    return msgspec.structs.replace(parameter, shape=tuple(min(length, SMALL_AXIS) for length in parameter.shape))


def run_at_small_scale(bench: DryRunSetup, share: OptimizerAssignment) -> SmallScaleRun:
    small = list(map(shrunk, share.parameters))
    alike = by_kind(small, by_name=False)
    tensors = [first_tensors(group, 1)[0] for group in alike]
    takes_subsets = True
    try:
        found = _watch(bench, share.spec, tensors)
    except MemoryUnknown:
        raise
    except Exception:
        tensors = first_tensors(small, MAX_TENSORS)
        takes_subsets = False
        found = _watch(bench, share.spec, tensors)
    if found.steps > FEW_STEPS or not found.is_complete:
        with contextlib.suppress(Exception):  # it may refuse so short a period
            found = _hastened(bench, found, tensors)
    if not found.is_complete:
        raise MemoryUnknown(f"its first refresh, after about {found.period:,} steps, is too far off to reach")
    if found.is_growing:
        raise MemoryUnknown(f"its state still grows after {found.steps:,} steps")
    if found.watched_steps:
        _add_late_state(bench, found, tensors)
    with contextlib.suppress(Exception):  # whatever stops it, real tensors are left
        on_meta = DryRun(bench, found.spec, tensors, found.answers, True, found.jumps).weigh(found.steps)
        found.works_on_meta = on_meta.state_bytes == found.weight.state_bytes
    found.takes_subsets = takes_subsets
    if takes_subsets and share.spec.target:
        commonest = max(alike, key=lambda group: (count_tensors(group) > 1, len(group[0].shape), count_tensors(group)))
        try:
            _try_copies(bench, found, commonest)
        except Exception:
            found.takes_subsets = False
    return found


def _watch(bench: DryRunSetup, spec: OptimizerSpec, tensors: list[Parameter], briefly: bool = False) -> SmallScaleRun:
    answers = RecordedValues()
    run = DryRun(bench, spec, tensors, answers, on_meta=False)
    hinted = [hints(part.optimizer) for part in run.parts]
    period = max(spec.period or 1, *(hint for (_, hint), _ in hinted))
    needed = max(start for _, start in hinted) + 2 * period + 2
    is_known = briefly or not any(part.needs_watching for part in run.parts)
    limit_s = UNHASTENED_WATCH_S if _sooner(spec) else HINTED_WATCH_S
    began = time.monotonic()
    seen = set[object]()
    changes = list[int]()
    grown = list[int]()
    while (seconds := time.monotonic() - began) < limit_s or len(run.steps) < FEW_STEPS:
        usual = 0 if is_known else WATCHED_STEPS if seconds < WATCH_S else MIN_WATCHED_STEPS
        if len(run.steps) >= max(needed, usual, 2 * max(grown, default=0) * (len(run.steps) < WATCHED_STEPS)):
            break
        live_bytes = run.tally.live_bytes
        run.step()
        shown = {*run.steps[-1].names, ("peak", run.tally.peak_bytes), ("live", run.tally.live_bytes)}
        if not shown <= seen:
            changes.append(len(run.steps))
            grown += [len(run.steps)] * (run.tally.live_bytes > live_bytes)
        seen |= shown
    watched = len(run.steps)
    return SmallScaleRun(
        spec,
        steps=min(watched, changes[-1] + 1),
        period=max(period, _period_shown(run)),
        weight=run.weigh(),
        answers=answers,
        is_complete=watched >= needed,
        watched_steps=watched if any(map(_may_add_state, run.parts)) else None,
        is_growing=len(grown) > FEW_STEPS and 2 * grown[-1] - grown[-2] > watched,
    )


def _may_add_state(part: Part) -> bool:
    """torch's own optimizers, and ours, make all their state in their first step."""
    return part.needs_watching and not type(part.optimizer).__module__.startswith("torch.optim.")


def _add_late_state(bench: DryRunSetup, found: SmallScaleRun, tensors: list[Parameter]) -> None:
    """Jump to each step at which something new may begin, and keep the jumps after which the state is larger."""
    run = DryRun(bench, found.spec, tensors, RecordedValues(), on_meta=False)
    held = run.weigh(found.steps).state_bytes
    counted = found.steps
    late = list[int]()
    pending = set(telling_steps([part.optimizer for part in run.parts], found.steps))
    while pending:
        pending.remove(step := min(pending))
        live_bytes = run.tally.live_bytes
        run.jumps, counted = _jump(run.jumps, len(run.steps), counted, step)
        try:
            for _ in range(2 * STEPS_AROUND + 1):
                run.step()
        except Exception:  # it may refuse to go past its last step
            break
        if run.tally.live_bytes > live_bytes and (state := run.weigh().state_bytes) > held:
            held = state
            late.append(step)
            pending.add(step + late[0])  # it may do so at every multiple
        if len(late) > MAX_LATE_STATES:
            raise MemoryUnknown(f"its state still grows after {step:,} steps")
    counted = found.steps
    for step in late:
        found.jumps, counted = _jump(found.jumps, found.steps, counted, step)
        found.steps += 2 * STEPS_AROUND + 1
    if late:
        found.weight = DryRun(bench, found.spec, tensors, found.answers, False, found.jumps).weigh(found.steps)


def _jump(jumps: dict[int, int], taken: int, counted: int, step: int) -> tuple[dict[int, int], int]:
    """The jumps with one more, which the next step makes, and the count once the steps around `step` are taken."""
    ahead = max(0, step - STEPS_AROUND - 1 - counted)
    return jumps | {taken + 1: ahead}, counted + ahead + 2 * STEPS_AROUND + 1


def _period_shown(run: DryRun) -> int:
    """Roughly: it only sizes the sample that is timed."""
    ops = Counter(work.ops for work in run.steps[2:])
    return max(1, ops.total() // ops[max(ops)]) if ops and ops[max(ops)] > 1 else 1


def _sooner(spec: OptimizerSpec) -> dict[str, int]:
    """Options that would bring its first refresh forward."""
    arguments = signature_of(import_target(spec.target)) if spec.target else None
    return {
        name: HASTENED_PERIOD
        for name, value in ({one.name: one.default for one in arguments or ()} | spec.options).items()
        if type(value) is int and value > HASTENED_PERIOD and (PERIOD_OPTION.search(name) or START_OPTION.search(name))
    }


def _hastened(bench: DryRunSetup, slow: SmallScaleRun, tensors: list[Parameter]) -> SmallScaleRun:
    if not (sooner := _sooner(slow.spec)):
        return slow
    spec = msgspec.structs.replace(slow.spec, options=slow.spec.options | sooner, period=None)
    fast = _watch(bench, spec, tensors, briefly=True)
    fast.period, fast.watched_steps = slow.period, slow.watched_steps
    return fast if not slow.is_complete or fast.weight.state_bytes == slow.weight.state_bytes else slow


def is_as_much_work(effort: int, expected: int) -> bool:
    return expected / WORK_TOLERANCE <= effort <= expected * WORK_TOLERANCE


def _try_copies(bench: DryRunSetup, found: SmallScaleRun, alike: list[Parameter]) -> None:
    """How the cost goes with the number of tensors."""

    def weigh(tensors: list[Parameter]) -> DryRunMemory:
        return DryRun(bench, found.spec, tensors, RecordedValues(), False, found.jumps).weigh(found.steps)

    if (count := min(COPIES, count_tensors(alike))) < 2:
        return
    one, two, many = (weigh(first_tensors(alike, n)) for n in (1, 2, count))
    found.state_adds_up = many.state_bytes - one.state_bytes == (count - 1) * (two.state_bytes - one.state_bytes)
    if count > 2:
        found.passing_per_byte = max(0, many.passing_bytes - two.passing_bytes) / weight_bytes(
            first_tensors(alike, count - 2)
        )
    found.work_adds_up = is_as_much_work(many.effort, count * one.effort)
    first, second = first_tensors(alike, 2)
    other = msgspec.structs.replace(second, shape=tuple(2 * length for length in second.shape))
    found.fixed_bytes = one.state_bytes + weigh([other]).state_bytes - weigh([first, other]).state_bytes
