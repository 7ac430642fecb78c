"""Whether two optimizers compute the same, from replays of both on the same weights and gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from profiler_suite import text
from profiler_suite.planner.running import Measurement
from profiler_suite.planner.worker_process import Worker
from profiler_suite.protocol import Feed, Job, Updates, WorkerCalls, WorkerFailure
from profiler_suite.results.common import Difference, Sameness
from profiler_suite.timing.pacing import replayed_steps
from profiler_suite.timing.summary import StepTimes
from profiler_suite.verdicts.sameness import Contrast, differing

# Large gradients reach an optimizer's clipping. Small ones show its epsilon, which also conditions its factors.
FEEDS = Feed(gradient_scale=1.0), Feed(gradient_scale=1e-5)
# Each is tried only if the one before left something unclear.
CONDITIONING: list[dict[str, Any]] = [{}, {"in_float64": True}, {"in_float64": True, "of_full_rank": True}]
NUDGES = 1, 2
REPLAY_LIMIT_S = 90
MIN_AGREEING = 0.5  # of each entry's elements


class Replays:
    """One side's. Each takes a new process, since an optimizer may keep state in its class or its module."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement, self.job = measurement, measurement.job
        self._done: dict[object, Updates] = {}

    def updates(self, tensors: list[str], steps: list[int], feed: Feed) -> Updates:
        if (key := (tuple(tensors), tuple(steps), feed)) not in self._done:
            self._done[key] = self.replay(tensors, steps, feed)
        return self._done[key]

    def replay(self, tensors: list[str], steps: list[int], feed: Feed) -> Updates:
        with Worker() as worker:
            worker.call(WorkerCalls.enter, self.job.tree)
            return worker.call(WorkerCalls.replay, self.job, tensors, steps, feed)


def compare_results(base: Replays, new: Replays, limit_s: float = REPLAY_LIMIT_S) -> Sameness:
    """`limit_s` is for one replay."""
    wanted = _steps_for([base.measurement, new.measurement])
    step_ms = max(
        StepTimes(side.measurement.turns, side.measurement.schedules).timing().amortized_ms for side in (base, new)
    )
    steps = wanted[: max(2, int(1000 * limit_s / step_ms))]
    found = _Comparison(base, new, steps).run()
    if found.same_results and steps != wanted:
        found.same_results = None
        found.results_note = (
            f"the first {len(steps):,} steps agree, and the {len(wanted):,} that reach the second refresh "
            f"take about {text.rough_duration(len(wanted) * step_ms / 1000)}"
        )
    return found


def _steps_for(sides: Sequence[Measurement]) -> list[int]:
    schedules = [schedule for side in sides for schedule in side.schedules]
    unwatched = [part.unwatched_period for side in sides if side.warm_up for part in side.warm_up.parts]
    return replayed_steps(schedules, max(unwatched))


def _paired_tensors(jobs: Sequence[Job]) -> list[list[str]]:
    """By name where both sides have the same names, and else by shape and order."""
    base, new = (
        {name: (one.shape, one.dtype) for one in job.survey.parameters for name in one.tensor_names()} for job in jobs
    )
    return [list(base)] * 2 if base == new else [sorted(side, key=side.__getitem__) for side in (base, new)]


class _Comparison:
    def __init__(self, base: Replays, new: Replays, steps: list[int]) -> None:
        self._sides, self._steps = (base, new), steps
        self._tensors = _paired_tensors([base.job, new.job])
        self._names = self._tensors[1]

    def run(self) -> Sameness:
        contrasts, failures = list[Contrast](), list[str]()
        for usual in FEEDS:
            for feed in (replace(usual, **conditioning) for conditioning in CONDITIONING):
                try:
                    contrast = self._contrast(feed)
                    if contrast.is_suspect() and (cells := self._confirmed(contrast, feed)).any():
                        return self._changed(contrast, cells, feed)
                except WorkerFailure as failure:
                    failures += [] if feed.in_float64 else [str(failure)]  # many take nothing but their usual dtype
                    break
                contrasts.append(contrast)
                if contrast.is_clear():
                    break
        found = self._unchanged(contrasts) if contrasts else Sameness()
        if failures:
            found.same_results, found.results_note = None, f"a side failed on the seeded gradients: {failures[0]}"
        return found

    def _updates(self, side: int, feed: Feed) -> Updates:
        return self._sides[side].updates(self._tensors[side], self._steps, feed)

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
        repeated = self._sides[0].replay(self._tensors[0], self._steps, feed)
        return differing([replace(contrast, repeated=repeated), again])

    def _changed(self, contrast: Contrast, cells: np.ndarray, feed: Feed) -> Sameness:
        step, first = np.argwhere(cells)[0]
        found = self._worst(contrast.errors(cells), contrast.rounding(cells), np.asarray(cells.any(axis=0)))
        found.same_results = False
        found.first_difference = Difference(step=self._steps[step], tensor=self._names[first])
        notes = [f"it shows with gradients of about {feed.gradient_scale:g}"] * (feed.gradient_scale != 1)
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
            if sum(size for name, size in sizes.items() if name not in hidden) < MIN_AGREEING * sum(sizes.values()):
                return False
        return True

    def _worst(self, errors: np.ndarray, rounding: np.ndarray, among: np.ndarray) -> Sameness:
        worst = np.flatnonzero(among)[errors[among].argmax()]
        error, own = (float(value) if np.isfinite(value) else None for value in (errors[worst], rounding[worst]))
        return Sameness(update_error=error, rounding_error=own or None, steps_compared=len(self._steps))
