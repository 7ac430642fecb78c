"""How often `gate`, `compare` and a mean ± 3σ rule cry wolf, and how often they catch a planted regression."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import COMES_AND_GOES, PROFSUITE, Table, competing_load, run_process

from profiler_suite import Analysis, compare
from profiler_suite.commands.compare.judge import Limits
from profiler_suite.commands.gate.api import run_gate
from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.side_by_side import measure_config
from profiler_suite.report.publish import Destination

# A step is ten equal passes, so twelve make it 20% slower.
OPTIMIZER = """
import torch

class Subject(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {{}})
        self.params = self.param_groups[0]["params"]
        self.factors = [torch.zeros_like(param) for param in self.params]
        self.extra = torch.zeros(int({extra} * sum(param.numel() for param in self.params)))

    @torch.no_grad()
    def step(self):
        for _ in range({passes}):
            for param, factor in zip(self.params, self.factors):
                factor.addmm_(param.grad, param.grad.T, beta=0.9, alpha=1e-3)
                param.add_(factor, alpha=-1e-3)
"""
CONFIG = "workload: {shapes: [{shape: [128, 128], count: 8}]}\noptimizers: [{target: subject.Subject}]\n"
CASES = {"equal code": (10, 0), "20% slower": (12, 0), "8% more memory": (10, 0.08)}
GATE_BUDGET_S = 90


def stored_run(tree: Path, scratch: Path) -> Analysis:
    with contextlib.chdir(tree):
        return measure_config(ConfigSource.open("bench.yaml").resolve(), scratch / "run").analysis


def three_sigma(base: Analysis, new: Analysis) -> str:
    before, after = ([s.ms for turn in run.optimizers[0].turns for s in turn.samples] for run in (base, new))
    is_over = statistics.fmean(after) > statistics.fmean(before) + 3 * statistics.stdev(before)
    return "regressed" if is_over else "unchanged"


def describe(verdicts: Counter[str]) -> str:
    unsure = f" ({verdicts['inconclusive']} inconclusive)" if verdicts["inconclusive"] else ""
    return f"{verdicts['regressed']} of {verdicts.total()}{unsure}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs=3, default=[40, 20, 10], metavar=("EQUAL", "SLOWER", "MEMORY"))
    parser.add_argument("--load", choices=["without", "with"], nargs="+", default=["without", "with"])
    parser.add_argument("--only", choices=["gate", "compare"])
    parser.add_argument("--threads", default="null", help="for torch; by default its own choice")
    arguments = parser.parse_args()
    table = Table("Load", "Change", "`gate` says regressed", "`compare`", "Mean + 3σ", "Median gate")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for index, (passes, extra) in enumerate([CASES["equal code"], *CASES.values()]):
            (tree := scratch / f"tree{index}").mkdir()
            (tree / "subject.py").write_text(OPTIMIZER.format(passes=passes, extra=extra))
            (tree / "bench.yaml").write_text(f"{CONFIG}measure: {{threads: {arguments.threads}}}")
        base = scratch / "tree0"
        for load in arguments.load:
            references: list[Analysis] = []
            for index, (case, runs) in enumerate(zip(CASES, arguments.runs, strict=True), 1):
                tree, seconds = scratch / f"tree{index}", []
                gated, compared, plain = Counter[str](), Counter[str](), Counter[str]()
                with competing_load(COMES_AND_GOES if load == "with" else None):
                    for _ in range(runs if arguments.only != "compare" else 0):
                        began = time.perf_counter()
                        with contextlib.chdir(tree):
                            config = ConfigSource.open("bench.yaml").resolve()
                            gated[
                                str(
                                    run_gate(config, str(base), Limits(), GATE_BUDGET_S, Destination()).document.verdict
                                )
                            ] += 1
                        seconds.append(time.perf_counter() - began)
                        print(f"{load} load, {case}: gate {describe(gated)}", file=sys.stderr)
                    for run in range(runs if arguments.only != "gate" else 0):
                        # Each stored run is judged against an earlier one of the base's code.
                        references = references or [stored_run(base, scratch)]
                        reference, new = references[run % len(references)], stored_run(tree, scratch)
                        compared[str(compare(reference, new).verdict)] += 1
                        plain[three_sigma(reference, new)] += 1
                        references += [new] if case == "equal code" else []
                wanted = {"equal code": 0, "20% slower": 0.95, "8% more memory": 1}[case]
                met = gated["regressed"] >= wanted * gated.total() if wanted else not gated["regressed"]
                table.row(
                    load,
                    case,
                    table.judged(describe(gated), met),
                    table.judged(describe(compared), wanted < 1 or compared["regressed"] == compared.total()),
                    describe(plain) if wanted < 1 else "times only",
                    f"{statistics.median(seconds):.0f} s" if seconds else "",
                )
        whole = run_process([*PROFSUITE, "gate", "--config", "bench.yaml", "--base", base], cwd=scratch / "tree1")
        print(f"\nThe gates above share one import of torch. A whole `profsuite gate` took {whole.seconds:.0f} s.")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
