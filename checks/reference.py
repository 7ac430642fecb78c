"""Times by CUDA events and memory by the allocator, with none of profsuite's measuring code.

`reference.py steps DEVICE SPEC` steps an optimizer. `reference.py train DEVICE SPEC` is a training script, which is
run alone and under `profsuite run`. Each writes its figures to the file that SPEC names.
"""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import torch

from profiler_suite import build_optimizer

PERIODS = 8
LAYERS = 16  # a trace drops the shapes of so many tensors


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cuda = device, device.type == "cuda"

    def mark(self):
        if not self._on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def ms(self, start, end) -> float:
        if not self._on_cuda:
            return (end - start) * 1000
        end.synchronize()
        return start.elapsed_time(end)


def allocated_by(work, device: torch.device) -> tuple[int, int]:
    """How far the allocator's level has risen after the work, and at its peak."""
    if device.type == "cuda":
        # Requested bytes leave out the allocator's rounding.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        work()
        after = torch.cuda.memory_stats()
        return after["requested_bytes.all.current"] - before, after["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    levels = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return levels[-1], max(levels)


def steps(device: torch.device, spec: dict) -> dict:
    params = [torch.nn.Parameter(0.02 * torch.randn(spec["shape"], device=device)) for _ in range(spec["count"])]
    for param in params:
        param.grad = torch.zeros_like(param)
    period, clock, held = spec["options"].get("precondition_frequency", 1), Clock(device), []

    def build():
        if "preconditioner" in spec:
            return build_optimizer(spec["preconditioner"], params, **spec["options"])
        return getattr(torch.optim, spec["target"].rpartition(".")[2])(params, **spec["options"])

    def step(optimizer) -> float:
        for param in params:
            param.grad.normal_()
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = clock.mark()
        optimizer.step()
        return clock.ms(start, clock.mark())

    def two_periods(optimizer) -> None:
        held[:] = [optimizer]
        for _ in range(2 * period):
            step(optimizer)

    two_periods(build())  # the libraries make their work spaces, which are not the optimizer's
    amortized_ms = statistics.median(
        statistics.fmean(step(held[0]) for _ in range(period)) for _ in range(max(PERIODS, 40 // period))
    )
    held.clear()
    scratch_bytes, peak_bytes = allocated_by(lambda: two_periods(build()), device)
    return {"amortized_ms": amortized_ms, "kept_bytes": scratch_bytes, "peak_bytes": peak_bytes}


def train(device: torch.device, spec: dict) -> dict:
    width, clock, laps = spec["width"], Clock(device), []
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS))).to(device)
    optimizer, inputs = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.randn(spec["batch"], width, device=device)
    for _ in range(spec["steps"]):
        began = clock.mark()
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        stepping = clock.mark()
        optimizer.step()
        laps.append((began, stepping, clock.mark()))
    return {
        "iteration_ms": statistics.fmean(clock.ms(began, end) for began, _, end in laps[5:]),
        "optimizer_ms": statistics.fmean(clock.ms(stepping, end) for _, stepping, end in laps[5:]),
        "state_bytes": sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values()),
    }


if __name__ == "__main__":
    kind, device, spec = sys.argv[1], torch.device(sys.argv[2]), json.loads(sys.argv[3])
    if device.type == "cuda" and kind == "steps":  # many training scripts leave the first GPU the current one
        torch.cuda.set_device(device.index or 0)
    figures = {"steps": steps, "train": train}[kind](device, spec)
    Path(spec["out"]).write_text(json.dumps(figures), encoding="utf-8")
