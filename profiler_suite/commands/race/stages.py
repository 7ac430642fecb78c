"""A race from start to finish: tune everyone, set the target, reach it, and time the iteration."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from profiler_suite import text
from profiler_suite.commands.race.finals import Finish, reach_targets, set_targets
from profiler_suite.commands.race.messages import TrialResult
from profiler_suite.commands.race.pool import PreparedJob, TrialPool, on_own_threads, prepare_job, trial_devices
from profiler_suite.commands.race.schedule import RaceSchedule, Search, has_learnt
from profiler_suite.commands.race.standings import Standings, started_alike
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


def enrol_all(race: Race, config: Config, workload_info: WorkloadInfo, progress: Progress) -> list[PreparedJob]:
    """Bad input raises. An optimizer that cannot be built for another reason has failed, and is left out."""
    jobs = [job_for(config, spec, workload_info) for spec in config.optimizers]
    jobs = accepted(jobs)
    entrants = []
    for job, racer in zip(jobs, race.optimizers, strict=True):
        progress("building", racer.name)
        try:
            entrants.append(prepare_job(job))
        except BadInput as failure:
            place = "" if str(failure).startswith("workload") else f"optimizer {racer.name}: "
            raise ConfigError(f"{place}{failure}") from None
        except WorkerFailure as failure:
            racer.verdict = "failed"
            racer.error = str(failure)
        else:
            racer.configured_lr = entrants[-1].setup.rates.configured
    for entrant in (one for one in entrants if one.name == race.baseline):
        race.initial_loss = entrant.setup.initial_loss
        race.has_validation_loss = entrant.setup.has_validation_loss
    return entrants


def run_race(
    race: Race,
    config: Config,
    entrants: list[PreparedJob],
    entries: Mapping[str, str],
    keep: Callable[[TrialResult], None],
    progress: Progress,
) -> None:
    """Fills in `race`, whose trials so far are not run again. `entries` names each optimizer's entry in the config."""
    if race.initial_loss is None:  # the baseline could not be built
        return
    course = RaceSchedule(config.race.steps, config.seed, config.race.seeds)
    timing_s = TIMING_BUDGETS * config.measure.seconds * len(entrants)
    meter = RaceProgress(
        course, (one.name for one in entrants), race.trials, progress.part(0, 1 / TRIALS_SHARE), timing_s
    )
    standings = Standings(race, course, entrants)
    progress("racing, 0% done")
    with TrialPool(trial_devices(entrants)) as pool:
        heats = TrialRunner(pool, entrants, race.trials, keep, meter)
        tuned = heats.run({one.name: _tune(course, one, one.name == race.baseline) for one in entrants})
        tunings = {name: tuning for name, (tuning, _) in tuned.items()}
        targets = tuned[race.baseline][1]
        standings.add_tunings(tunings, targets)
        learners = [one.name for one in entrants if targets and _learns(tunings[one.name], one)]
        baseline = tunings[race.baseline]
        finishes = heats.run({name: reach_targets(course, tunings[name], targets, baseline) for name in learners}, True)
    standings.add_finishes(finishes)
    if to_time := [one for one in entrants if targets and standings.racers[one.name].verdict != "failed"]:
        rest = progress.part(TRIALS_SHARE / (1 - TRIALS_SHARE), 1 / (1 - TRIALS_SHARE), "timing the iteration")
        measured = _time(config, to_time, finishes, rest)
        if config.measure.threads is None and race.environment.threads > 1 and _stalled_ms(race, measured):
            race.notes.append(ON_ONE_THREAD.format(threads=race.environment.threads))
            race.environment = msgspec.structs.replace(race.environment, threads=1)
            measured = _time(on_own_threads(config), to_time, finishes, rest)
        if stalled_ms := _stalled_ms(race, measured):
            race.notes.append(STALLED.format(time=text.duration(stalled_ms)))
        standings.add_times(measured, entries, is_stalled=bool(stalled_ms))
    race.notes += _notes(race)


def _learns(tuning: Tuning, entrant: PreparedJob) -> bool:
    return has_learnt(tuning.best.score, entrant.setup.initial_loss)


def _tune(course: RaceSchedule, entrant: PreparedJob, is_baseline: bool) -> Search[tuple[Tuning, dict[int, float]]]:
    """The baseline goes on to set the targets, while the others are still being tuned."""
    tuning = yield from tune(course, entrant.setup.rates.anchor, entrant.setup.initial_loss)
    return (yield from set_targets(course, tuning)) if is_baseline and _learns(tuning, entrant) else (tuning, {})


def _time(config: Config, entrants: list[PreparedJob], finishes: Mapping[str, Finish], progress: Progress) -> Measured:
    specs = [
        one.setup.rates.scaled(one.job.optimizer, finishes[one.name].tuning.scale if one.name in finishes else 1)
        for one in entrants
    ]
    with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
        timed = msgspec.structs.replace(config, optimizers=specs)
        measured = measure_config(timed, Path(scratch), progress, entrants[0].job.workload_info, refuse_bad_input=False)
    if measured.analysis.interrupted:
        raise KeyboardInterrupt
    return measured


def _stalled_ms(race: Race, measured: Measured) -> float | None:
    """An iteration that took far longer than in the trials, which had their start-up and validation to do as well."""
    for result, _ in measured.optimizers:
        finished = [trial for trial in race.trials_of(result.name, "tune", "final") if trial.loss is not None]
        if finished and result.time:
            iteration_ms = result.time.amortized_ms + (result.forward_backward_ms or 0)
            if iteration_ms > STALLED_RATIO * min(1000 * trial.seconds / trial.plan.steps for trial in finished):
                return iteration_ms
    return None


def _notes(race: Race) -> list[str]:
    """On what would make the comparison less sure than its intervals say."""
    notes = []
    if not started_alike(race.trials):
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
