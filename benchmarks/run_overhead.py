"""What `run` costs a training loop: its time outside the window, and its memory with a long window."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import PROFSUITE, Table, in_turns, median_ratio, run_process

MAX_OVERHEAD = 0.02
MAX_MEMORY_RATIO = 2
ROUNDS = 300
LOOP = """
import sys, time, torch
torch.set_num_threads(1)
layers, width, batch = map(int, sys.argv[1:4])
model = torch.nn.Sequential(*(m for _ in range(layers) for m in (torch.nn.Linear(width, width), torch.nn.Tanh())))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
loader = torch.utils.data.DataLoader(torch.randn(5, batch, width), batch_size=None)

def epoch():
    for inputs in loader:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

for _ in range(int(sys.argv[4])):
    epoch()
for _ in sys.stdin if sys.argv[5:] else ():
    began = time.perf_counter()
    epoch()
    print((time.perf_counter() - began) * 1000 / len(loader), flush=True)
"""
MODELS = {"12 modules": (6, 256, 192), "200 modules": (100, 32, 96)}


def take_turn(process: subprocess.Popen) -> float:
    process.stdin.write("\n")
    process.stdin.flush()
    return float(process.stdout.readline())


def iteration_times(folder: str, sizes: tuple[int, ...]) -> dict[str, list[float]]:
    """Several processes a side, since each lays out its memory in its own way."""
    script, times = ["loop.py", *map(str, sizes), "12", "turns"], {"run": [], "python": []}
    for _ in range(5):
        with contextlib.ExitStack() as stack:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            sides = {
                name: stack.enter_context(subprocess.Popen([*command, *script], cwd=folder, text=True, **pipes))
                for name, command in (("run", [*PROFSUITE, "run"]), ("python", [sys.executable]))
            }
            for name, ms in in_turns(
                {name: partial(take_turn, side) for name, side in sides.items()}, ROUNDS // 5
            ).items():
                times[name] += ms[1:]
    return times


def main() -> int:
    table = Table("Measure", "Under `run`", "Against", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "loop.py").write_text(LOOP)
        for name, sizes in MODELS.items():
            times = iteration_times(scratch, sizes)
            ratio, medians = median_ratio(*times.values()), (f"{statistics.median(ms):.2f} ms" for ms in times.values())
            cell = table.judged(f"{ratio:.3f}×", ratio < 1 + MAX_OVERHEAD)
            table.row(f"an iteration of {name}, against plain Python", *medians, cell, f"< {1 + MAX_OVERHEAD}×")
        long, short = (
            run_process([*PROFSUITE, "run", "--steps", steps, "loop.py", 4, 32, 8, 410], scratch, True).megabytes
            for steps in (2000, 20)
        )
        cell = table.judged(f"{long / short:.2f}×", long <= MAX_MEMORY_RATIO * short)
        table.row("memory with `--steps 2000`, against 20", f"{long:.0f} MB", f"{short:.0f} MB", cell, "≤ 2×")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
