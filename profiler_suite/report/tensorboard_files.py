"""TensorBoard's files for a run: figures as scalars, settings as hparams, and the report as text."""

import io
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from profiler_suite.report.presentation import File, flat
from profiler_suite.results.common import Breakdown
from profiler_suite.results.store import ADAPTED_SUFFIX, EVENTS, TENSORBOARD
from profiler_suite.text import label

SUMMARY_STEPS = 10  # Scalars takes a lone point for an outlier, so a figure is written as a level line
MANY_CALLS = 10_000  # with fewer, a step that lacks shapes is compiled, and its trace is small

Scalar = tuple[str, int, float]  # its tag, step and value


def summary_scalars(source: object, *names: str) -> list[Scalar]:
    """Return those of the named attributes that are known, as the figures that HParams shows."""
    known = {name: value for name in names if (value := getattr(source, name, None)) is not None}
    return [(f"summary/{name}", step, value) for name, value in known.items() for step in range(SUMMARY_STEPS)]


def trial_name(optimizer: str, config: str, created: str, varied: Mapping[str, Any] | None = None) -> str:
    """Return a trial's name in HParams. Its column is narrow, so what differs most comes first."""
    values = [f"{key}={label(value)}" for key, value in (varied or {}).items()]
    return f"{' '.join([optimizer, *values])} (config {config}, {created.replace('T', ' ').replace('+00:00', ' UTC')})"


def events_file(
    run: str,
    scalars: Sequence[Scalar],
    markdown: str = "",
    settings: Mapping[str, Any] | None = None,
    trial: str = "",
    step_s: float = 0.0,
) -> File:
    """Return the event file of one TensorBoard run. Its steps are `step_s` apart on the axis of relative time."""
    hparams = {key: flat(value) for key, value in (settings or {}).items() if value is not None}
    # HParams averages trials of one name, and two runs may start in the same second. It names a nameless one by path.
    trial_id = trial and f"{trial} #{zlib.crc32(repr(scalars).encode()) & 0xFFFF:04x}"
    summaries = [(0, hparams_pb(hparams, trial_id=trial_id))] if hparams else []
    summaries += [(step, Summary(value=[Summary.Value(tag=tag, simple_value=value)])) for tag, step, value in scalars]
    if markdown:
        summaries.append((0, text_pb("report", markdown)))
    # TensorBoard's own writer would put the host's name in the file's, and not write it atomically.
    content = io.BytesIO()
    writer = RecordWriter(content)
    now = time.time()
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    # A running TensorBoard reads only files with new names, and drops what it had at every start but the first.
    for _ in range(2):
        writer.write(Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)).SerializeToString())
    for step, summary in summaries:
        writer.write(Event(wall_time=now + step * step_s, step=step, summary=summary).SerializeToString())
    return File(Path(TENSORBOARD, run, EVENTS.replace("*", f"{now:.6f}")), content.getvalue())


def trace_file(run: str, worker: str, trace: Path) -> File:
    return File(Path(TENSORBOARD, run, f"{worker}{ADAPTED_SUFFIX}"), trace)


def is_slow_to_adapt(step: Breakdown) -> bool:
    """Tell whether a step's trace was too large to be recorded with shapes."""
    return not step.has_shapes and sum(op.calls for op in step.ops) > MANY_CALLS
