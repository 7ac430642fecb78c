"""What is known of one optimizer's refreshes in a training loop, and when to profile one that the window lacks."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.step_kinds import StepKinds, step_kinds, turns_of, with_later_turn
from profiler_suite.analysis.timing.iterations import STARTUP_STEPS
from profiler_suite.analysis.timing.run_refreshes import (
    ProfiledTurn,
    RunTimes,
    Search,
    extra_ms,
    next_search,
    schedule_in_run,
    stated_search,
)
from profiler_suite.analysis.timing.step_times import StepKind, covers, kind_weights
from profiler_suite.results.analysis import Schedule
from profiler_suite.trace.columns import Array
from profiler_suite.trace.tree import Trace
from profiler_suite.worker.period_hints import hints

MAX_FALSE_FINDS = 3  # slow steps that were profiled, and whose ops were the usual ones
_PERIOD_OPTION = re.compile("freq|gap|period|interval|every")

TimesByKind = dict[StepKind, dict[int, float]]


def _stated_periods(optimizer: Any) -> set[int]:
    group: dict[str, Any] = next(iter(getattr(optimizer, "param_groups", ())), {})
    named = [value for name, value in group.items() if _PERIOD_OPTION.search(str(name))]
    hinted = hints(optimizer)[0][1] if hasattr(optimizer, "__dict__") else 0
    return {value for value in (*named, hinted) if type(value) is int and value > 1}


class Refreshes:
    """The schedules of one scope's refreshes. Their offsets count the run's turns."""

    def __init__(self, scope: str, optimizer: Any) -> None:
        self._scope = scope
        self._stated = _stated_periods(optimizer)
        self.schedules: list[Schedule] = []  # none until the window has been read
        self.limit_ms = math.inf  # a turn that takes longer holds an irregular refresh
        self._by_options: list[Search] = []
        self._by_times: Search | None = None
        self._in_window: list[Schedule] = []
        self._profiled: dict[int, ProfiledTurn] = {}
        self._window = range(0)  # its turns
        self._window_calls: int | None = None
        self._found: slice | None = None  # among the trace's calls, those of a later turn that is unlike the window's
        self._false_finds = 0

    @property
    def has_refresh(self) -> bool:
        return any(schedule.period > 1 for schedule in self.schedules)

    @property
    def _lacks_a_kind(self) -> bool:
        return len({turn.is_refresh for turn in self._profiled.values()}) == 1 and len(self._in_window) == 1

    @property
    def _profiled_ms(self) -> float:
        return statistics.median(turn.ms for turn in self._profiled.values())

    def read_window(self, trace: Trace, calls: Array, turns: range, profiled_ms: Mapping[int, float]) -> None:
        kinds = step_kinds(trace, self._scope, calls)
        self._window, self._window_calls = turns, len(calls)
        self.schedules = self._in_window = [
            msgspec.structs.replace(schedule, offset=(schedule.offset + turns.start - 1) % schedule.period)
            for schedule in kinds.schedules
        ]
        self._note_profiled(trace, calls, kinds, turns, profiled_ms)
        if self._lacks_a_kind:
            periods = (period for period in self._stated if period > len(turns) / 2)
            self._by_options = [stated_search(period, turns.stop - 1, self._profiled_ms) for period in periods]

    def _note_profiled(
        self, trace: Trace, calls: Array, kinds: StepKinds, turns: Sequence[int], profiled_ms: Mapping[int, float]
    ) -> None:
        numbers = [turns[position] for position in turns_of(trace, calls)[np.isin(calls, kinds.steps)]]
        self._profiled = {
            number: ProfiledTurn(profiled_ms[number], bool(kind))
            for number, kind in zip(numbers, kinds.kinds, strict=True)
            if number in profiled_ms
        }

    def search_by(self, turn: int, has_time: bool) -> Search | None:
        """Return a search that should have begun by a turn. Those from the options are few, and always allowed."""
        searches = (*self._by_options, *([self._by_times] if self._by_times and has_time else ()))
        due = next((search for search in searches if search.turns.start <= turn), None)
        return due if due and self._lacks_a_kind else None

    def forget_searches(self, until: int) -> None:
        """Drop the searches that should have begun by a turn."""
        self._by_options = [search for search in self._by_options if search.turns.start > until]
        self._by_times = self._by_times if self._by_times and self._by_times.turns.start > until else None

    def is_sought(self, search: Search, profiled_ms: float) -> bool:
        """Return whether a turn that was just profiled takes as long as the kind that the window lacks."""
        return profiled_ms > self._profiled_ms + search.extra_ms / 2 or profiled_ms < search.under_ms

    def read_later_turn(self, trace: Trace, calls: Array, turn: int, profiled_ms: Mapping[int, float]) -> bool:
        """Keep the trace's last turn if its ops are unlike the window's, and return whether they are."""
        turns = turns_of(trace, calls)
        found = slice(int((turns < turns[-1]).sum()), len(calls))
        window = calls[: self._window_calls]
        if kinds := with_later_turn(trace, step_kinds(trace, self._scope, window), calls[found]):
            self._found = found
            self._in_window = kinds.schedules
            self._note_profiled(trace, np.append(window, calls[found]), kinds, [*self._window, turn], profiled_ms)
        self._false_finds += kinds is None
        return kinds is not None

    def revise(self, times: RunTimes, now: int) -> None:
        """Correct the schedule by the times up to turn `now`, and plan the next search."""
        if len(self._in_window) == 1 and self._profiled:
            found = schedule_in_run(self._in_window[0], self._profiled, times, self._stated)
            self.schedules, self.limit_ms = [found.schedule], found.limit_ms
        may_search = self._lacks_a_kind and self._false_finds < MAX_FALSE_FINDS
        self._by_times = next_search(times.ms, now, self._window.stop - 1) if may_search else None

    def kind_of(self, turn: int, ms: float = 0.0) -> StepKind:
        """Return the schedules that refresh in a turn. With no time, one that cannot be foreseen passes for plain."""
        return tuple(
            index
            for index, schedule in enumerate(self.schedules)
            if (ms > self.limit_ms)
            or (
                schedule.refresh_share
                and schedule.regular
                and schedule.known
                and turn % schedule.period == schedule.offset
            )
        )

    def by_kind(self, call_ms: Sequence[float]) -> TimesByKind:
        """Return the timed turns of each kind."""
        timed: TimesByKind = defaultdict(dict)
        for turn, ms in enumerate(call_ms, 1):
            if not math.isnan(ms):
                timed[self.kind_of(turn, ms)][turn] = ms
        # Earlier turns may be starting up, or come before a period begins, so count only where there are no others.
        since = STARTUP_STEPS if self.limit_ms < math.inf else self._window.start
        return {
            kind: {turn: ms for turn, ms in by_turn.items() if turn > since} or {0: statistics.median(by_turn.values())}
            for kind, by_turn in timed.items()
        }

    def with_untimed_kind(self, timed: TimesByKind) -> TimesByKind:
        """Add the kind of step that was only profiled, by how much it differed there."""
        added_ms = extra_ms(self._profiled.values())
        if len(self.schedules) != 1 or len(timed) != 1 or added_ms is None or not self._tells_kinds:
            return timed
        ((kind, by_turn),) = timed.items()
        ms = statistics.median(by_turn.values()) + (-added_ms if kind else added_ms)
        return timed | {() if kind else (0,): {0: ms}} if ms > 0 else timed

    @property
    def _tells_kinds(self) -> bool:
        return self.limit_ms < math.inf or all(schedule.regular and schedule.known for schedule in self.schedules)

    def amortized_ms(self, timed: TimesByKind) -> float | None:
        """Return the mean call, with each refresh weighted by its share; None unless all kinds are among the times."""
        if not timed or not self.schedules or not self._tells_kinds or not covers(timed, self.schedules):
            return None
        weights = kind_weights(timed, self.schedules)
        return sum(weight * statistics.fmean(timed[kind].values()) for kind, weight in weights.items())

    def step_kinds(self, trace: Trace, calls: Array, call_ms: Sequence[float]) -> StepKinds:
        """Classify the trace's calls, and weight them as the whole run has shown."""
        kinds = step_kinds(trace, self._scope, calls[: self._window_calls])
        if self._found:
            kinds = with_later_turn(trace, kinds, calls[self._found]) or kinds
        if self.schedules == self._in_window and not self._found:
            return kinds
        (schedule,) = self.schedules
        kinds = replace(kinds, schedules=self.schedules, period=schedule.period if schedule.known else None)
        if not schedule.regular:
            count = f"{schedule.refreshes_seen:,} of {text.plural(schedule.watched_steps, 'step')}"
            cause = "at no fixed period" if schedule.known else "too few to tell a period"
            return replace(kinds, note=f"a refresh in {count}, {cause}") if schedule.watched_steps else kinds
        note = f"a refresh every {schedule.period:,} steps, as the whole run shows"
        if extra_ms(self._profiled.values()) is not None:
            return replace(kinds, note=note)
        note += ", which is in the step's time, but "
        note += "calls no ops of its own" if self._false_finds else "not in its ops, since none was profiled"
        refresh_ms = statistics.fmean(self.by_kind(call_ms)[0,].values())
        plain = [()] * len(kinds.kinds)
        return replace(kinds, kinds=list(plain), note=note, unprofiled_refresh_ms=refresh_ms)
