"""How often each rule finds the fault that was planted for it, and how often it is raised where there is none."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import Table

from profiler_suite import analyze

MIN_HIT_RATE, MAX_FALSE_RATE = 0.9, 0.05


def made_of(**pieces: int) -> dict[str, object]:
    return {"target": "known_makeup.MadeOf", "options": {"pieces": pieces}}


# For each rule: an optimizer with its fault, and the other findings that are true of that optimizer.
PLANTED = {
    "refresh_dominates": (made_of(decomposition=3), set()),
    "matmul_bound": (made_of(products=1), set()),
    "memory_bound": (made_of(long_pass=1), set()),
    "dispatch_bound": (made_of(tiny_calls=1), set()),
    "copy_overhead": (made_of(copies=1), set()),
    "slow_op": (made_of(slow_products=1), set()),
    "largest_cost": (made_of(sorting=1), set()),
    "drift": (made_of(growth=1), {"matmul_bound"}),
    "leak": (made_of(products=1, hoarding=1), {"matmul_bound"}),
    "oversized_factor": ({"preconditioner": "root_inverse_shampoo"}, {"refresh_dominates"}),
}
WORKLOAD = {"shapes": [[512, 16], {"shape": [48, 48], "count": 8}]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs, hits, false_alarms = parser.parse_args().runs, Counter[str](), Counter[str]()
    optimizers = [{"name": rule, **entry} for rule, (entry, _) in PLANTED.items()]
    defaults = {"precondition_frequency": 3, "max_preconditioner_dim": 512}
    config = {"device": "cpu", "workload": WORKLOAD, "defaults": defaults, "optimizers": optimizers}
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as scratch:
            for result in analyze(config, out=Path(scratch, "run")).optimizers:
                raised = {finding.id for finding in result.findings}
                hits[result.name] += result.name in raised
                false_alarms.update(wrong := (raised & set(PLANTED)) - {result.name} - PLANTED[result.name][1])
                if wrong or result.name not in raised:
                    print(f"planted {result.name}, raised {sorted(raised)}", file=sys.stderr)

    table = Table("Rule", "Hits", "False alarms")
    for rule in PLANTED:
        chances = runs * sum(rule != other and rule not in true for other, (_, true) in PLANTED.items())
        table.row(
            f"`{rule}`",
            table.judged(f"{hits[rule]} of {runs}", hits[rule] >= MIN_HIT_RATE * runs),
            table.judged(f"{false_alarms[rule]} of {chances}", false_alarms[rule] <= MAX_FALSE_RATE * chances),
        )
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
