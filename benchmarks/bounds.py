"""Each finding's "saves at most", against what `--verify` measures for the settings that remedy it."""

import sys
import tempfile
from pathlib import Path

from common import Table

from profiler_suite import analyze
from profiler_suite.analysis.findings.settings import as_yaml

MANY_SMALL = {"shapes": [{"shape": [64, 64], "count": 100}]}
SHAMPOO = {"precondition_frequency": 10, "max_preconditioner_dim": 1024}
CASES = {
    "transformer": ({"model": "transformer"}, ["adamw", "muon", "shampoo", "soap"], {}),
    "8 of 1024×1024": ({"shapes": [{"shape": [1024, 1024], "count": 8}]}, ["adamw"], {}),
    "100 of 64×64": (MANY_SMALL, ["adamw", "adagrad", "root_inverse_shampoo"], SHAMPOO | {"batch_blocks": False}),
    "2 of 512×512": ({"shapes": [{"shape": [512, 512], "count": 2}]}, ["eigendecomposed_shampoo"], SHAMPOO),
    "2 of 32×32": ({"shapes": [{"shape": [32, 32], "count": 2}]}, ["root_inverse_shampoo"], SHAMPOO),
}


def main() -> int:
    table = Table("Workload", "Optimizer", "Finding", "Bound", "Best setting", "Saved")
    for label, (workload, optimizers, defaults) in CASES.items():
        config = {"device": "cpu", "workload": workload, "optimizers": optimizers, "defaults": defaults}
        with tempfile.TemporaryDirectory() as scratch:
            results = analyze(config, out=Path(scratch, "run"), verify=True).optimizers
        for result in results:
            verified = [finding for finding in result.findings if finding.measured_speedup and finding.saving_ms]
            if not verified:
                raised = [finding.id for finding in result.findings]
                print(f"{label}, {result.name}: nothing was verified; raised {raised}", file=sys.stderr)
                table.missed |= "busy_machine" in raised
            for finding in verified:
                trial = next(trial for trial in result.trials if finding.id in trial.findings)
                bound, saved = finding.saving_ms / result.time.amortized_ms, 1 - 1 / trial.speedup
                cells = result.name, f"`{finding.id}`", f"{bound:.0%}", f"`{as_yaml(trial.settings)}`"
                table.row(label, *cells, table.judged(f"{saved:.0%}", saved <= bound))
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
