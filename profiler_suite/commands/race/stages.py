"""A race from start to finish: tune every optimizer, set the target, reach it, and time the iteration."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from profiler_suite import text
from profiler_suite.commands.race.final_trials import StepsToTarget, reach_targets, set_targets
from profiler_suite.commands.race.messages import RaceSetup, TrialResult
from profiler_suite.commands.race.outcomes import Outcomes, have_same_start
from profiler_suite.commands.race.pool import PreparedJob, TrialPool, prepare_job, trial_devices, with_trial_threads
from profiler_suite.commands.race.schedule import RaceSchedule, Search
from profiler_suite.commands.race.trials import RaceProgress, TrialRunner
from profiler_suite.commands.race.tuning import Tuning, tune
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.measure.capacity import accepted
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.protocol import BadInput, WorkerFailure, WorkloadInfo
from profiler_suite.measure.side_by_side import Measured, measure_config
from profiler_suite.progress import Progress
from profiler_suite.results.race import Race

TRIALS_SHARE = 0.9  # of the progress bar
TIMING_BUDGETS = 2.5  # how many times `measure.seconds` it usually takes to time and profile one optimizer
STALLED_RATIO = 3
ON_ONE_THREAD = (
    "With {threads} threads an iteration took far longer than in the trials, as happens on a busy machine, so it was "
    "timed on one thread."
)
STALLED = (
    "An iteration was timed at {time}, far longer than in the trials, so there is no verdict. Stop other work, and "
    "run the same command with this folder as --out: it keeps the trials."
)


def prepare_jobs(race: Race, config: Config, workload_info: WorkloadInfo, progress: Progress) -> list[PreparedJob]:
    """Build every optimizer once, and return those that can race.

    Bad input raises. An optimizer that cannot be built for another reason is marked as failed in `race`.
    """
    jobs = accepted([job_for(config, spec, workload_info) for spec in config.optimizers])
    prepared_jobs = []
    for job, racer in zip(jobs, race.optimizers, strict=True):
        progress("building", racer.name)
        try:
            prepared = prepare_job(job)
        except BadInput as failure:
            place = "" if str(failure).startswith("workload") else f"optimizer {racer.name}: "
            raise ConfigError(f"{place}{failure}") from None
        except WorkerFailure as failure:
            racer.verdict = "failed"
            racer.error = str(failure)
        else:
            prepared_jobs.append(prepared)
            racer.configured_lr = prepared.setup.rates.configured
            if racer.name == race.baseline:
                race.initial_loss = prepared.setup.initial_loss
                race.has_validation_loss = prepared.setup.has_validation_loss
    return prepared_jobs


def run_race(
    race: Race,
    config: Config,
    prepared_jobs: list[PreparedJob],
    entries: Mapping[str, str],
    keep: Callable[[TrialResult], None],
    progress: Progress,
) -> None:
    """Run the trials that `race` lacks, time the iterations, and fill in its results.

    `entries` names each optimizer's entry in the config. `keep` is given each trial as it finishes.
    """
    if race.initial_loss is None:  # the baseline could not be built
        return
    jobs = {prepared.name: prepared for prepared in prepared_jobs}
    schedule = RaceSchedule(config.race.steps, config.seed, config.race.seeds)
    timing_s = TIMING_BUDGETS * config.measure.seconds * len(jobs)
    race_progress = RaceProgress(schedule, jobs, race.trials, progress.part(0, 1 / TRIALS_SHARE), timing_s)
    outcomes = Outcomes(race, schedule, jobs)
    progress("racing, 0% done")
    with TrialPool(trial_devices(prepared_jobs)) as pool:
        runner = TrialRunner(pool, jobs, race.trials, keep, race_progress)
        tuned = runner.run({name: _tune(schedule, jobs[name].setup, name == race.baseline) for name in jobs})
        tunings = {name: tuning for name, (tuning, _) in tuned.items()}
        baseline, targets = tuned[race.baseline]
        outcomes.add_tunings(tunings, targets)
        searches = {
            name: reach_targets(schedule, tuning, targets, baseline)
            for name, tuning in tunings.items()
            if targets and tuning.has_learnt
        }
        finals = runner.run(searches, are_last=True)
    outcomes.add_finals(finals)
    if to_time := [jobs[name] for name in jobs if targets and outcomes.racers[name].verdict != "failed"]:
        rest = progress.part(TRIALS_SHARE / (1 - TRIALS_SHARE), 1 / (1 - TRIALS_SHARE), "timing the iteration")
        measured = _time_iterations(config, to_time, finals, rest)
        if config.measure.threads is None and race.environment.threads > 1 and _stalled_ms(race, measured):
            race.notes.append(ON_ONE_THREAD.format(threads=race.environment.threads))
            race.environment = msgspec.structs.replace(race.environment, threads=1)
            measured = _time_iterations(with_trial_threads(config), to_time, finals, rest)
        if stalled_ms := _stalled_ms(race, measured):
            race.notes.append(STALLED.format(time=text.duration(stalled_ms)))
        outcomes.add_times(measured, entries, is_stalled=bool(stalled_ms))
    race.notes += _notes(race)


def _tune(schedule: RaceSchedule, setup: RaceSetup, is_baseline: bool) -> Search[tuple[Tuning, dict[int, float]]]:
    """Tune one optimizer. The baseline goes on to set the targets, while the others are still being tuned."""
    tuning = yield from tune(schedule, setup.rates.reference_rate, setup.initial_loss)
    if is_baseline and tuning.has_learnt:
        return (yield from set_targets(schedule, tuning))
    return tuning, {}


def _time_iterations(
    config: Config, prepared_jobs: list[PreparedJob], finals: Mapping[str, StepsToTarget], progress: Progress
) -> Measured:
    """Time the optimizers in turns, as `analyze` does, at the rates of their final trials."""
    scales = {name: final.tuning.scale for name, final in finals.items()}
    specs = [
        prepared.setup.rates.scaled(prepared.job.optimizer, scales.get(prepared.name, 1)) for prepared in prepared_jobs
    ]
    workload_info = prepared_jobs[0].job.workload_info
    with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
        timed = msgspec.structs.replace(config, optimizers=specs)
        measured = measure_config(timed, Path(scratch), progress, workload_info, refuse_bad_input=False)
    if measured.analysis.interrupted:
        raise KeyboardInterrupt
    return measured


def _stalled_ms(race: Race, measured: Measured) -> float | None:
    """Return the time of an iteration that took far longer than in the trials, if one did.

    The trials' times are upper bounds, since they include start-up and validation.
    """
    for result, _ in measured.optimizers:
        finished = [trial for trial in race.trials_of(result.name, "tune", "final") if trial.loss is not None]
        if finished and result.time:
            iteration_ms = result.time.amortized_ms + (result.forward_backward_ms or 0)
            if iteration_ms > STALLED_RATIO * min(1000 * trial.seconds / trial.plan.steps for trial in finished):
                return iteration_ms
    return None


def _notes(race: Race) -> list[str]:
    """Return notes on whatever makes the comparison less sure than its intervals say."""
    notes = []
    if not have_same_start(race.trials):
        notes.append(
            "Trials with one seed began with different losses, so they did not all get the same weights and batches, "
            "and get no verdict. Draw random numbers from the global generators of torch, numpy or Python, which the "
            "race seeds."
        )
    if len(race.targets) > 1 and len({loss for _, loss in race.targets}) == 1:
        notes.append(
            "Every seed gave the same loss, so the intervals leave out the luck of weights and batches. Do not seed "
            "them in the workload: the race does."
        )
    if 0 < len(race.targets) < race.config.race.seeds:
        lost = text.plural(race.config.race.seeds - len(race.targets), "seed")
        notes.append(f"The baseline diverged or crashed on {lost}, which the race leaves out.")
    return notes
