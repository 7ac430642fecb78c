"""Whether two optimizers compute the same, from replays of both on the same weights and gradients."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from profiler_suite import text
from profiler_suite.planner.running import Measurement
from profiler_suite.planner.worker_process import Worker
from profiler_suite.protocol import Feed, Hung, Job, ReplayPlan, TooSlow, Updates, WorkerCalls, WorkerFailure
from profiler_suite.results.common import Difference, Sameness
from profiler_suite.selection import count_tensors
from profiler_suite.timing.pacing import replayed_steps
from profiler_suite.timing.summary import StepTimes
from profiler_suite.verdicts.sameness import Contrast, differing

# Large gradients reach an optimizer's clipping. Small ones show its epsilon, which also conditions its factors.
USUAL, SMALL = Feed(gradient_scale=1.0), Feed(gradient_scale=1e-5, zeroes_some_weights=True)
MAGNIFIED = Feed(gradient_scale=1.0, magnifies=True)  # it can show a change, but says nothing for sameness
# Each is tried only if the one before left something unclear.
CONDITIONING: list[dict[str, Any]] = [{}, {"in_float64": True}, {"in_float64": True, "of_full_rank": True}]
NUDGES = 1, 2
REPLAY_LIMIT_S = 90
MIN_AGREEING = 0.5  # of each entry's elements
LONG_STEPS = 1100  # past whatever happens at step 1,000
MAX_NAMED_STEP = 20_000
QUICK_REPLAY_S = 2  # a long replay keeps the real shapes if their steps take no longer
TENSORS_OF_A_KIND = 2  # in a long replay
_STEP_OPTION = re.compile(r"step|warm|iter|start|freq|period|every|interval|after|until|gap|delay|^t_")


class Replays:
    """One side's. Each takes a new process, since an optimizer may keep state in its class or its module."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement, self.job = measurement, measurement.job
        self._done: dict[object, Updates] = {}

    def updates(self, plan: ReplayPlan, feed: Feed) -> Updates:
        if (plan, feed) not in self._done:
            self._done[plan, feed] = self.replay(plan, feed)
        return self._done[plan, feed]

    def replay(self, plan: ReplayPlan, feed: Feed) -> Updates:
        with Worker() as worker:
            worker.call(WorkerCalls.enter, self.job.tree)
            return worker.call(WorkerCalls.replay, self.job, plan, feed)


def compare_results(base: Replays, new: Replays, limit_s: float = REPLAY_LIMIT_S) -> Sameness:
    """Replay both sides briefly on the real tensors, and then at length. `limit_s` is for one replay."""
    sides = [base.measurement, new.measurement]
    wanted, tensors = _steps_for(sides), _paired_tensors([base.job, new.job])
    step_s = max(StepTimes(side.turns, side.schedules).timing().amortized_ms for side in sides) / 1000
    steps = wanted[: max(2, int(limit_s / step_s))]
    found = _Comparison(base, new, [ReplayPlan(tuple(names), tuple(steps)) for names in tensors]).run([USUAL, SMALL])
    if found.same_results and steps != wanted:
        found.same_results = None
        found.results_note = (
            f"the first {len(steps):,} steps agree, and the {len(wanted):,} that reach the second refresh "
            f"take about {text.rough_duration(len(wanted) * step_s)}"
        )
    if not found.same_results:
        return found
    for plans in _long_plans(sides, tensors, wanted, step_s, limit_s):
        comparison = _Comparison(base, new, plans)
        later = comparison.run([USUAL])
        if not comparison.has_failed:
            break
    if later.same_results is None:
        note = f"the first {len(steps):,} steps agree, but in a longer replay {later.results_note}"
        return Sameness(steps_compared=len(steps), results_note=note)
    if later.same_results:
        found.steps_compared, found.results_note = later.steps_compared, found.results_note or later.results_note
        if (later.update_error or 0) > (found.update_error or 0):
            found.update_error, found.rounding_error = later.update_error, later.rounding_error
    return found if later.same_results else later


def _steps_for(sides: Sequence[Measurement]) -> list[int]:
    schedules = [schedule for side in sides for schedule in side.schedules]
    unwatched = [part.unwatched_period for side in sides if side.warm_up for part in side.warm_up.parts]
    return replayed_steps(schedules, max(unwatched))


def _long_plans(
    sides: Sequence[Measurement], tensors: list[list[str]], short: list[int], step_s: float, limit_s: float
) -> Iterator[list[ReplayPlan]]:
    """Each side's plan for a long replay, and others to fall back on if that one fails."""
    few = _few_of_each_kind([side.job for side in sides], tensors)
    for count in dict.fromkeys([max(LONG_STEPS, round(1.1 * _last_named_step(sides))), LONG_STEPS]):
        steps = tuple(sorted({*range(1, count + 1), *short}))
        choices = [(few, len(steps) * step_s > QUICK_REPLAY_S), (tensors, False)]
        for names, is_shrunk in choices:
            yield [ReplayPlan(tuple(own), steps, True, is_shrunk, limit_s) for own in names]


def _last_named_step(sides: Sequence[Measurement]) -> int:
    """The latest step that a foreign optimizer's option names, such as the end of its warm-up."""
    settings = [share.spec.options for side in sides for share in side.job.shares if share.spec.target]
    for side in sides:
        parts = side.warm_up.parts if side.warm_up else []
        settings += [part.settings for part in parts if side.job.shares[part.share].spec.target]
    named = [value for each in settings for name, value in each.items() if _STEP_OPTION.search(name.lower())]
    return max((value for value in named if type(value) is int and value <= MAX_NAMED_STEP), default=0)


def _few_of_each_kind(jobs: Sequence[Job], tensors: list[list[str]]) -> list[list[str]]:
    """All of them for an optimizer that is given names or modules, since it may go by those."""
    if any(share.spec.receives != "params" for job in jobs for share in job.shares):
        return tensors
    kinds = {
        name: (position, parameter.shape, parameter.dtype)
        for position, share in enumerate(jobs[0].shares)
        for parameter in share.parameters
        for name in parameter.tensor_names()
    }
    seen, kept = Counter[object](), list[int]()
    for index, name in enumerate(tensors[0]):
        seen[kinds[name]] += 1
        kept += [index] * (seen[kinds[name]] <= TENSORS_OF_A_KIND)
    return [[names[index] for index in kept] for names in tensors]


def _paired_tensors(jobs: Sequence[Job]) -> list[list[str]]:
    """By name where both sides have the same names, and else by shape and order."""
    base, new = (
        {name: (one.shape, one.dtype) for one in job.survey.parameters for name in one.tensor_names()} for job in jobs
    )
    return [list(base)] * 2 if base == new else [sorted(side, key=side.__getitem__) for side in (base, new)]


class _NewSideFailed(Exception):
    """On inputs that the base took."""


class _Comparison:
    def __init__(self, base: Replays, new: Replays, plans: list[ReplayPlan]) -> None:
        self._sides, self._plans = (base, new), plans
        self._names, self._steps = plans[1].tensors, plans[1].steps
        self.has_failed = False

    def run(self, feeds: list[Feed]) -> Sameness:
        contrasts, failures = list[Contrast](), list[str]()
        for usual in [*feeds, MAGNIFIED]:
            try:
                usual = self._common_to_both(usual)
                for feed in (replace(usual, **conditioning) for conditioning in CONDITIONING):
                    with contextlib.suppress(*[WorkerFailure] * feed.in_float64):  # many take only their usual dtype
                        contrast = self._contrast(feed)
                        if contrast.is_suspect() and (cells := self._confirmed(contrast, feed)).any():
                            return self._changed(contrast, cells, feed)
                        contrasts += [contrast] * (not feed.magnifies)
                        if not contrast.is_clear():
                            continue
                    break
            except _NewSideFailed as failure:
                note = f"it fails where the base does not, on the replay's gradients and settings: {failure}"
                return Sameness(same_results=False, results_note=note)
            except WorkerFailure as failure:
                cause = (
                    str(failure)
                    if isinstance(failure, TooSlow)
                    else f"a side failed on the seeded gradients: {failure}"
                )
                failures += [cause] * (not usual.magnifies)
        found = self._unchanged(contrasts) if contrasts else Sameness()
        if failures:
            found.same_results, found.results_note, self.has_failed = None, failures[0], True
        return found

    def _common_to_both(self, feed: Feed) -> Feed:
        """The feed without skipped gradients if the base refuses those, and without the workload's start if it differs."""
        try:
            self._updates(0, feed)
        except WorkerFailure:
            feed = replace(feed, skips_gradients=False)
        base = self._updates(0, feed)
        try:
            new = self._updates(1, feed)
        except WorkerFailure as failure:
            is_whole = len(self._names) == count_tensors(self._sides[1].job.survey.parameters)
            is_like_training = is_whole and not (feed.magnifies or self._plans[1].is_shrunk)
            if is_like_training and not isinstance(failure, Hung | TooSlow):
                raise _NewSideFailed(failure) from None
            raise
        return replace(feed, uses_workload=base.start == new.start)

    def _updates(self, side: int, feed: Feed) -> Updates:
        return self._sides[side].updates(self._plans[side], feed)

    def _contrast(self, feed: Feed) -> Contrast:
        plain = Contrast(self._updates(0, feed), self._updates(1, feed))
        if not plain.is_suspect():
            return plain
        # Less precision than the base's is a change. But a cast to float32 loses none until the weights are widened.
        sides = (0, 1) if feed.in_float64 else (0,)
        pairs = [(self._updates(n, feed), self._updates(n, replace(feed, nudge=k))) for n in sides for k in NUDGES]
        return replace(plain, nudged=pairs)

    def _confirmed(self, contrast: Contrast, feed: Feed) -> np.ndarray:
        """By step and tensor: the gaps that another seed shows too, and that the base does not make by itself."""
        again = self._contrast(replace(feed, seed=feed.seed + 1))
        if not (cells := differing([contrast, again])).any():
            return cells
        repeated = self._sides[0].replay(self._plans[0], feed)
        return differing([replace(contrast, repeated=repeated), again])

    def _changed(self, contrast: Contrast, cells: np.ndarray, feed: Feed) -> Sameness:
        step, first = np.argwhere(cells)[0]
        found = self._worst(contrast.errors(cells), contrast.rounding(cells), np.asarray(cells.any(axis=0)))
        found.same_results = False
        found.first_difference = Difference(step=self._steps[step], tensor=self._names[first])
        notes = [contrast.new.events[step]] if step in contrast.new.events and not self._plans[1].is_long else []
        notes += [
            f"it shows with gradients of about {feed.gradient_scale:g}, and some weights of 0"
        ] * feed.zeroes_some_weights
        notes += ["it shows with large weights and a large rate, as a change in weight decay does"] * feed.magnifies
        notes += ["it shows on shrunken tensors"] * self._plans[1].is_shrunk
        notes += ["it shows in float64"] * feed.in_float64
        notes += ["one side turned to NaN or infinity"] * (not np.isfinite(contrast.new.sketches).all())
        if contrast.base.draws_random or contrast.new.draws_random:
            notes.append("it draws random numbers, and drawing them in another order counts as a change")
        found.results_note = "; ".join(notes) or None
        return found

    def _unchanged(self, contrasts: list[Contrast]) -> Sameness:
        """Each tensor is judged on the feeds that do not hide it, by its largest error there."""
        agrees = np.array([one.agrees() for one in contrasts])
        is_sound = np.array([one.is_sound() for one in contrasts])
        errors = np.array([one.errors() for one in contrasts])
        best = (
            np.lexsort((np.where(agrees, -errors, errors), ~is_sound, ~agrees), axis=0)[0],
            np.arange(len(self._names)),
        )
        errors, rounding = errors[best], np.array([one.rounding() for one in contrasts])[best]
        is_idle = np.all([(one.base.sketches == 0) & (one.new.sketches == 0) for one in contrasts], axis=(0, 1, 3))
        hidden = {name for name, shows in zip(self._names, agrees[best] | is_idle, strict=True) if not shows}
        named = text.listed([text.code(name) for name in self._names if name in hidden])
        if agrees.any() and self._enough_agree(hidden):
            found = self._worst(errors, rounding, agrees[best])
            found.same_results, found.results_note = True, f"rounding hides {named}" if hidden else None
        elif is_sound.any():
            found = self._worst(errors, rounding, is_sound[best])
            found.results_note = (
                f"the base differs from itself in {named} when its gradients move in the last place, even on better "
                "conditioned ones; raise its epsilon, or seed any generator that it makes for itself"
            )
        else:
            found = Sameness(results_note="on the seeded gradients, the base stood still or turned to NaN")
        return found

    def _enough_agree(self, hidden: set[str]) -> bool:
        for share in self._sides[1].job.shares:
            sizes = {name: math.prod(one.shape) for one in share.parameters for name in one.tensor_names()}
            sizes = {name: sizes[name] for name in self._names if name in sizes}
            if sum(size for name, size in sizes.items() if name not in hidden) < MIN_AGREEING * sum(sizes.values()):
                return False
        return True

    def _worst(self, errors: np.ndarray, rounding: np.ndarray, among: np.ndarray) -> Sameness:
        worst = np.flatnonzero(among)[errors[among].argmax()]
        error, own = (float(value) if np.isfinite(value) else None for value in (errors[worst], rounding[worst]))
        return Sameness(update_error=error, rounding_error=own or None, steps_compared=len(self._steps))
