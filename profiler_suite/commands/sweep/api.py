"""`sweep`: one small run for each combination of values. A finished point is its own folder, so a sweep resumes."""

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import UNRELIABLE_FIGURE_IDS, main_finding
from profiler_suite.commands.provenance import changed_file, save_provenance, what_changed
from profiler_suite.commands.resuming import claim_to_resume
from profiler_suite.commands.sweep.trends import pareto_front, trends
from profiler_suite.commands.variants import ConfigVariant, ineffective_key_notes, make_variants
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
    return run_sweep(source, checked_vary(vary), overrides or {}, only, Destination(out, force)).document_or_raise()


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
    result.notes += ineffective_key_notes(variants)
    with claim_to_resume(Sweep, config, vary, destination, [source.document, overrides]) as claim:
        output = claim.output
        output.clear()
        if not claim.is_under_way:
            store.save(result, output.folder)
        points = _Points(result, output.folder, claim.earlier)
        with contextlib.suppress(KeyboardInterrupt):
            for index, variant in enumerate(variants):
                points.add(variant, progress.part(index, len(variants), f"point {index + 1} of {len(variants)}"))
            result.interrupted = False
        if len(points.refusals) == len(variants):
            if not claim.is_under_way:
                (output.folder / store.RESULTS).unlink()
            raise points.refusals[0]
        result.notes = points.notes() + result.notes
        for row in pareto_front(result.points):
            row.pareto = True
        result.trends = trends(result.points, vary)
        return output.publish(result)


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
            warnings=result.warnings
            + [finding.message for finding in result.findings if finding.id in UNRELIABLE_FIGURE_IDS],
        )
        for result in sorted(analysis.optimizers, key=lambda result: order.index(result.name))
    ]


@dataclass
class _Points:
    """Adds points to a sweep: measured into `folder`, or reused from the `earlier` folders of the same sweep."""

    result: Sweep
    folder: Path
    earlier: list[Path]
    refusals: list[ConfigError] = field(default_factory=list)
    _runs: list[str] = field(default_factory=list)  # each point's subfolder
    _measured_again: Counter[str] = field(default_factory=Counter)  # by reason

    def add(self, variant: ConfigVariant, progress: Progress) -> None:
        self._runs.append(run := f"{store.POINTS}/{len(self._runs):03d}")
        try:
            analysis = self._analysis(variant.config, run, progress)
        except ConfigError as error:
            self.refusals.append(error)
            self.result.points += [
                SweepRow(values=variant.values, optimizer=spec.name, status="failed", error=str(error))
                for spec in self.result.config.optimizers
            ]
        else:
            self.result.notes += [note for note in analysis.notes if note not in self.result.notes]
            self.result.points += _rows(variant.values, analysis, run)

    def _analysis(self, config: Config, run: str, progress: Progress) -> Analysis:
        workload_info = describe_workload(config, probe_batches=PROBE_BATCHES)
        changes = []
        for folder in self.earlier:
            if not (stored := _stored_point(config, folder / run)):
                continue
            if change := what_changed(stored, folder / run, workload_info):
                changes.append(change)
                continue
            if folder != self.folder:
                store.copy_measurements(stored, folder / run, self.folder / run)
                shutil.copyfile(folder / run / store.PROVENANCE, self.folder / run / store.PROVENANCE)
            self.result.reused_points += 1
            return stored
        analysis = _measure(config, workload_info, self.folder / run, progress)
        self._measured_again.update(changes[:1])
        return analysis

    def notes(self) -> list[str]:
        notes = [
            f"{text.plural(count, 'stored point')} had to be measured again: {change}."
            for change, count in self._measured_again.items()
        ]
        if change := next(filter(None, (changed_file(self.folder / run) for run in self._runs)), None):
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
