"""The points of a sweep. Each is a run of its own, which is measured unless a stored one still holds."""

import shutil
import time
from collections import Counter
from pathlib import Path

from profiler_suite import text
from profiler_suite.commands.provenance import changed_file, save_provenance, what_changed
from profiler_suite.commands.variants import ConfigVariant
from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError
from profiler_suite.measure.protocol import WorkloadInfo
from profiler_suite.measure.rounds import describe_workload
from profiler_suite.measure.side_by_side import measure_config
from profiler_suite.progress import Progress
from profiler_suite.report.publish import Destination
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis

PROBE_BATCHES = 16


class Points:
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
        """Return notes on why points were measured again, and on files that changed meanwhile."""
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
