"""A TensorBoard run for each optimizer of an analysis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from profiler_suite import text
from profiler_suite.report.blocks import Name, Report
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File
from profiler_suite.results.analysis import Analysis
from profiler_suite.text import label


def tensorboard_runs(
    run: Analysis,
    texts: Mapping[str, str],
    traces: Mapping[str, Path],
    varied: dict[str, Any] | None = None,
    defers_large_traces: bool = False,
) -> Iterator[File]:
    """Yield each optimizer's files for TensorBoard. A trace that is deferred is adapted only by `report`."""
    from profiler_suite.report.tensorboard_files import events_file, is_slow_to_adapt, summary_scalars, trace_file

    results = {result.name: result for result in run.optimizers}
    specs = run.config.optimizers
    for spec, slug in zip(specs, text.unique_slugs(spec.name for spec in specs), strict=True):
        result = results.get(spec.name)
        if result is None or result.time is None:
            continue
        options = msgspec.structs.asdict(built_in) if (built_in := spec.built_in_options()) else spec.options
        context = {"optimizer": spec.name, "config": run.config.name, "device": run.environment.device}
        settings = {
            key: value if isinstance(value, bool | int | float) else label(getattr(value, "type", value))
            for key, value in (options | context | (varied or {})).items()
        }
        figures = summary_scalars(result.time, "amortized_ms", "plain_ms", "refresh_ms")
        figures += summary_scalars(result.memory, "state_bytes", "peak_bytes")
        trial_id = f"{run.config.name}/{spec.name}/{run.created}/{varied}"
        yield events_file(slug, figures, texts.get(spec.name, ""), settings, trial_id)
        # In a run of their own, or HParams would show the last sample as if it were the optimizer's figure.
        samples = [("step_ms", sample.step, sample.ms) for turn in result.turns for sample in turn.samples]
        yield events_file(f"{slug}.steps", samples)
        if result.trace and result.trace in traces and not (defers_large_traces and is_slow_to_adapt(result)):
            yield trace_file(slug, slug, traces[result.trace])


def texts_by_optimizer(run: Analysis, report: Report) -> dict[str, str]:
    """Split the report by optimizer: each gets its own section, and the costliest the shared ones too."""
    texts: dict[str, str] = {}
    for name in (result.name for result in run.optimizers if result.time):
        sections = [
            section for section in report.sections if not isinstance(section.title, Name) or section.title == name
        ]
        part = replace(report, sections=sections)
        if texts:
            points = [point for point in report.points if point.startswith(text.code(name))]
            sections = [section for section in sections if isinstance(section.title, Name)]
            part = replace(report, answer=next(iter(points), ""), points=points[1:], sections=sections)
        texts[name] = render_markdown(part, with_plots=False)
    return texts
