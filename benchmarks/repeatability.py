"""How often a run's 95% intervals hold the next run's figures, and what other work on the machine does to them."""

import argparse
import itertools
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from common import COMES_AND_GOES, CONSTANT, Table, competing_load

from profiler_suite import analyze
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.results.analysis import OptimizerResult

CONFIG = {
    "device": "cpu",
    "workload": {"shapes": [{"shape": [256, 256], "count": 4}, {"shape": [256], "count": 8}]},
    "optimizers": [
        "adagrad",
        {"preconditioner": "root_inverse_shampoo", "options": {"precondition_frequency": 10}},
        {"target": "torch.optim.AdamW"},
        {"target": "pytorch_optimizer.SOAP"},
    ],
}
ROUNDS = (3, 5, 20)
LOADS = {"comes and goes": COMES_AND_GOES, "constant": CONSTANT}
COVERAGE_TARGET = 0.9
LARGE_OP_SHARE = 0.1

Runs = dict[str, list[OptimizerResult]]  # by optimizer, in order


def add_run(runs: Runs, rounds: int, folder: Path) -> None:
    for result in analyze(CONFIG, out=folder, overrides={"measure.rounds": rounds}).optimizers:
        runs[result.name].append(result)


def is_busy(result: OptimizerResult) -> bool:
    return any(finding.id == "busy_machine" for finding in result.findings)


def steps_held(pairs: list[tuple[OptimizerResult, OptimizerResult]]) -> list[bool]:
    return [a.time.amortized_ci_ms[0] <= b.time.amortized_ms <= a.time.amortized_ci_ms[1] for a, b in pairs]


def ops_held(pairs: list[tuple[OptimizerResult, OptimizerResult]]) -> list[bool]:
    return [
        op.self_ci_ms[0] <= later.self_ms <= op.self_ci_ms[1]
        for first, second in pairs
        for op in first.ops
        for later in second.ops
        if later.name == op.name and op.share > LARGE_OP_SHARE and op.self_ci_ms
    ]


def print_coverage(quiet: dict[int, Runs]) -> bool:
    table = Table("Rounds", "Steps held", "Ops held", "Median interval", "`noisy`", "`busy_machine`")
    for rounds, runs in quiet.items():
        results = [result for series in runs.values() for result in series]
        pairs = [pair for series in runs.values() for pair in itertools.pairwise(series)]
        pairs = [pair for pair in pairs if not any(result.time.is_busy for result in pair)]
        cells = [
            table.judged(f"{sum(held)} of {len(held)}", sum(held) >= COVERAGE_TARGET * len(held))
            for held in (steps_held(pairs), ops_held(pairs))
        ]
        margin = statistics.median(result.time.amortized_ci_ms[1] / result.time.amortized_ms for result in results)
        noisy = sum(finding.id == "noisy" for result in results for finding in result.findings)
        counts = (f"{count} of {len(results)}" for count in (noisy, sum(map(is_busy, results))))
        table.row(rounds, *cells, f"within {margin:.2f}×", *counts)
    return table.missed


def print_under_load(quiet: Runs, loaded: dict[str, Runs]) -> bool:
    """Judge the results that do not say `busy_machine` against the quiet runs."""
    table = Table("Other work", "`busy_machine`", "Others: a quiet run's cause", "Their time over the quiet one")
    quiet_ms = {
        name: statistics.median(result.time.amortized_ms for result in series) for name, series in quiet.items()
    }
    causes = {name: {main_finding(r.findings).id for r in series if not is_busy(r)} for name, series in quiet.items()}
    for load, runs in loaded.items():
        results = [result for series in runs.values() for result in series]
        others = [result for result in results if not is_busy(result)]
        same = sum(main_finding(result.findings).id in causes[result.name] for result in others)
        ratios = sorted(result.time.amortized_ms / quiet_ms[result.name] for result in others)
        table.row(
            load,
            f"{len(results) - len(others)} of {len(results)}",
            table.judged(f"{same} of {len(others)}", same >= COVERAGE_TARGET * len(others)),
            f"{ratios[0]:.2f} to {ratios[-1]:.2f}×" if ratios else "",
        )
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs=2, default=[16, 4], metavar=("QUIET", "LOADED"))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    quiet: dict[int, Runs] = {rounds: defaultdict(list) for rounds in ROUNDS}
    loaded: dict[str, Runs] = {load: defaultdict(list) for load in LOADS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        for number, rounds in itertools.product(range(arguments.runs[0]), ROUNDS):
            add_run(quiet[rounds], rounds, folder / f"quiet-{rounds}-{number:02}")
        missed = print_coverage(quiet)
        for number, load in itertools.product(range(arguments.runs[1]), LOADS):
            with competing_load(LOADS[load]):
                add_run(loaded[load], ROUNDS[-1], folder / f"{load}-{number:02}")
    print()
    return print_under_load(quiet[ROUNDS[-1]], loaded) or missed


if __name__ == "__main__":
    sys.exit(main())
