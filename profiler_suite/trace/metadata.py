"""What profsuite notes in a trace that it records: `analyze` keeps too few steps to show their schedule."""

import msgspec

from profiler_suite.results.analysis import Schedule
from profiler_suite.results.common import Ceilings
from profiler_suite.results.migrate import upgrade_trace_note
from profiler_suite.trace.tree import Trace

METADATA_KEY = "profsuite"


class Recorded(msgspec.Struct, omit_defaults=True):
    """The note that profsuite puts in the header of a trace."""

    schedules: list[Schedule] = []
    kinds: list[tuple[int, ...]] | None = None  # for each step, the schedules that refresh in it
    costliest: int = 0  # of the schedules
    whole_step: str | None = None  # the scope around the parts of a split optimizer
    ceilings: Ceilings | None = None
    marks_iterations: bool = False  # a training loop's: each step marker is one iteration, and its passes have scopes
    paused_ns: int = 0  # between the pieces of a long window
    subclass: str | None = None  # the type of the parameters, if it dispatches their ops in Python


def recorded_in(trace: Trace) -> Recorded:
    """Return profsuite's note in a trace. It is empty for anyone else's trace, and where the note is damaged."""
    try:
        note = msgspec.convert(upgrade_trace_note(trace.header.get(METADATA_KEY)), Recorded, strict=False)
    except msgspec.ValidationError:
        return Recorded()
    has_shares = all(0 <= schedule.refresh_share <= 1 for schedule in note.schedules)
    named = [*([note.costliest] if note.schedules else ()), *(index for kind in note.kinds or () for index in kind)]
    has_schedules = all(0 <= index < len(note.schedules) for index in named)
    return note if has_shares and has_schedules else Recorded(ceilings=note.ceilings)
