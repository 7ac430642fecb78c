"""`analyze --ranks 2` against a plain torchrun script that times itself, in turns."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from common import PROFSUITE, Table, in_turns, median_ratio, run_process

PLAIN = Path(__file__).resolve().parent.parent / "checks/plain_ranks.py"
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
SIZES = {"width": 256, "layers": 4, "heads": 4, "hidden": 1024, "vocab": 2048, "context": 32, "batch": 2}
TOLERANCE = 0.1
ADAMW = {"target": "torch.optim.AdamW", "options": {}}
META_OPTIONS = {"lr": 1e-4, "epsilon": 1e-8, "max_preconditioner_dim": 256, "precondition_frequency": 5}
META_OPTIONS["grafting_config"] = {"_target_": "distributed_shampoo.AdamPreconditionerConfig"}
META = {"target": "distributed_shampoo.DistributedShampoo", "options": META_OPTIONS | {"start_preconditioning_step": 5}}
ITS_OWN = {"distributed_config": {"_target_": "distributed_shampoo.DDPDistributedConfig"}}


def compare(folder: Path, entry: dict, shard: str, rounds: int) -> dict[str, list[float]]:
    period = entry["options"].get("precondition_frequency", 1)
    spec = entry | {
        "device": "cpu",
        "sizes": SIZES,
        "shard": shard,
        "period": period,
        "steps": 40 if period > 1 else 80,
    }
    config = {"device": "cpu", "workload": {"model": "transformer", "options": SIZES}, "optimizers": [entry]}
    (folder / "config.yaml").write_text(json.dumps(config))

    def plain() -> float:
        run_process([*TORCHRUN, PLAIN, json.dumps(spec | {"out": "plain.json"})], folder)
        return json.loads((folder / "plain.json").read_text())["ms"]

    def ours() -> float:
        options = "--config", "config.yaml", "--ranks", 2, "--shard", shard, "--out", "run", "--force"
        run_process([*PROFSUITE, "analyze", *options], folder)
        return json.loads((folder / "run/results.json").read_text())["optimizers"][0]["time"]["amortized_ms"]

    return in_turns({"plain": plain, "ours": ours}, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meta", type=Path, help="a clone of facebookresearch/optimizers, to add Distributed Shampoo")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = [(f"AdamW, `--shard {shard}`", ADAMW, shard) for shard in ("none", "state", "all")]
    if arguments.meta:
        os.environ["PYTHONPATH"] = str(arguments.meta.resolve())
        cases.append(("Distributed Shampoo on every rank", META, "none"))
        cases.append(("Distributed Shampoo, its own sharding", META | {"options": META["options"] | ITS_OWN}, "none"))
    table = Table("Optimizer", "Plain script", "`analyze`", "Ratio", "Its range")
    for name, entry, shard in cases:
        with tempfile.TemporaryDirectory() as folder:
            times = compare(Path(folder), entry, shard, arguments.rounds)
        ratio = median_ratio(times["ours"], times["plain"])
        ratios = [ours / plain for ours, plain in zip(times["ours"], times["plain"], strict=True)]
        medians = (f"{statistics.median(times[side]):.1f} ms" for side in ("plain", "ours"))
        verdict = table.judged(f"{ratio:.2f}", abs(ratio - 1) <= TOLERANCE)
        table.row(name, *medians, verdict, f"{min(ratios):.2f} to {max(ratios):.2f}")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
