"""`race`: the seconds that each optimizer, once tuned, needs to reach the loss of a tuned baseline."""

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from profiler_suite import text
from profiler_suite.commands.provenance import changed_file, digests_in, save_provenance, what_changed
from profiler_suite.commands.race.messages import TrialResult
from profiler_suite.commands.race.pool import TRAINER
from profiler_suite.commands.race.schedule import has_moved
from profiler_suite.commands.race.stages import prepare_jobs, run_race
from profiler_suite.commands.resuming import claim_to_resume
from profiler_suite.commands.variants import idle_key_notes, make_variants, side_by_side
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import checked_vary, combinations
from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError
from profiler_suite.measure.jobs import workload_notes
from profiler_suite.measure.protocol import RATE_NAMES, WorkloadInfo
from profiler_suite.measure.rounds import describe_workload
from profiler_suite.measure.worker_process import start_fork_server
from profiler_suite.progress import SILENT, Progress
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.race import Race, Racer

MAX_PROBE_BATCHES = 1000


def race(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    force: bool = False,
) -> Race:
    """Tune each optimizer of a config, find how soon it reaches the baseline's loss, and write a run folder.

    `vary` maps dotted keys of optimizer options to the values that race against each other.
    """
    source = ConfigSource.open(config)
    varied = checked_vary(vary or {})
    return race_config(source, varied, overrides or {}, only, Destination(out, force)).finished()


def race_config(
    source: ConfigSource,
    vary: dict[str, list[Any]],
    overrides: Mapping[str, Any],
    only: Iterable[str],
    destination: Destination,
    progress: Progress = SILENT,
) -> Published[Race]:
    """Run a race on a config that is already open, resuming it if it was begun, and publish its report."""
    variants = make_variants(source, combinations(vary), overrides, only, to_race=True)
    config, origins = side_by_side(variants)
    entries = {name: origin.entry for name, origin in origins.items()}
    with claim_to_resume(Race, config, vary, destination, [source.document, overrides]) as claim:
        progress("loading", "torch")
        start_fork_server(TRAINER)  # or every trial would import it anew
        workload_info = describe_workload(config, probe_batches=min(config.race.steps, MAX_PROBE_BATCHES))
        began_s = time.time()
        output = claim.output  # only now, since building a workload may fill a cache
        result = Race(
            created=store.now(),
            baseline=next(name for name, entry in entries.items() if entry == config.race.baseline),
            optimizers=[Racer(name=name, values=origin.values) for name, origin in origins.items()],
            config=config.as_stored(),
            vary=vary,
            environment=workload_info.environment,
            parameters=workload_info.parameters,
            text=workload_info.text,
            interrupted=True,
            notes=idle_key_notes(variants) + _varied_rate_notes(vary) + workload_notes(config, workload_info),
        )
        prepared_jobs = prepare_jobs(result, config, workload_info, progress)
        files = _reuse_trials(result, claim.earlier, workload_info)
        output.clear()
        log = _TrialLog(result, config, workload_info, output.folder, began_s)
        log.begin([*files, *(file for prepared in prepared_jobs for file in prepared.setup.module_files)])
        with contextlib.suppress(KeyboardInterrupt):
            run_race(result, config, prepared_jobs, entries, log.keep, progress)
            result.interrupted = False
        if change := changed_file(output.folder):
            result.notes.append(
                f"{change} during the race, so its trials may be of different code or data; run it again."
            )
        order = {racer.name: position for position, racer in enumerate(result.optimizers)}
        result.trials.sort(key=lambda trial: order[trial.optimizer])
        progress("writing", "the report", 1)
        return output.publish(result)


def _varied_rate_notes(vary: Mapping[str, Any]) -> list[str]:
    return [
        f"The race tunes the learning rate, so {text.code(key)} only sets the ratio between a split's parts."
        for key in vary
        if key.rpartition(".")[2] in RATE_NAMES
    ]


def _reuse_trials(result: Race, earlier: list[Path], workload_info: WorkloadInfo) -> Iterable[str]:
    """Copy an earlier race's trials into `result` if they still hold, and return the files that they imported."""
    if earlier:
        folder = earlier[0]
        stored = store.load(folder)
        assert isinstance(stored, Race)
        change = what_changed(stored, folder, workload_info)
        if not change and (stored.text != result.text or has_moved(stored.initial_loss or 0, result.initial_loss or 0)):
            change = "the workload's data or initial loss has changed"
        if not change:
            # A crash may have been the machine's doing.
            result.trials = [trial for trial in stored.trials if trial.outcome != "crashed"]
            result.reused_trials = len(result.trials)
            return digests_in(folder)
        if stored.trials:
            result.notes.append(f"{text.plural(len(stored.trials), 'stored trial')} had to be run again: {change}.")
    return ()


class _TrialLog:
    """Stores the race after every trial, with the code that it ran. If the disk is full, the race still goes on."""

    def __init__(self, result: Race, config: Config, workload_info: WorkloadInfo, folder: Path, began_s: float) -> None:
        self._result = result
        self._folder = folder
        self._save_provenance = functools.partial(
            save_provenance, config, workload_info, began_s=began_s, folder=folder
        )
        self._files: set[str] = set()

    def begin(self, files: Iterable[str]) -> None:
        self._save()  # first, or trials that no longer hold would lie beside the new code's digests
        self._add_files(files)

    def keep(self, finished: TrialResult) -> None:
        self._result.trials.append(finished.trial)
        self._add_files(finished.module_files)
        self._save()

    def _add_files(self, files: Iterable[str]) -> None:
        if new := set(files) - self._files:
            self._files |= new
            with contextlib.suppress(InputError):
                self._save_provenance(self._files)

    def _save(self) -> None:
        with contextlib.suppress(InputError):
            store.save(self._result, self._folder)
