"""Running every optimizer's search at once, and keeping each trial as it finishes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from profiler_suite import text
from profiler_suite.commands.race.messages import TrialRequest, TrialResult
from profiler_suite.commands.race.pool import PreparedJob, TrialPool
from profiler_suite.commands.race.schedule import RaceSchedule, Search
from profiler_suite.progress import Progress
from profiler_suite.results.race import RaceTrial, TrialPlan

T = TypeVar("T")

# What an optimizer's trials usually add up to, in multiples of `race.steps`. They only serve the time left.
USUAL_TUNING = 6.5
USUAL_SEED = 1.4
SHOW_EVERY_S = 1.0


class TrialRunner:
    """Gives searches the trials that they ask for, from the stored ones or else from the pool."""

    def __init__(
        self,
        pool: TrialPool,
        prepared_jobs: Mapping[str, PreparedJob],
        stored: Iterable[RaceTrial],
        keep: Callable[[TrialResult], None],
        race_progress: "RaceProgress",
    ) -> None:
        self._pool = pool
        self._prepared = prepared_jobs
        self._known = {(trial.optimizer, trial.plan): trial for trial in stored}
        self._keep = keep
        self._race_progress = race_progress

    def run(self, searches: Mapping[str, Search[T]], are_last: bool = False) -> dict[str, T]:
        """Run the searches to their ends, and return each one's result by its optimizer's name.

        The results do not depend on the order in which trials finish.
        """
        results: dict[str, T] = {}
        asked: dict[str, list[TrialRequest]] = {}

        def missing(name: str) -> list[TrialRequest]:
            return [request for request in asked[name] if (name, request.plan) not in self._known]

        def advance(name: str) -> None:
            try:
                if name not in asked:
                    asked[name] = next(searches[name])
                while not missing(name):
                    asked[name] = searches[name].send([self._known[name, request.plan] for request in asked[name]])
            except StopIteration as stop:
                results[name] = stop.value
                if are_last:
                    self._race_progress.finished.add(name)
            else:
                for request in missing(name):
                    self._pool.submit(self._prepared[name], request)

        for name in searches:
            advance(name)
        while len(results) < len(searches):
            finished = self._pool.next_finished(self._race_progress.show)
            trial = finished.trial
            self._known[trial.optimizer, trial.plan] = trial
            self._keep(finished)
            self._race_progress.count(trial.optimizer, trial.plan)
            if not missing(trial.optimizer):
                advance(trial.optimizer)
        return results


class RaceProgress:
    """How much of a race is done, and the time left at the speed so far. `after_s` follow the last trial."""

    def __init__(
        self,
        schedule: RaceSchedule,
        names: Iterable[str],
        stored: Iterable[RaceTrial],
        progress: Progress,
        after_s: float,
    ) -> None:
        self._schedule = schedule
        self._names = list(names)
        self._progress = progress
        self._after_s = after_s
        self._steps = Counter[str]()
        for trial in stored:
            self._steps[trial.optimizer] += trial.plan.steps
        self._steps_before = self._steps.total()
        self._trials = 0
        self._began = self._last_finished = self._shown = time.monotonic()
        self._done = 0.0
        self.finished: set[str] = set()

    def count(self, name: str, plan: TrialPlan) -> None:
        self._steps[name] += plan.steps
        self._trials += 1
        self._last_finished = time.monotonic()
        self.show()

    def show(self) -> None:
        now = time.monotonic()
        if now - self._shown < SHOW_EVERY_S:
            return
        steps = self._schedule.steps
        usual = steps * (USUAL_TUNING + USUAL_SEED * self._schedule.fresh_seeds)
        left = sum(max(usual - self._steps[name], steps) for name in self._names if name not in self.finished)
        self._shown = now
        self._done = max(self._done, self._steps.total() / (self._steps.total() + left + 1))
        detail = f"({text.plural(self._trials, 'trial')} run"
        if taken := self._steps.total() - self._steps_before:
            left_s = left * (self._last_finished - self._began) / taken - (now - self._last_finished)
            detail += f", about {text.rough_duration(max(0.0, left_s) + self._after_s)} left"
        self._progress(f"racing, {10 * int(10 * self._done)}% done", f"{detail})", self._done)
