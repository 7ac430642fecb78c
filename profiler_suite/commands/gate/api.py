"""`gate`: a verdict on two source trees, measured in turns over fresh pairs of processes."""

import contextlib
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from profiler_suite import text
from profiler_suite.analysis.ratios import paired_ratio, pairs_to_tell, time_verdict
from profiler_suite.analysis.timing.step_times import StepTimes, lower_quartile
from profiler_suite.commands.compare.judge import SAME_RESULTS_REQUIRED, Limits, judge, overall, workload_difference
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import with_ranks
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.files import named_path
from profiler_suite.measure.jobs import job_for, workload_notes
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import full_result, timed_result
from profiler_suite.measure.protocol import BadInput, Job, SourceTree, WrongTree
from profiler_suite.measure.rounds import describe_workload, measure
from profiler_suite.measure.same_results import REPLAY_LIMIT_S, Replays, compare_results
from profiler_suite.progress import SILENT, Progress
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.comparison import Gate, OptimizerComparison, Verdict

ROUNDS_PER_PAIR = 6
MIN_PAIRS = 4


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
    ranks: int | None = None,
    shard: str | None = None,
) -> Gate:
    """Judge the working tree against `base`, a git revision or a folder. It writes files only with `out`.

    `budget` is in seconds for each optimizer, and tolerances are fractions. A regression is a verdict, not an error.
    With `same_results`, other updates from the same gradients are one too.
    """
    if not budget > 0:
        raise InputError("budget must be above 0; give the seconds for each optimizer")
    resolved = ConfigSource.open(config).resolve(with_ranks(overrides, ranks, shard), only)
    limits = Limits(time_tolerance, memory_tolerance, max_step_ms, max_memory_bytes, same_results)
    return run_gate(resolved, os.fspath(base), limits, budget, Destination(out, force)).document_or_raise()


def run_gate(
    config: Config, base: str, limits: Limits, budget_s: float, destination: Destination, progress: Progress = SILENT
) -> Published[Gate]:
    """Judge the working tree against `base`, and publish the result. `budget_s` is for each optimizer."""
    with destination.claim() as output:
        return output.publish(_gate(config, base, limits, budget_s, progress))


def _gate(config: Config, base: str, limits: Limits, budget_s: float, progress: Progress) -> Gate:
    config = msgspec.structs.replace(config, measure=msgspec.structs.replace(config.measure, rounds=ROUNDS_PER_PAIR))
    for key in ("checkpoint", "huggingface"):  # data, not code: both sides read the same file
        if (name := getattr(config.workload, key)) and Path(name).exists():
            config.workload = msgspec.structs.replace(config.workload, **{key: str(Path(name).resolve())})
    with _source_trees(base) as (base_tree, new_tree, base_name):
        progress("loading", "torch")
        new_workload = describe_workload(config, new_tree, with_ceilings=False)
        base_workload = new_workload
        if config.workload.target:
            base_workload = describe_workload(config, base_tree, with_ceilings=False)
        if difference := workload_difference(base_workload.parameters, new_workload.parameters):
            raise InputError(f"the trees build different workloads: {difference}; use a shapes workload")
        result = Gate(
            created=store.now(),
            verdict=None,
            base=base_name,
            new="the working tree",
            time_tolerance=limits.time_tolerance,
            memory_tolerance=limits.memory_tolerance,
            notes=workload_notes(config, new_workload),
            imported={"base": [], "new": []},
        )
        if base_tree.root == new_tree.root:
            result.notes.append("The base is the working tree itself, so this shows only the gate's own noise.")
        for index, spec in enumerate(config.optimizers):
            jobs = [job_for(config, spec, base_workload, base_tree), job_for(config, spec, new_workload, new_tree)]
            jobs = [replace(job, looks_ahead=False) for job in jobs]  # each pair would pay for it again
            its_progress = progress.part(index, len(config.optimizers))
            result.optimizers.append(_gate_optimizer(result, jobs, limits, budget_s, its_progress))
    result.verdict = overall(optimizer.verdict for optimizer in result.optimizers)
    return result


def _gate_optimizer(
    result: Gate, jobs: list[Job], limits: Limits, budget_s: float, progress: Progress
) -> OptimizerComparison:
    """Time fresh pairs of processes, the base's job and the new one, until there is a verdict or no budget left."""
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
        base_now, new_now = map(timed_result, pair)
        if new_now.status != "ok":
            return judge(name, base, new_now, None, limits)
        if base_now.status != "ok":
            reason = f"the base failed: {base_now.error}"
            return OptimizerComparison(name=name, verdict="inconclusive", reasons=[reason])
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
        comparison.reasons.append(inconclusive_advice(ratios, limits.time_tolerance, time.monotonic() - began, threads))
    comparison.pair_ratios = ratios
    progress("comparing results", name, 1)
    base_replays, new_replays = map(Replays, first.measurements)
    comparison.copy_results_check(compare_results(base_replays, new_replays, max(budget_s, REPLAY_LIMIT_S)))
    if limits.same_results and not comparison.same_results:
        changed = comparison.same_results is False
        comparison.verdict = overall([comparison.verdict, "regressed" if changed else "inconclusive"])
        comparison.reasons.append(SAME_RESULTS_REQUIRED)
    return comparison


def gate_is_over(verdict: Verdict, pairs: int, budget_spent: float) -> bool:
    """Tell whether to stop after so many pairs. `budget_spent` is a fraction."""
    return budget_spent > 1 or (pairs >= MIN_PAIRS and verdict != "inconclusive")


def inconclusive_advice(ratios: list[float], tolerance: float, spent_s: float, threads: int) -> str:
    """Say what might give a verdict, after the budget ran out without one."""
    ended = f"the budget ended after {len(ratios)} pairs of processes"
    steadier = "a quieter machine or --set measure.threads=1" if threads > 1 else "a quieter machine"
    if (needed := pairs_to_tell(ratios, tolerance)) is None:
        return f"{ended}, and a larger --budget alone would hardly tell; try {steadier}, or another --time-tolerance"
    needed = max(needed, MIN_PAIRS)
    budget_s = 10 * math.ceil(spent_s * needed / len(ratios) / 10)
    return f"{ended}, and about {needed} may tell; try --budget {budget_s}, or {steadier}"


def _pair_ratio(pair: list[Measurement]) -> float:
    """Return one time ratio for a pair, since the steps of one process share its luck with memory layout and cores."""
    base, new = (StepTimes(side.turns, side.schedules, lower_quartile).by_round() for side in pair)
    return statistics.median(after / before for before, after in zip(base, new, strict=False))


def _check_sides(result: Gate, name: str, first: list[Measurement]) -> None:
    """Check that each side ran the code of its own tree, and record the files that it imported."""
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


def _git(*args: str, cwd: Path, index: Path | None = None) -> str | None:
    """Run git and return its output, or None if it fails or is not installed."""
    environment = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(["git", *args], cwd=cwd, env=environment, capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return os.fsdecode(done.stdout).strip() if done.returncode == 0 else None


@contextlib.contextmanager
def _source_trees(base: str) -> Iterator[tuple[SourceTree, SourceTree, str]]:
    """Yield the base's tree, the working tree, and a name for the base. The user's repository is not written to."""
    named_path(base, "--base")
    here = Path.cwd().resolve()
    root = Path(_git("rev-parse", "--show-toplevel", cwd=here) or here).resolve()
    commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{base}^{{commit}}", cwd=here)
    if os.path.isdir(base):  # noqa: PTH112 (it accepts overlong names)
        if commit:
            raise InputError(f"--base {base} is both a folder and a revision; write ./{base}, or {base}^0")
        folder = Path(base).resolve()
        # The folder stands for the whole repository if it has the current folder's counterpart, else for that alone.
        yield *_tree_pair(folder, root if (folder / here.relative_to(root)).is_dir() else here, here), base
        return
    if not commit:
        raise InputError(
            f"--base {base} is neither a folder nor a git revision here; check it, and in a shallow clone fetch it"
        )
    with tempfile.TemporaryDirectory(prefix="profsuite-base-") as scratch:
        # A private index checks the revision out without registering a worktree; `git archive` may leave files out.
        folder = Path(scratch).resolve() / "tree"
        index = Path(scratch) / "index"
        (folder / here.relative_to(root)).mkdir(parents=True)
        plain = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={folder.as_posix()}/")):
            if _git(*plain, *command, cwd=root, index=index) is None:
                raise InputError(f"git could not check out {base} into {scratch}; check the disk, or give a folder")
        yield *_tree_pair(folder, root, here), base if commit.startswith(base) else f"{base} ({commit[:10]})"


def _tree_pair(base_root: Path, root: Path, here: Path) -> tuple[SourceTree, SourceTree]:
    if base_root == root:  # a tree against itself, which shows the gate's own noise
        return SourceTree(root, None, here), SourceTree(root, None, here)
    return SourceTree(base_root, root, base_root / here.relative_to(root)), SourceTree(root, base_root, here)
