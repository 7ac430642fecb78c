"""`gate`: a verdict on two source trees, measured in turns over fresh pairs of processes."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from profiler_suite import text
from profiler_suite.analysis.ratios import Ratio, paired_ratio, time_verdict
from profiler_suite.analysis.timing.step_times import StepTimes, lower_quartile
from profiler_suite.commands.compare.judge import Limits, gate_is_over, judge, judge_results, overall, what_would_tell
from profiler_suite.commands.compare.workload_difference import workload_difference
from profiler_suite.commands.gate.source_trees import source_trees
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.measure.jobs import job_for, workload_notes
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import full_result, timed_result
from profiler_suite.measure.protocol import BadInput, Job, WrongTree
from profiler_suite.measure.rounds import describe_workload, measure
from profiler_suite.measure.same_results import REPLAY_LIMIT_S, Replays, compare_results
from profiler_suite.progress import SILENT, Progress
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.comparison import Gate, OptimizerComparison

ROUNDS_PER_PAIR = 6


def gate(
    config: str | os.PathLike[str] | Mapping[str, Any],
    base: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    budget: float = 90,
    time_tolerance: float = Limits.time_tolerance,
    memory_tolerance: float = Limits.memory_tolerance,
    max_step_ms: float | None = None,
    max_memory_bytes: int | None = None,
    same_results: bool = False,
    force: bool = False,
) -> Gate:
    """Judge the working tree against `base`, a git revision or a folder. It writes files only with `out`.

    `budget` is in seconds for each optimizer, and tolerances are fractions. A regression is a verdict, not an error.
    With `same_results`, other updates from the same gradients are one too.
    """
    if not budget > 0:
        raise InputError("budget must be above 0; give the seconds for each optimizer")
    resolved = ConfigSource.open(config).resolve(overrides, only)
    limits = Limits(time_tolerance, memory_tolerance, max_step_ms, max_memory_bytes, same_results)
    return run_gate(resolved, os.fspath(base), limits, budget, Destination(out, force)).finished()


def run_gate(
    config: Config, base: str, limits: Limits, budget_s: float, destination: Destination, progress: Progress = SILENT
) -> Published[Gate]:
    """`budget_s` is for each optimizer."""
    with destination.claim() as output:
        return output.publish(_gate(config, base, limits, budget_s, progress))


def _gate(config: Config, base: str, limits: Limits, budget_s: float, progress: Progress) -> Gate:
    config = msgspec.structs.replace(config, measure=msgspec.structs.replace(config.measure, rounds=ROUNDS_PER_PAIR))
    for key in ("checkpoint", "huggingface"):  # data, not code: both sides read the same file
        if (name := getattr(config.workload, key)) and Path(name).exists():
            config.workload = msgspec.structs.replace(config.workload, **{key: str(Path(name).resolve())})
    with source_trees(base) as (base_tree, new_tree, base_name):
        progress("loading", "torch")
        ours = describe_workload(config, new_tree, with_ceilings=False)
        theirs = describe_workload(config, base_tree, with_ceilings=False) if config.workload.target else ours
        if difference := workload_difference(theirs.parameters, ours.parameters):
            raise InputError(f"the trees build different workloads: {difference}; use a shapes workload")
        result = Gate(
            created=store.now(),
            verdict=None,
            base=base_name,
            new="the working tree",
            time_tolerance=limits.time_tolerance,
            memory_tolerance=limits.memory_tolerance,
            notes=workload_notes(config, ours),
            imported={"base": [], "new": []},
        )
        if base_tree.root == new_tree.root:
            result.notes.append("The base is the working tree itself, so this shows only the gate's own noise.")
        pairs = [[job_for(config, s, theirs, base_tree), job_for(config, s, ours, new_tree)] for s in config.optimizers]
        for index, jobs in enumerate(pairs):
            result.optimizers.append(_gate_optimizer(result, jobs, limits, budget_s, progress.part(index, len(pairs))))
    result.verdict = overall(optimizer.verdict for optimizer in result.optimizers)
    return result


def _gate_optimizer(
    result: Gate, jobs: list[Job], limits: Limits, budget_s: float, progress: Progress
) -> OptimizerComparison:
    name = jobs[0].optimizer.name
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
        first_progress = replace(progress, heading="pair 1", width=0)
        first = measure(jobs, first_progress, traces=Path(scratch), refuse_bad_input=False)
        base, new = (full_result(measurement)[0] for measurement in first.measurements)
    if not first.took_turns:
        result.notes.append(f"Both sides of {text.code(name)} cannot share the device, so they ran in sequence.")
    if bool(base.tf32) != bool(new.tf32):
        result.notes.append(f"{text.code(name)} uses TF32 on only one side.")
    _check_sides(result, name, first.measurements)
    if base.status != "ok" or new.status != "ok":
        return judge(name, base, new, None, limits)

    jobs = [replace(side.job, schedules=side.schedules) for side in first.measurements]
    ratios = [_pair_ratio(first.measurements)]
    while True:
        spent = min(1.0, (time.monotonic() - began) / budget_s)
        replace(progress, heading=f"pair {len(ratios) + 1}")("timing", name, spent)
        order = -1 if len(ratios) % 2 else 1
        pair = measure(jobs[::order], refuse_bad_input=False).measurements[::order]
        sides = [timed_result(measurement) for measurement in pair]
        if any(side.status != "ok" for side in sides):
            return _after_failure(name, base, sides, limits)
        ratios.append(_pair_ratio(pair))
        for pooled, side, earlier in zip((base, new), pair, first.measurements, strict=True):
            if len(side.schedules) == len(earlier.schedules):  # one that is watched again may show others
                pooled.turns = pooled.turns + side.turns
                pooled.time = StepTimes(pooled.turns, earlier.schedules).timing()
        comparison = judge(name, base, new, ratio := paired_ratio(ratios), limits)
        if gate_is_over(comparison.verdict, len(ratios), (time.monotonic() - began) / budget_s):
            break
    if comparison.verdict == time_verdict(ratio, limits.time_tolerance) == "inconclusive":
        threads = jobs[0].workload_info.environment.threads
        comparison.reasons.append(what_would_tell(ratios, limits.time_tolerance, time.monotonic() - began, threads))
    comparison.pair_ratios = ratios
    progress("comparing results", name, 1)
    base_replays, new_replays = map(Replays, first.measurements)
    judge_results(comparison, compare_results(base_replays, new_replays, max(budget_s, REPLAY_LIMIT_S)), limits)
    return comparison


def _pair_ratio(pair: list[Measurement]) -> float:
    """One number for a pair, since the steps of one process share its luck with memory layout and cores."""
    base, new = (StepTimes(side.turns, side.schedules, lower_quartile).by_round() for side in pair)
    return Ratio.by_round(new, base).value


def _after_failure(
    name: str, base: OptimizerResult, sides: list[OptimizerResult], limits: Limits
) -> OptimizerComparison:
    if sides[1].status != "ok":
        return judge(name, base, sides[1], None, limits)
    return OptimizerComparison(name=name, verdict="inconclusive", reasons=[f"the base failed: {sides[0].error}"])


def _check_sides(result: Gate, name: str, first: list[Measurement]) -> None:
    refusals = [side.failure for side in first if isinstance(side.failure, BadInput)]
    wrong_tree = next((failure for failure in refusals if isinstance(failure, WrongTree)), None)
    if wrong_tree or len(refusals) == len(first):
        raise ConfigError(f"optimizer {name}: {wrong_tree or refusals[-1]}")
    imported = [side.final_state.imported if side.final_state else None for side in first]
    if imported[0] == [] and imported[1]:
        raise InputError(f"the base took {name} from outside its tree, which lacks {imported[1][0]}; check --base")
    if imported == [[], []]:
        result.notes.append(f"{text.code(name)} uses no code from either tree, so both sides ran the same code.")
    for side, files in zip(("base", "new"), imported, strict=True):
        result.imported[side] = sorted({*result.imported[side], *(files or ())})
