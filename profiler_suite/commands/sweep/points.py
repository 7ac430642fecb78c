"""The points of a sweep. Each is a run of its own, which is measured unless a stored one still holds."""

import shutil
import time
from collections import Counter
from pathlib import Path

from profiler_suite import text
from profiler_suite.commands.provenance import changed_file, save_provenance, what_changed
from profiler_suite.commands.variants import ConfigVariant, stored_variant
from profiler_suite.config.schema import Config
from profiler_suite.measure.protocol import WorkloadInfo
from profiler_suite.measure.rounds import describe_workload
from profiler_suite.measure.side_by_side import measure_config
from profiler_suite.progress import Progress
from profiler_suite.report.publish import Destination
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis

PROBE_BATCHES = 16


class Points:
    def __init__(self, folder: Path, earlier: list[Path]) -> None:
        """`earlier` hold the same sweep, if that was run before."""
        self._folder = folder
        self._places = earlier
        self._runs: list[str] = []
        self._measured_again = Counter[str]()  # by reason
        self.reused = 0

    def get(self, variant: ConfigVariant, run: str, progress: Progress) -> Analysis:
        workload_info = describe_workload(variant.config, probe_batches=PROBE_BATCHES)
        changes = []
        self._runs.append(run)
        for place in self._places:
            if stored := stored_variant(variant, place / run):
                if change := what_changed(stored, place / run, workload_info):
                    changes.append(change)
                    continue
                if place != self._folder:
                    store.copy_measurements(stored, place / run, self._folder / run)
                    shutil.copyfile(place / run / store.PROVENANCE, self._folder / run / store.PROVENANCE)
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


def _measure(config: Config, workload_info: WorkloadInfo, folder: Path, progress: Progress) -> Analysis:
    began_s = time.time()
    with Destination(folder, force=True).claim() as output:
        measured = measure_config(config, output.folder, progress, workload_info, on_accepted=output.clear)
        if measured.analysis.interrupted:
            raise KeyboardInterrupt
        footprints = filter(None, (measurement.final_state for _, measurement in measured.optimizers))
        files = (file for final_state in footprints for file in final_state.module_files)
        save_provenance(config, workload_info, files, began_s, output.folder)
        store.save_timelines(measured.timelines, output.folder)
        store.save(measured.analysis, output.folder)
        output.swap()
    return measured.analysis
