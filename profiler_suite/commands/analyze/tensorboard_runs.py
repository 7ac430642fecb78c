"""A TensorBoard run for each optimizer of an analysis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.report.blocks import Name, Report
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File
from profiler_suite.results.analysis import Analysis

# Without a graft, these do not change what `sgd` and `adagrad` compute.
_BLOCKS_AND_SCHEDULE = "max_preconditioner_dim", "keep_matrices", "precondition_frequency", "start_preconditioning_step"


def tensorboard_runs(
    run: Analysis,
    texts: Mapping[str, str],
    traces: Mapping[str, Path],
    varied: dict[str, Any] | None = None,
    defers_large_traces: bool = False,
) -> Iterator[File]:
    """Yield each optimizer's files for TensorBoard. A trace that is deferred is adapted only by `report`."""
    from profiler_suite.report.tensorboard_files import (
        events_file,
        is_slow_to_adapt,
        summary_scalars,
        trace_file,
        trial_name,
    )

    results = {result.name: result for result in run.optimizers}
    specs = run.config.optimizers
    for spec, slug in zip(specs, text.unique_slugs(spec.name for spec in specs), strict=True):
        result = results.get(spec.name)
        if result is None or result.time is None:
            continue
        context = {"optimizer": spec.name, "config": run.config.name, "device": run.environment.device}
        figures = summary_scalars(result.time, "amortized_ms", "plain_ms")
        figures += summary_scalars(result.memory, "state_bytes", "peak_bytes")
        trial = trial_name(spec.name, run.config.name, run.created, varied)
        yield events_file(slug, figures, texts.get(spec.name, ""), _settings(spec) | context | (varied or {}), trial)
        # Kept from HParams, which would take the last sample for a figure, and omit a trial that has no refresh.
        samples = [("step_ms", sample.step, sample.ms) for turn in result.turns for sample in turn.samples]
        yield events_file(f"{slug}.steps", samples + summary_scalars(result.time, "refresh_ms"))
        for rank, trace in enumerate(result.traces()):
            if trace and trace in traces and not (defers_large_traces and is_slow_to_adapt(result)):
                yield trace_file(slug, f"rank{rank}" if result.by_rank else slug, traces[trace])


def _settings(spec: OptimizerSpec) -> dict[str, Any]:
    """Return an optimizer's options, with those of its later parts under `rest.`. One that does not apply is None."""
    settings = dict(spec.options)
    if options := spec.built_in_options():
        settings = msgspec.structs.asdict(options) | {"grafting": options.grafting.type if options.grafting else "none"}
        if not options.method and not options.grafting:
            settings |= dict.fromkeys(_BLOCKS_AND_SCHEDULE)
        if spec.preconditioner == "sgd":
            settings["epsilon"] = None
    return settings | {f"rest.{key}": value for key, value in (_settings(spec.rest) if spec.rest else {}).items()}


def texts_by_optimizer(run: Analysis, report: Report) -> dict[str, str]:
    """Split the report by optimizer: each gets the section with its name, and the first all that is shared too."""
    names = sorted(result.name for result in run.optimizers if result.time)  # as the Text tab lists them
    own = {str(section.title): section for section in report.sections if isinstance(section.title, Name)}
    parts = {name: Report(report.title, "", [], [own.pop(name)]) for name in names[1:] if name in own}
    if names:
        shared = [section for section in report.sections if not isinstance(section.title, Name) or section.title in own]
        parts[names[0]] = replace(report, sections=shared)
    return {name: render_markdown(part, with_plots=False) for name, part in parts.items()}
