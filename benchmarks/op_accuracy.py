"""The error of op and line times, and of plain `key_averages()`, on optimizers of known make-up."""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from common import Table
from known_makeup import MadeOf, lines_of

from profiler_suite import analyze

TARGET, WORST_LINE_TARGET, SUM_TARGET, LARGE_SHARE = 0.10, 0.5, 0.05, 0.1
OUTSIDE = "outside any op"
# The rows of an op table that make up each piece. A small call's time is partly the Python around it.
ROWS = {
    "products": ["aten::mm"],
    "decomposition": ["aten::_linalg_eigh"],
    "long_pass": ["aten::abs_", "aten::abs"],
    "medium_calls": ["aten::sqrt_", OUTSIDE],
    "tiny_calls": ["aten::neg_", OUTSIDE],
    "python": [OUTSIDE],
}
MAKE_UPS = {
    "products and 9,000 tiny calls": {"products": 1, "tiny_calls": 1},
    "products, passes and plain Python": {"products": 1, "long_pass": 1, "python": 1},
    "a refresh every 5 steps and 900 small calls": {"decomposition": 5, "products": 1, "medium_calls": 1},
}
USUAL_STEPS = 10


def true_ms(log: Path) -> dict[str, float]:
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    return {piece: statistics.median(s[piece] for s in steps if piece in s) for piece in set().union(*steps)}


def by_key_averages(pieces: dict[str, int], log: Path) -> dict[str, float]:
    """The usual script: a window of whole periods, here with unprofiled steps on both sides."""
    optimizer = MadeOf([torch.zeros(4)], pieces, str(log))
    for _ in range(USUAL_STEPS):
        optimizer.step()
    with torch.profiler.profile() as profile:
        for _ in range(USUAL_STEPS):
            optimizer.step()
    for _ in range(USUAL_STEPS):
        optimizer.step()
    rows = {row.key: row.self_cpu_time_total / 1000 / USUAL_STEPS for row in profile.key_averages()}
    return rows | {OUTSIDE: rows["Optimizer.step#MadeOf.step"]}


def one_run(scratch: Path) -> dict[tuple[str, str], dict[str, float]]:
    """For each make-up and piece: its share of the step, and each method's error."""
    logs = {name: scratch / f"{number}.log" for number, name in enumerate(MAKE_UPS)}
    entries = [
        {"name": name, "target": "known_makeup.MadeOf", "options": {"pieces": pieces, "log": str(logs[name])}}
        for name, pieces in MAKE_UPS.items()
    ]
    config = {"device": "cpu", "workload": {"shapes": [[4]]}, "optimizers": entries}
    errors = {}
    for result in analyze(config, out=scratch / "run").optimizers:
        pieces, step_ms, truth = MAKE_UPS[result.name], result.time.amortized_ms, true_ms(logs[result.name])
        ours = {op.name: op.self_ms for op in result.ops} | {OUTSIDE: result.outside_ops_ms}
        theirs = by_key_averages(pieces, usual_log := logs[result.name].with_suffix(".usual"))
        for piece in pieces:
            errors[result.name, piece] = {
                "share": truth[piece] / step_ms,
                "ops": sum(ours.get(row, 0) for row in ROWS[piece]) / truth[piece] - 1,
                "lines": sum(line.ms for line in result.lines if line.line in lines_of(piece)) / truth[piece] - 1,
                "usual": sum(theirs.get(row, 0) for row in ROWS[piece]) / true_ms(usual_log)[piece] - 1,
                "sum": result.ranked_ms / step_ms - 1,
            }
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    runs = defaultdict(list)
    for _ in range(parser.parse_args().runs):
        with tempfile.TemporaryDirectory() as scratch:
            for key, errors in one_run(Path(scratch)).items():
                runs[key].append(errors)

    table = Table("Optimizer", "Piece", "Share", "Ops", "Lines", "`key_averages()`", "Runs that add up")
    for (name, piece), errors in sorted(runs.items()):
        share, cells = statistics.median(error["share"] for error in errors), []
        for method in ("ops", "lines", "usual"):
            sizes = [abs(error[method]) for error in errors]
            cell = f"{statistics.median(sizes):.0%} (worst {max(sizes):.0%})"
            is_met = statistics.median(sizes) <= TARGET and (method == "ops" or max(sizes) <= WORST_LINE_TARGET)
            is_held = method == "lines" or (method == "ops" and share > LARGE_SHARE)
            cells.append(table.judged(cell, is_met) if is_held else cell)
        adding_up = sum(abs(error["sum"]) <= SUM_TARGET for error in errors)
        sums = table.judged(f"{adding_up} of {len(errors)}", adding_up == len(errors))
        table.row(name, piece.replace("_", " "), f"{share:.0%}", *cells, sums)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
