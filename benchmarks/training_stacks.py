"""`run` on real training libraries, against timers inside each script. Needs the dev extra."""

import json
import sys
import tempfile
from pathlib import Path

import timed_stacks
from common import PROFSUITE, Table, run_process

PARTS = ("iteration", "forward", "backward", "clipping", "optimizer")
TOLERANCE = 0.15
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *PROFSUITE[1:])


def main() -> int:
    table = Table("Stack", *(f"{part.capitalize()}, ms" for part in PARTS))
    for name in sys.argv[1:] or [*timed_stacks.STACKS, *timed_stacks.ON_TWO_RANKS]:
        with tempfile.TemporaryDirectory() as scratch:
            launcher, folder = (TORCHRUN, "out/rank0") if name in timed_stacks.ON_TWO_RANKS else (PROFSUITE, "out")
            run_process([*launcher, "run", "--out", "out", timed_stacks.__file__, name], scratch)
            ours = json.loads(Path(scratch, folder, "results.json").read_text())["traces"][0]["training"]
            theirs = json.loads(Path(scratch, "timers.json").read_text())
        errors = {part: ours[f"{part}_ms"] / ms - 1 for part, ms in theirs.items() if part in PARTS}
        cells = {
            part: table.judged(f"{theirs[part]:.2f} ({error:+.0%})", abs(error) <= TOLERANCE)
            for part, error in errors.items()
        }
        if wrapped_ms := theirs.get("wrapped optimizer"):
            cells["optimizer"] += f"; {wrapped_ms:.2f} with Accelerate's wrapper"
        table.row(name, *(cells.get(part, "–") for part in PARTS))
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
