"""`gate`: a verdict on two source trees, measured in turns over fresh pairs of processes."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from profiler_suite import store, text
from profiler_suite.commands.compare import workload_difference
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.experiments.assemble import assemble
from profiler_suite.planner.capacity import fit_together
from profiler_suite.planner.plan import Measurement, Progress, measure, no_progress, part_of, survey
from profiler_suite.planner.source_trees import source_trees
from profiler_suite.protocol import Job
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.comparison import Gate, OptimizerComparison
from profiler_suite.timing.summary import round_times, summarize
from profiler_suite.verdicts.judge import Limits, judge, overall
from profiler_suite.verdicts.ratios import lower_quartile, paired_ratio

MIN_PAIRS = 4
ROUNDS_PER_PAIR = 6


def gate(config: Config, base: str, limits: Limits, budget_s: float, progress: Progress = no_progress) -> Gate:
    """`budget_s` is for each optimizer."""
    config = msgspec.structs.replace(config, measure=msgspec.structs.replace(config.measure, rounds=ROUNDS_PER_PAIR))
    for key in ("checkpoint", "huggingface"):  # data, not code: both sides read the same file
        if (name := getattr(config.workload, key)) and Path(name).exists():
            config.workload = msgspec.structs.replace(config.workload, **{key: str(Path(name).resolve())})
    with source_trees(base) as (base_tree, new_tree, base_name):
        progress("loading torch", 0)
        machine = survey(config, new_tree, with_ceilings=False)
        if config.workload.target:
            theirs = survey(config, base_tree, with_ceilings=False)
            if difference := workload_difference(theirs.parameters, machine.parameters):
                raise InputError(f"the trees build different workloads: {difference}; use a shapes workload")
        result = Gate(
            created=store.now(),
            verdict=None,
            base=base_name,
            new="the working tree",
            time_tolerance=limits.time_tolerance,
            memory_tolerance=limits.memory_tolerance,
            imported={"base": [], "new": []},
        )
        for index, spec in enumerate(config.optimizers):
            jobs = [Job(config, spec, machine, tree) for tree in (base_tree, new_tree)]
            own_part = part_of(progress, index, len(config.optimizers))
            result.optimizers.append(_gate_optimizer(result, jobs, limits, budget_s, own_part))
    result.verdict = overall(optimizer.verdict for optimizer in result.optimizers)
    return result


def _gate_optimizer(
    result: Gate, jobs: list[Job], limits: Limits, budget_s: float, progress: Progress
) -> OptimizerComparison:
    name, began, together = jobs[0].optimizer.name, time.monotonic(), fit_together(jobs)
    if not together:
        result.notes.append(f"Both sides of {text.code(name)} do not fit in memory at once, so they ran in sequence.")
    with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
        first = [Measurement(job, Path(scratch, f"{side}.json")) for side, job in enumerate(jobs)]
        measure(first, lambda activity, _: progress(f"pair 1: {activity}", 0), together, refuse_bad_input=False)
        base, new = (assemble(measurement)[0] for measurement in first)
    _check_sides(result, name, first)
    if base.status != "ok" or new.status != "ok":
        return judge(name, base, new, None, limits)

    jobs = [replace(job, schedule=side.schedule) for job, side in zip(jobs, first, strict=True)]
    ratios, comparison = [_pair_ratio(first)], None
    while comparison is None:
        pair = [Measurement(job) for job in jobs]
        spent = (time.monotonic() - began) / budget_s
        progress(f"pair {len(ratios) + 1}: timing {name}", min(1.0, spent))
        measure(pair[:: -1 if len(ratios) % 2 else 1], together=together, refuse_bad_input=False)
        sides = [assemble(measurement)[0] for measurement in pair]
        if any(side.status != "ok" for side in sides):
            return _after_failure(name, base, sides, limits)
        ratios.append(_pair_ratio(pair))
        for pooled, side in zip((base, new), sides, strict=True):
            assert pooled.schedule is not None
            pooled.turns = pooled.turns + side.turns
            pooled.time = summarize(pooled.turns, pooled.schedule)
        verdict = judge(name, base, new, paired_ratio(ratios), limits)
        is_clear = len(ratios) >= MIN_PAIRS and verdict.verdict != "inconclusive"
        if is_clear or time.monotonic() - began > budget_s:
            comparison = verdict
    if comparison.verdict == "inconclusive":
        comparison.reasons.append(f"the budget of {budget_s:g} s ended after {len(ratios)} pairs; raise --budget")
    comparison.pair_ratios = ratios
    return comparison


def _pair_ratio(pair: list[Measurement]) -> float:
    """One number for a pair, since the steps of one process share its luck with memory layout and cores."""
    base, new = (round_times(side.turns, side.schedule, lower_quartile) for side in pair)
    return statistics.median(after / before for before, after in zip(base, new, strict=False))


def _after_failure(
    name: str, base: OptimizerResult, sides: list[OptimizerResult], limits: Limits
) -> OptimizerComparison:
    if sides[1].status != "ok":
        return judge(name, base, sides[1], None, limits)
    return OptimizerComparison(name=name, verdict="inconclusive", reasons=[f"the base failed: {sides[0].error}"])


def _check_sides(result: Gate, name: str, first: list[Measurement]) -> None:
    failures = [side.failure for side in first if side.failure and side.failure.bad_input]
    for failure in failures:
        if len(failures) == len(first) or "from the wrong side" in failure.message:
            raise ConfigError(f"optimizer {name}: {failures[-1].message}")
    imported = [side.footprint.imported if side.footprint else None for side in first]
    if imported[0] == [] and imported[1]:
        raise InputError(f"the base took {name} from outside its tree, which lacks {imported[1][0]}; check --base")
    if imported == [[], []]:
        result.notes.append(f"{text.code(name)} uses no code from either tree, so both sides ran the same code.")
    for side, files in zip(("base", "new"), imported, strict=True):
        result.imported[side] = sorted({*result.imported[side], *(files or ())})
