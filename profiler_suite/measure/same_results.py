"""Whether two optimizers compute the same, from replays of both on the same weights and gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.protocol import Hung, ReplayInputs, ReplayPlan, TooSlow, Updates, WorkerCalls, WorkerFailure
from profiler_suite.measure.replay_plans import long_plans, paired_tensors, steps_for
from profiler_suite.measure.selection import count_tensors
from profiler_suite.measure.update_errors import Contrast, differing
from profiler_suite.measure.worker_process import Worker
from profiler_suite.results.common import Difference, Sameness

# Large gradients reach an optimizer's clipping. Small ones show its epsilon, which also conditions its factors.
USUAL = ReplayInputs(gradient_scale=1.0)
SMALL = ReplayInputs(gradient_scale=1e-5, zeroes_some_weights=True)
MAGNIFIED = ReplayInputs(gradient_scale=1.0, magnifies=True)  # it can show a change, but says nothing for sameness
# Each is tried only if the one before left something unclear.
CONDITIONING: list[dict[str, Any]] = [{}, {"in_float64": True}, {"in_float64": True, "of_full_rank": True}]
NUDGES = 1, 2
REPLAY_LIMIT_S = 90
MIN_AGREEING = 0.5  # of each entry's elements


class Replays:
    """One side's. Each takes a new process, since an optimizer may keep state in its class or its module."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.job = measurement.job
        self._done: dict[object, Updates] = {}

    def updates(self, plan: ReplayPlan, feed: ReplayInputs) -> Updates:
        if (plan, feed) not in self._done:
            self._done[plan, feed] = self.replay(plan, feed)
        return self._done[plan, feed]

    def replay(self, plan: ReplayPlan, feed: ReplayInputs) -> Updates:
        with Worker() as worker:
            worker.call(WorkerCalls.enter, self.job.tree)
            return worker.call(WorkerCalls.replay, self.job, plan, feed)


def compare_results(base: Replays, new: Replays, limit_s: float = REPLAY_LIMIT_S) -> Sameness:
    """Replay both sides briefly on the real tensors, and then at length. `limit_s` is for one replay."""
    sides = [base.measurement, new.measurement]
    wanted = steps_for(sides)
    tensors = paired_tensors([base.job, new.job])
    step_s = max(StepTimes(side.turns, side.schedules).timing().amortized_ms for side in sides) / 1000
    steps = wanted[: max(2, int(limit_s / step_s))]
    brief = _Comparison(base, new, [ReplayPlan(tuple(names), tuple(steps)) for names in tensors])
    found = brief.run([USUAL, SMALL, MAGNIFIED])
    if found.same_results and steps != wanted:
        found.same_results = None
        found.results_note = (
            f"the first {len(steps):,} steps agree, and the {len(wanted):,} that reach the second refresh "
            f"take about {text.rough_duration(len(wanted) * step_s)}"
        )
    if not found.same_results:
        return found
    for plans in long_plans(sides, tensors, wanted, step_s, limit_s):
        comparison = _Comparison(base, new, plans)
        later = comparison.run([replace(USUAL, **brief.conditioning), MAGNIFIED])
        if not comparison.has_failed:
            break
    if later.same_results is None:
        note = f"the first {len(steps):,} steps agree, but in a longer replay {later.results_note}"
        return Sameness(steps_compared=len(steps), results_note=note)
    if later.same_results:
        notes = [found.results_note or later.results_note]
        notes += [f"past step {len(steps):,} they were compared on shrunken tensors"] * plans[0].is_shrunk
        found.steps_compared = later.steps_compared
        found.results_note = "; ".join(filter(None, notes)) or None
        if (later.update_error or 0) > (found.update_error or 0):
            found.update_error, found.rounding_error = later.update_error, later.rounding_error
    return found if later.same_results else later


class _NewSideFailed(Exception):
    """On inputs that the base took."""


class _Comparison:
    def __init__(self, base: Replays, new: Replays, plans: list[ReplayPlan]) -> None:
        self._sides = (base, new)
        self._plans = plans
        self._names, self._steps = plans[1].tensors, plans[1].steps
        self.has_failed = False
        self.conditioning: dict[str, Any] = {}  # the last that the usual feed needed
        self._limit: str | None = None  # of the new side

    def run(self, feeds: list[ReplayInputs]) -> Sameness:
        contrasts, failures = list[Contrast](), list[str]()
        for usual in feeds:
            try:
                for feed, contrast in self._conditioned(self._common_to_both(usual)):
                    if contrast.is_suspect() and (cells := self._confirmed(contrast, feed)).any():
                        return self._changed(contrast, cells, feed)
                    contrasts += [contrast] * (not feed.magnifies)
            except _NewSideFailed as failure:
                note = f"it fails where the base does not, on the replay's gradients and settings: {failure}"
                return Sameness(same_results=False, results_note=note)
            except WorkerFailure as failure:
                prefix = "a side failed on the seeded gradients: " * (not isinstance(failure, TooSlow))
                failures += [f"{prefix}{failure}"] * (not usual.magnifies)
                break
        found = self._unchanged(contrasts) if contrasts else Sameness()
        found.results_note = "; ".join(filter(None, [found.results_note, self._limit])) or None
        if failures:
            found.same_results = None
            found.results_note = failures[0]
            self.has_failed = True
        return found

    def _conditioned(self, usual: ReplayInputs) -> Iterator[tuple[ReplayInputs, Contrast]]:
        """Both sides on the feed, and then on better conditioned ones while rounding leaves something unclear."""
        for conditioning in CONDITIONING[: 1 if self._plans[1].is_long else None]:
            feed = replace(usual, **conditioning)
            try:
                contrast = self._contrast(feed)
            except WorkerFailure:
                if conditioning:  # many take nothing but their usual dtype
                    return
                raise
            yield feed, contrast
            if usual.gradient_scale == USUAL.gradient_scale and not usual.magnifies:
                self.conditioning = conditioning
            if contrast.is_clear():
                return

    def _common_to_both(self, feed: ReplayInputs) -> ReplayInputs:
        """The feed, less whatever the base cannot take, and less a start that the sides do not share."""
        on_time = replace(feed, joins_late=False)
        mild = replace(on_time, has_extremes=False)
        for tried in (feed, on_time, mild, replace(mild, skips_gradients=False)):
            try:
                base = self._updates(0, tried)
            except WorkerFailure as failure:
                if isinstance(failure, TooSlow) or not tried.skips_gradients:
                    raise
                continue
            if tried.has_extremes and not np.isfinite(base.sketches).all():
                continue
            try:
                return replace(tried, uses_workload=base.start == self._updates(1, tried).start)
            except (Hung, TooSlow):
                raise
            except WorkerFailure as failure:
                is_whole = len(self._names) == count_tensors(self._sides[1].job.workload_info.parameters)
                if tried.joins_late:  # torch's own fused SGD fails then, and few models need it
                    self._limit = "unlike the base, it fails if a tensor gets its first gradient after the others"
                elif is_whole and not (feed.magnifies or self._plans[1].is_shrunk):
                    raise _NewSideFailed(failure) from None
                else:
                    raise
        raise AssertionError("the last feed returns or raises")

    def _updates(self, side: int, feed: ReplayInputs) -> Updates:
        return self._sides[side].updates(self._plans[side], feed)

    def _contrast(self, feed: ReplayInputs) -> Contrast:
        plain = Contrast(self._updates(0, feed), self._updates(1, feed))
        if not plain.is_suspect():
            return plain
        # Less precision than the base's is a change. But a cast to float32 loses none until the weights are widened.
        sides = (0, 1) if feed.in_float64 else (0,)
        pairs = [(self._updates(n, feed), self._updates(n, replace(feed, nudge=k))) for n in sides for k in NUDGES]
        return replace(plain, nudged=pairs)

    def _confirmed(self, contrast: Contrast, feed: ReplayInputs) -> np.ndarray:
        """By step and tensor: the gaps that another seed shows too, and that the base does not make by itself."""
        again = self._contrast(replace(feed, seed=feed.seed + 1))
        if not (cells := differing([contrast, again])).any():
            return cells
        repeated = self._sides[0].replay(self._plans[0], feed)
        return differing([replace(contrast, repeated=repeated), again])

    def _changed(self, contrast: Contrast, cells: np.ndarray, feed: ReplayInputs) -> Sameness:
        step, first = np.argwhere(cells)[0]
        found = self._worst(contrast.errors(cells), contrast.rounding(cells), np.asarray(cells.any(axis=0)))
        found.same_results = False
        found.first_difference = Difference(step=self._steps[step], tensor=self._names[first])
        notes = [contrast.new.events[step]] if step in contrast.new.events else []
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
        errors = errors[best]
        rounding = np.array([one.rounding() for one in contrasts])[best]
        is_idle = np.all([(one.base.sketches == 0) & (one.new.sketches == 0) for one in contrasts], axis=(0, 1, 3))
        hidden = {name for name, shows in zip(self._names, agrees[best] | is_idle, strict=True) if not shows}
        named = text.listed([text.code(name) for name in self._names if name in hidden])
        if agrees.any() and self._enough_agree(hidden):
            found = self._worst(errors, rounding, agrees[best])
            found.same_results = True
            found.results_note = f"rounding hides {named}" if hidden else None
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
        for share in self._sides[1].job.assignments:
            sizes = {name: math.prod(one.shape) for one in share.parameters for name in one.tensor_names()}
            sizes = {name: sizes[name] for name in self._names if name in sizes}
            if sum(size for name, size in sizes.items() if name not in hidden) < MIN_AGREEING * sum(sizes.values()):
                return False
        return True

    def _worst(self, errors: np.ndarray, rounding: np.ndarray, among: np.ndarray) -> Sameness:
        worst = np.flatnonzero(among)[errors[among].argmax()]
        error, own = (float(value) if np.isfinite(value) else None for value in (errors[worst], rounding[worst]))
        return Sameness(update_error=error, rounding_error=own or None, steps_compared=len(self._steps))
