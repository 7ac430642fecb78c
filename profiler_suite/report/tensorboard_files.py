"""TensorBoard's files for a run: adapted traces, step times as scalars, settings as hparams, the report as text."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from profiler_suite.diagnose.scaling import label
from profiler_suite.files import write_file
from profiler_suite.processes import map_over_files
from profiler_suite.report.adapted_trace import write_adapted_trace
from profiler_suite.results.analysis import Analysis, OptimizerResult
from profiler_suite.results.inspection import Inspection
from profiler_suite.store import TENSORBOARD
from profiler_suite.text import unique_slugs

MIN_PARALLEL_BYTES = 20_000_000
MANY_CALLS = 10_000  # with fewer, a step that lacks shapes is compiled, and its trace is small
_TRACE_SUFFIX = ".1.pt.trace.json.gz"  # the plugin looks for <worker>.<digits>.pt.trace.json.gz


def write_analysis(
    run: Analysis, folder: Path, markdown: str, varied: dict[str, Any] | None = None, is_new: bool = False
) -> None:
    """Each optimizer is one TensorBoard run. A trace that was too large for shapes is adapted only by `report`."""
    slugs = unique_slugs(spec.name for spec in run.config.optimizers)
    copies: dict[Path, Path] = {}
    results = {result.name: result for result in run.optimizers}
    for spec, slug in zip(run.config.optimizers, slugs, strict=True):
        result = results.get(spec.name)
        if result is None or result.time is None:
            continue
        options = msgspec.structs.asdict(built_in) if (built_in := spec.built_in_options()) else spec.options
        settings = {"optimizer": spec.name, "config": run.config.name, "device": run.environment.device}
        plain = {
            key: value if isinstance(value, bool | int | float) else label(getattr(value, "type", value))
            for key, value in (options | settings | (varied or {})).items()
        }
        summaries = [(0, hparams_pb(plain, trial_id=f"{folder.name}/{slug}/{run.created}")), *_scalars(result)]
        _write_events(folder / TENSORBOARD / slug, [*summaries, (0, text_pb("report", markdown))])
        is_put_off = is_new and not result.has_shapes and sum(op.calls for op in result.ops) > MANY_CALLS
        if result.trace and not is_put_off and (trace := _inside(folder, result.trace)):
            copies[folder / TENSORBOARD / slug / f"{slug}{_TRACE_SUFFIX}"] = trace
    _adapt(copies)


def write_inspection(run: Inspection, folder: Path, markdown: str, with_traces: bool) -> None:
    """Ranks are the workers of one TensorBoard run; unrelated traces are a run each."""
    slugs = unique_slugs(Path(trace.path).name.split(".json")[0].removesuffix(".trace") for trace in run.traces)
    copies: dict[Path, Path] = {}
    for trace, slug in zip(run.traces, slugs, strict=True):
        target = folder / TENSORBOARD / ("ranks" if run.ranks else slug)
        if not run.ranks or trace is run.traces[0]:
            steps = [(step, _scalar("step_ms", ms)) for step, ms in trace.numbered_step_times()]
            _write_events(target, [*steps, (0, text_pb("report", markdown))])
        source = _inside(folder, trace.path) if run.kind == "run" else Path(trace.path) if with_traces else None
        if source is not None and source.is_file():
            copies[target / f"{slug}{_TRACE_SUFFIX}"] = source
    _adapt(copies)


def _adapt(sources: dict[Path, Path]) -> None:
    map_over_files(write_adapted_trace, list(sources.values()), list(sources), min_bytes=MIN_PARALLEL_BYTES)


def _inside(folder: Path, relative: str) -> Path | None:
    path = (folder / relative).resolve()
    return path if path.is_file() and path.is_relative_to(folder.resolve()) else None


def _scalar(tag: str, value: float) -> Any:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value)])


def _scalars(result: OptimizerResult) -> Iterator[tuple[int, Any]]:
    assert result.time is not None
    for sample in (sample for turn in result.turns for sample in turn.samples):
        yield sample.step, _scalar("step_ms", sample.ms)
    for source, names in (
        (result.time, ("amortized_ms", "plain_ms", "refresh_ms")),
        (result.memory, ("state_bytes", "peak_bytes")),
    ):
        for name in names:
            if (value := getattr(source, name, None)) is not None:
                yield 0, _scalar(f"summary/{name}", value)


def _write_events(folder: Path, summaries: list[tuple[int, Any]]) -> None:
    """TensorBoard's own writer would put the host's name in the file's, and not write it atomically."""
    content, now = io.BytesIO(), time.time()
    writer = RecordWriter(content)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for step, summary in summaries:
        writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
    write_file(folder / "events.out.tfevents.0.profsuite", content.getvalue())
