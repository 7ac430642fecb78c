"""Telling refresh steps from plain ones, and finding their period. The ops of a step tell more than its time."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from profiler_suite.results.analysis import Schedule

PLAIN_MIN_FREQUENCY = 0.2
MORE_CALLS_RATIO = 1.2
SPIKE_RATIO = 1.5
MIN_SPIKES = 4


@dataclass(frozen=True)
class StepOps:
    names: frozenset[str]
    calls: int
    ms: float


def is_decomposition(op: str) -> bool:
    name = op.removeprefix("aten::").lstrip("_").removeprefix("linalg_").removesuffix("_ex")
    return name in {"eigh", "eigvalsh", "eig", "symeig", "qr", "geqrf", "svd", "svdvals", "cholesky", "inv", "inverse"}


def classify_steps(steps: Sequence[StepOps]) -> tuple[int, list[bool]]:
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
