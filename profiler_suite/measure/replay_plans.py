"""Which steps the replays of two optimizers take, and on which tensors."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.pacing import replayed_steps
from profiler_suite.measure.protocol import LESS_SHRUNK_LENGTHS, Job, ReplayPlan

LONG_STEPS = 1100  # past whatever happens at step 1,000
MAX_NAMED_STEP = 20_000
QUICK_REPLAY_S = 2  # a long replay keeps the real shapes if their steps take no longer
TENSORS_OF_A_KIND = 2  # in a long replay
_STEP_OPTION = re.compile(r"step|warm|iter|start|freq|period|every|interval|after|until|gap|delay|^t_")


def steps_for(sides: Sequence[Measurement]) -> list[int]:
    schedules = [schedule for side in sides for schedule in side.schedules]
    unwatched = [part.unwatched_period for side in sides if side.warm_up for part in side.warm_up.parts]
    return replayed_steps(schedules, max(unwatched))


def long_plans(
    sides: Sequence[Measurement], tensors: list[list[str]], short: list[int], step_s: float, limit_s: float
) -> Iterator[list[ReplayPlan]]:
    """Each side's plan for a long replay, and others to fall back on if that one fails."""
    few = _few_of_each_kind([side.job for side in sides], tensors)
    for count in dict.fromkeys([max(LONG_STEPS, round(1.1 * _last_named_step(sides))), LONG_STEPS]):
        steps = tuple(sorted({*range(1, count + 1), *short}))
        quick_share = QUICK_REPLAY_S / (len(steps) * step_s)  # of the model
        shrunk_less = _largest_foreign_matrices(sides[0].job, few[0], quick_share)
        yield [ReplayPlan(tuple(own), steps, True, quick_share < 1, shrunk_less, limit_s) for own in few]
        yield [ReplayPlan(tuple(own), steps, True, limit_s=limit_s) for own in tensors]


def _largest_foreign_matrices(job: Job, names: list[str], quick_share: float) -> tuple[int, ...]:
    """The position of each foreign part's largest matrix, if a step on one of middling size would be quick."""
    if LESS_SHRUNK_LENGTHS[-1] ** 2 > quick_share * sum(
        parameter.elements for parameter in job.workload_info.parameters
    ):
        return ()
    found = []
    for share in (share for share in job.assignments if share.spec.target):
        sides = {
            name: min(each.shape) for each in share.parameters if len(each.shape) == 2 for name in each.tensor_names()
        }
        found += sorted((name for name in names if name in sides), key=sides.__getitem__)[-1:]
    return tuple(map(names.index, found))


def _last_named_step(sides: Sequence[Measurement]) -> int:
    """The latest step that a foreign optimizer's option names, such as the end of its warm-up."""
    settings = [share.spec.options for side in sides for share in side.job.assignments if share.spec.target]
    for side in sides:
        parts = side.warm_up.parts if side.warm_up else []
        settings += [part.settings for part in parts if side.job.assignments[part.share].spec.target]
    named = [value for each in settings for name, value in each.items() if _STEP_OPTION.search(name.lower())]
    return max((value for value in named if type(value) is int and value <= MAX_NAMED_STEP), default=0)


def _few_of_each_kind(jobs: Sequence[Job], tensors: list[list[str]]) -> list[list[str]]:
    """All of them for an optimizer that is given names or modules, since it may go by those."""
    if any(share.spec.receives != "params" for job in jobs for share in job.assignments):
        return tensors
    kinds = {
        name: (position, parameter.shape, parameter.dtype)
        for position, share in enumerate(jobs[0].assignments)
        for parameter in share.parameters
        for name in parameter.tensor_names()
    }
    seen, kept = Counter[object](), list[int]()
    for index, name in enumerate(tensors[0]):
        seen[kinds[name]] += 1
        kept += [index] * (seen[kinds[name]] <= TENSORS_OF_A_KIND)
    return [[names[index] for index in kept] for names in tensors]


def paired_tensors(jobs: Sequence[Job]) -> list[list[str]]:
    """By name where both sides have the same names, and else by shape and order."""
    base, new = (
        {name: (one.shape, one.dtype) for one in job.workload_info.parameters for name in one.tensor_names()}
        for job in jobs
    )
    return [list(base)] * 2 if base == new else [sorted(side, key=side.__getitem__) for side in (base, new)]
