"""A run on disk: its folder, and the documents in it."""

from profiler_suite.store.documents import (
    CHROME,
    PLOTS,
    POINTS,
    RESULTS,
    TENSORBOARD,
    TIMELINES,
    Timelines,
    is_run,
    load,
    load_timelines,
    now,
    same_when_stored,
    save,
    save_timelines,
    to_json,
)
from profiler_suite.store.folder import RunFolder

__all__ = [
    "CHROME",
    "PLOTS",
    "POINTS",
    "RESULTS",
    "TENSORBOARD",
    "TIMELINES",
    "RunFolder",
    "Timelines",
    "is_run",
    "load",
    "load_timelines",
    "now",
    "same_when_stored",
    "save",
    "save_timelines",
    "to_json",
]
