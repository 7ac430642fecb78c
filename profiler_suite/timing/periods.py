"""Telling refresh steps from plain ones, and finding their period. The ops of a step tell more than its time."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from profiler_suite.results.analysis import Schedule
from profiler_suite.timing.weights import Kind

PLAIN_MIN_FREQUENCY = 0.2
MORE_CALLS_RATIO = 1.2
SPIKE_RATIO = 1.5
MIN_SPIKES = 4


@dataclass(frozen=True)
class SeenStep:
    ops: Mapping[str, int]  # calls, by name
    ms: float
    says_refresh: bool = False  # a profiler scope marks it as one

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.ops)

    @property
    def calls(self) -> int:
        return sum(self.ops.values())


@dataclass(frozen=True)
class Periods:
    """`kinds` covers the steady steps, which start at position `first`. There is always at least one schedule."""

    first: int
    kinds: list[Kind]
    schedules: list[Schedule]


def find_periods(steps: Sequence[SeenStep], first_number: int = 1, from_the_start: bool = False) -> Periods:
    """`from_the_start`: the optimizer was just built and runs alone, so early oddities and time are its own doing."""
    first, refresh = 0, [step.says_refresh for step in steps]
    if not any(refresh):
        first, refresh = _classify(steps)
        first = (
            _after_late_set_up(refresh, first, first_number) if from_the_start else _with_opening_refresh(steps, first)
        )
    refresh = refresh[first:]
    by_time = from_the_start and not any(refresh)
    if by_time:
        refresh = periodic_spikes([step.ms for step in steps[first:]])
    schedule = schedule_of(refresh, first + first_number)
    schedule.source = "time" if by_time and any(refresh) else "ops"
    return Periods(first, [(0,) if flag else () for flag in refresh], [schedule])


def _after_late_set_up(refresh: Sequence[bool], first: int, first_number: int) -> int:
    """An odd step or two that never came back were late set-up or a recompilation."""
    odd = [index for index in range(first, len(refresh)) if refresh[index]]
    return odd[-1] + 1 if odd and len(odd) <= 2 and len(refresh) >= 4 * (odd[-1] + first_number) else first


def _with_opening_refresh(steps: Sequence[SeenStep], first: int) -> int:
    """A window may open on a refresh; other odd steps at its start are the optimizer's set-up."""
    recurring = {step.names for step in steps[first:]}
    while first and (steps[first - 1].names in recurring or any(map(is_decomposition, steps[first - 1].names))):
        first -= 1
    return first


def is_decomposition(op: str) -> bool:
    name = op.removeprefix("aten::").lstrip("_").removeprefix("linalg_").removesuffix("_ex")
    return name in {"eigh", "eigvalsh", "eig", "symeig", "qr", "geqrf", "svd", "svdvals", "cholesky", "inv", "inverse"}


def _classify(steps: Sequence[SeenStep]) -> tuple[int, list[bool]]:
    """The index of the first plain step, before which the optimizer was starting up, and which steps refresh."""
    calls: dict[frozenset[str], list[int]] = defaultdict(list)
    later = steps[len(steps) // 2 :] if len(steps) > 10 else steps
    for step in later:
        calls[step.names].append(step.calls)
    common = [names for names, seen in calls.items() if len(seen) >= PLAIN_MIN_FREQUENCY * len(later)] or list(calls)
    plain = min(common, key=lambda names: (statistics.median(calls[names]), -len(calls[names])))
    first = next(index for index, step in enumerate(steps) if step.names == plain)
    refresh = [not step.names <= plain for step in steps]
    if not any(refresh[first:]):
        # An iterative refresh may use only the ops of a plain step, and more of them.
        for index in range(first + 1, len(steps)):
            neighbours = [step.calls for step in (steps[index - 1], *steps[index + 1 : index + 2])]
            refresh[index] = steps[index].calls > MORE_CALLS_RATIO * max(neighbours)
    return first, refresh


def schedule_of(refresh: Sequence[bool], first_step: int = 1) -> Schedule:
    """`refresh` covers steady steps only, numbered from `first_step`."""
    at = [first_step + index for index, flag in enumerate(refresh) if flag]
    schedule = Schedule(steady_from=first_step, watched_steps=first_step + len(refresh) - 1, refreshes_seen=len(at))
    if not at:
        return schedule
    gaps = [later - earlier for earlier, later in itertools.pairwise(at)]
    if len(gaps) > 2 and len(set(gaps[1:])) == 1:
        at, gaps = at[1:], gaps[1:]  # the first refresh often has a rule of its own
    schedule.known = bool(gaps)
    schedule.regular = len(set(gaps)) == 1 and schedule.watched_steps - at[-1] < gaps[0]
    schedule.refresh_share = 1 / gaps[0] if schedule.regular else len(at) / len(refresh)
    schedule.period = max(1 if all(refresh) else 2, round(1 / schedule.refresh_share))
    schedule.offset = at[-1] % schedule.period
    return schedule


def periodic_spikes(times: Sequence[float]) -> list[bool]:
    """Work that no op shows, such as numpy's, still shows in time. Noise does not keep a strict beat."""
    for period in range(2, len(times) // MIN_SPIKES + 1):
        offset = max(range(period), key=lambda start: min(times[start::period]))
        others = sorted(ms for index, ms in enumerate(times) if index % period != offset)
        usual = others[int(0.75 * (len(others) - 1))]
        if min(times[offset::period]) > SPIKE_RATIO * usual:
            return [index % period == offset for index in range(len(times))]
    return [False] * len(times)
