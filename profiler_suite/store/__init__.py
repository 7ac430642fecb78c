"""A run on disk: its folder, and the documents in it."""

from profiler_suite.store.contents import copy_measurements, points_of, traces_of
from profiler_suite.store.documents import (
    ADAPTED_SUFFIX,
    CHROME,
    PLOTS,
    POINTS,
    PROVENANCE,
    RESULTS,
    SUBFOLDERS,
    TENSORBOARD,
    TIMELINES,
    Timelines,
    is_run,
    load,
    load_timelines,
    now,
    parse,
    same_when_stored,
    save,
    save_timelines,
    to_json,
)
from profiler_suite.store.folder import UNFINISHED, RunFolder
from profiler_suite.store.swap import OURS

__all__ = [
    "ADAPTED_SUFFIX",
    "CHROME",
    "OURS",
    "PLOTS",
    "POINTS",
    "PROVENANCE",
    "RESULTS",
    "SUBFOLDERS",
    "TENSORBOARD",
    "TIMELINES",
    "UNFINISHED",
    "RunFolder",
    "Timelines",
    "copy_measurements",
    "is_run",
    "load",
    "load_timelines",
    "now",
    "parse",
    "points_of",
    "same_when_stored",
    "save",
    "save_timelines",
    "to_json",
    "traces_of",
]
