"""TensorBoard's files for a run: adapted traces, step times as scalars, settings as hparams, the report as text."""

import io
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from profiler_suite.commands.race.charts import drawn_trial
from profiler_suite.config.overrides import label
from profiler_suite.files import write_file
from profiler_suite.processes import map_over_files
from profiler_suite.report.adapted_trace import write_adapted_trace
from profiler_suite.report.run_files import samples_folder, tensorboard_traces
from profiler_suite.results.analysis import Analysis, OptimizerResult
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.store import EVENTS

MIN_PARALLEL_BYTES = 20_000_000
MANY_CALLS = 10_000  # with fewer, a step that lacks shapes is compiled, and its trace is small


def write_analysis(
    run: Analysis,
    folder: Path,
    texts: Mapping[str, str],
    traces: Mapping[str, Path],
    varied: dict[str, Any] | None = None,
    is_new: bool = False,
) -> None:
    """Each optimizer is one TensorBoard run. A trace that was too large for shapes is adapted only by `report`."""
    copies: dict[Path, Path] = {}
    results = {result.name: result for result in run.optimizers}
    for spec, adapted in zip(run.config.optimizers, tensorboard_traces(run), strict=True):
        result = results.get(spec.name)
        if result is None or result.time is None:
            continue
        options = msgspec.structs.asdict(built_in) if (built_in := spec.built_in_options()) else spec.options
        settings = {"optimizer": spec.name, "config": run.config.name, "device": run.environment.device}
        plain = {
            key: value if isinstance(value, bool | int | float) else label(getattr(value, "type", value))
            for key, value in (options | settings | (varied or {})).items()
        }
        summaries = [
            (0, hparams_pb(plain, trial_id=f"{run.config.name}/{spec.name}/{run.created}/{varied}")),
            *_scalars(result),
        ]
        _write_events(folder / adapted.parent, summaries + _text(texts.get(spec.name)))
        # HParams would show the last sample as if it were the optimizer's figure.
        samples = [(sample.step, _scalar("step_ms", sample.ms)) for turn in result.turns for sample in turn.samples]
        _write_events(folder / samples_folder(adapted), samples)
        is_put_off = is_new and not result.has_shapes and sum(op.calls for op in result.ops) > MANY_CALLS
        if result.trace and not is_put_off and result.trace in traces:
            copies[folder / adapted] = traces[result.trace]
    _adapt(copies)


def write_inspection(run: Inspection, folder: Path, markdown: str, traces: Mapping[str, Path]) -> None:
    copies: dict[Path, Path] = {}
    for trace, adapted in zip(run.traces, tensorboard_traces(run), strict=True):
        if not run.ranks or trace is run.traces[0]:
            steps = [(step, _scalar("step_ms", ms)) for step, ms in trace.numbered_step_times()]
            _write_events(folder / adapted.parent, steps + _text(markdown * (trace is run.traces[0])))
        if trace.path in traces:
            copies[folder / adapted] = traces[trace.path]
    _adapt(copies)


def write_race(run: Race, folder: Path, markdown: str) -> None:
    """Each optimizer's curves are those of the plots. Their relative time is steps times the measured iteration."""
    racers = {racer.name: racer for racer in run.optimizers}
    for spec, adapted in zip(run.config.optimizers, tensorboard_traces(run), strict=True):
        if (racer := racers.get(spec.name)) is None or (trial := drawn_trial(run, racer)) is None:
            continue
        settings = {"optimizer": racer.name, "config": run.config.name} | ({"lr": racer.lr} if racer.lr else {})
        settings |= {key: label(value) for key, value in racer.values.items()}
        figures = {name: getattr(racer, name) for name in ("steps_to_target", "seconds_to_target", "speedup")}
        summaries = [
            (0, hparams_pb(settings, trial_id=f"{run.config.name}/{racer.name}/{run.created}")),
            *((0, _scalar(f"summary/{name}", value)) for name, value in figures.items() if value is not None),
            *((step, _scalar("loss/training", loss)) for step, loss in trial.training_losses),
            *((step, _scalar("loss/validation", loss)) for step, loss in trial.validation_losses),
            *_text(markdown),
        ]
        markdown = ""
        _write_events(folder / adapted.parent, summaries, (racer.iteration_ms or 0) / 1000)


def _adapt(sources: dict[Path, Path]) -> None:
    map_over_files(write_adapted_trace, list(sources.values()), list(sources), min_bytes=MIN_PARALLEL_BYTES)


def _text(markdown: str | None) -> list[tuple[int, Any]]:
    return [(0, text_pb("report", markdown))] if markdown else []


def _scalar(tag: str, value: float) -> Any:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value)])


def _scalars(result: OptimizerResult) -> Iterator[tuple[int, Any]]:
    assert result.time is not None
    for source, names in (
        (result.time, ("amortized_ms", "plain_ms", "refresh_ms")),
        (result.memory, ("state_bytes", "peak_bytes")),
    ):
        for name in names:
            if (value := getattr(source, name, None)) is not None:
                yield 0, _scalar(f"summary/{name}", value)


def _write_events(folder: Path, summaries: list[tuple[int, Any]], step_s: float = 0.0) -> None:
    """TensorBoard's own writer would put the host's name in the file's, and not write it atomically."""
    content, now = io.BytesIO(), time.time()
    writer = RecordWriter(content)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    # A running TensorBoard reads only files with new names, and drops what it had at every start but the first.
    for _ in range(2):
        writer.write(Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)).SerializeToString())
    for step, summary in summaries:
        writer.write(Event(wall_time=now + step * step_s, step=step, summary=summary).SerializeToString())
    for earlier in folder.glob(EVENTS):
        earlier.unlink()
    write_file(folder / EVENTS.replace("*", f"{now:.6f}"), content.getvalue())
