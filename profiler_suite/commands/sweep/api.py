"""`sweep`: one small run for each combination of values. A finished point is its own folder, so a sweep resumes."""

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import GUARD_IDS, main_finding
from profiler_suite.commands.provenance import changed_file, save_provenance, what_changed
from profiler_suite.commands.resuming import claim_to_resume
from profiler_suite.commands.sweep.trends import pareto_front, trends
from profiler_suite.commands.variants import ConfigVariant, idle_key_notes, make_variants
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import checked_vary, combinations
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.measure.protocol import WorkloadInfo
from profiler_suite.measure.rounds import describe_workload
from profiler_suite.measure.side_by_side import measure_config
from profiler_suite.progress import SILENT, Progress
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.sweep import Sweep, SweepRow

PROBE_BATCHES = 16


def sweep(
    config: str | os.PathLike[str] | Mapping[str, Any],
    vary: Mapping[str, Iterable[Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
) -> Sweep:
    """Measure a config at every combination of the values that `vary` gives its dotted keys, and write a run folder."""
    if not vary:
        raise ConfigError("vary is empty; give a dotted key and its values, as in {'defaults.lr': [0.01, 0.1]}")
    source = ConfigSource.open(config)
    return run_sweep(source, checked_vary(vary), overrides or {}, only, Destination(out, force)).finished()


def run_sweep(
    source: ConfigSource,
    vary: dict[str, list[Any]],
    overrides: Mapping[str, Any],
    only: Iterable[str],
    destination: Destination,
    progress: Progress = SILENT,
) -> Published[Sweep]:
    """Run a sweep on a config that is already open, resuming it if it was begun, and publish its report."""
    variants = make_variants(source, combinations(vary), overrides, only)
    config = next((variant for variant in variants if isinstance(variant.outcome, Config)), variants[0]).config
    result = Sweep(created=store.now(), config=config.as_stored(), vary=vary, interrupted=True)
    result.notes += idle_key_notes(variants)
    with claim_to_resume(Sweep, config, vary, destination, [source.document, overrides]) as claim:
        output = claim.output
        output.clear()
        if not claim.is_under_way:
            store.save(result, output.folder)
        points = _Points(output.folder, claim.earlier)
        refusals = _add_points(result, variants, points, progress)
        if len(refusals) == len(variants):
            if not claim.is_under_way:
                (output.folder / store.RESULTS).unlink()
            raise refusals[0]
        result.reused_points = points.reused
        result.notes = points.notes() + result.notes
        for row in pareto_front(result.points):
            row.pareto = True
        result.trends = trends(result.points, vary)
        return output.publish(result)


def _add_points(
    result: Sweep, variants: list[ConfigVariant], points: "_Points", progress: Progress
) -> list[ConfigError]:
    """Add each variant's rows to the result, and return the errors of those whose config was refused."""
    refusals = []
    with contextlib.suppress(KeyboardInterrupt):
        for index, variant in enumerate(variants):
            run = f"{store.POINTS}/{index:03d}"
            point_progress = progress.part(index, len(variants), f"point {index + 1} of {len(variants)}")
            try:
                analysis = points.get(variant, run, point_progress)
            except ConfigError as error:
                refusals.append(error)
                result.points += [
                    SweepRow(values=variant.values, optimizer=spec.name, status="failed", error=str(error))
                    for spec in result.config.optimizers
                ]
            else:
                result.notes += [note for note in analysis.notes if note not in result.notes]
                result.points += _rows(variant.values, analysis, run)
        result.interrupted = False
    return refusals


def _rows(values: dict[str, Any], analysis: Analysis, run: str) -> list[SweepRow]:
    order = [spec.name for spec in analysis.config.optimizers]
    return [
        SweepRow(
            values=values,
            optimizer=result.name,
            status=result.status,
            error=result.error,
            time=result.time,
            memory=result.memory,
            bottleneck=main.id if (main := main_finding(result.findings)) else None,
            run=run,
            warnings=result.warnings + [finding.message for finding in result.findings if finding.id in GUARD_IDS],
        )
        for result in sorted(analysis.optimizers, key=lambda result: order.index(result.name))
    ]


class _Points:
    """Measures a sweep's points into `folder`, or reuses them from the `earlier` folders of the same sweep."""

    def __init__(self, folder: Path, earlier: list[Path]) -> None:
        self._folder = folder
        self._earlier = earlier
        self._runs: list[str] = []
        self._measured_again = Counter[str]()  # by reason
        self.reused = 0

    def get(self, variant: ConfigVariant, run: str, progress: Progress) -> Analysis:
        """Return a variant's analysis, which is kept in the subfolder `run`."""
        workload_info = describe_workload(variant.config, probe_batches=PROBE_BATCHES)
        changes = []
        self._runs.append(run)
        for folder in self._earlier:
            if not (stored := _stored_point(variant.config, folder / run)):
                continue
            if change := what_changed(stored, folder / run, workload_info):
                changes.append(change)
                continue
            if folder != self._folder:
                store.copy_measurements(stored, folder / run, self._folder / run)
                shutil.copyfile(folder / run / store.PROVENANCE, self._folder / run / store.PROVENANCE)
            self.reused += 1
            return stored
        analysis = _measure(variant.config, workload_info, self._folder / run, progress)
        self._measured_again.update(changes[:1])
        return analysis

    def notes(self) -> list[str]:
        notes = [
            f"{text.plural(count, 'stored point')} had to be measured again: {change}."
            for change, count in self._measured_again.items()
        ]
        if change := next(filter(None, (changed_file(self._folder / run) for run in self._runs)), None):
            notes.append(f"{change} during the sweep, so its points may be of different code or data; run it again.")
        return notes


def _stored_point(config: Config, folder: Path) -> Analysis | None:
    """Return an earlier measurement of this config, if the folder holds a complete one."""
    try:
        stored = store.load(folder)
    except InputError:
        return None
    if not isinstance(stored, Analysis) or not store.same_when_stored(stored.config, config):
        return None
    return None if any(optimizer.status == "failed" for optimizer in stored.optimizers) else stored


def _measure(config: Config, workload_info: WorkloadInfo, folder: Path, progress: Progress) -> Analysis:
    began_s = time.time()
    with Destination(folder, force=True).claim() as output:
        measured = measure_config(config, output.folder, progress, workload_info, on_accepted=output.clear)
        if measured.analysis.interrupted:
            raise KeyboardInterrupt
        final_states = filter(None, (measurement.final_state for _, measurement in measured.optimizers))
        files = (file for final_state in final_states for file in final_state.module_files)
        save_provenance(config, workload_info, files, began_s, output.folder)
        store.save_timelines(measured.timelines, output.folder)
        store.save(measured.analysis, output.folder)
        output.swap()
    return measured.analysis
