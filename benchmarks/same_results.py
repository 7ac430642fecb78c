"""How often the comparison of `gate` and `--verify` is right about harmless rewrites and small bugs.

python benchmarks/same_results.py [PART OF A LABEL]
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path

from common import Table
from rewrites import BUGS, HARMLESS, Rewrite

from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.rounds import describe_workload, measure
from profiler_suite.measure.same_results import Replays, compare_results
from profiler_suite.results.common import ResultsCheck

WORKLOADS = {
    "Transformer": {"workload": {"model": "transformer", "options": {"width": 48, "layers": 1, "vocab": 96}}},
    "Bare shapes": {"workload": {"shapes": [{"shape": [64, 96], "count": 3}, [96, 32], [96], [1]]}},
}
ANSWERS = {True: "same", False: "changed", None: "cannot tell"}


def compared(rewrite: Rewrite, settings: dict) -> tuple[ResultsCheck, float]:
    entries = [rewrite.base | {"name": "base"}, rewrite.new | {"name": "new"}]
    config = ConfigSource.open(settings | {"optimizers": entries, "measure": {"rounds": 3}}).resolve()
    workload_info = describe_workload(config, with_ceilings=False)
    sides = measure([job_for(config, spec, workload_info) for spec in config.optimizers]).measurements
    if failure := next((side.failure for side in sides if side.failure), None):
        raise SystemExit(f"{rewrite.label}: {failure}")
    began = time.perf_counter()
    return compare_results(*map(Replays, sides)), time.perf_counter() - began


def main(wanted: str) -> int:
    os.chdir(Path(__file__).parent)  # the workers import rewrites.py from here
    table, counts = Table("Change", *WORKLOADS), Counter()
    for kind, rewrites, expected in (("harmless", HARMLESS, True), ("bug", BUGS, False)):
        for rewrite in (rewrite for rewrite in rewrites if wanted in rewrite.label):
            cells = []
            for settings in WORKLOADS.values():
                found, seconds = compared(rewrite, settings)
                counts[kind, ANSWERS[found.same_results]] += 1
                step = f" at step {found.first_difference.step}" if found.first_difference else ""
                figures = f"{found.update_error or 0:.1g} against {found.rounding_error or 0:.1g}, {seconds:.0f} s"
                cells.append(
                    table.judged(f"{ANSWERS[found.same_results]}{step} ({figures})", found.same_results is expected)
                )
            table.row(rewrite.label, *cells)
    print("\n" + "\n".join(f"{kind}, {answer}: {count}" for (kind, answer), count in sorted(counts.items())))
    return table.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else ""))
