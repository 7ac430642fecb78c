"""A plain training loop for torchrun that times its own optimizer steps, with torch's DDP, ZeRO-1 or FSDP2.

Rank 0 writes the slowest rank's amortized step and the fullest rank's state.
"""

import json
import os
import pkgutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from profiler_suite.worker.workloads.models import build_model


def built(value):
    return pkgutil.resolve_name(value["_target_"])() if isinstance(value, dict) else value


def main(spec: dict) -> None:
    on_cuda = spec["device"] == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_cuda else torch.device("cpu")
    if on_cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_cuda else "gloo")
    torch.manual_seed(0)
    model = build_model("transformer", spec["sizes"]).to(device)
    if spec["shard"] == "all":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    target = pkgutil.resolve_name(spec["target"])
    options = {name: built(value) for name, value in spec["options"].items()}
    if spec["shard"] == "state":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), target, **options)
    else:
        optimizer = target(model.parameters(), **options)

    def now() -> float:
        if on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    period, times = spec["period"], []
    generator = torch.Generator(device).manual_seed(dist.get_rank())
    for _ in range(spec["steps"]):
        optimizer.zero_grad()
        model(generator).backward()
        dist.barrier()
        began = now()
        optimizer.step()
        times.append(1000 * (now() - began))
    steady = times[2 * period :]
    ms = statistics.fmean(statistics.median(steady[offset::period]) for offset in range(period))
    entries = getattr(optimizer, "optim", optimizer).state.values()
    tensors = [value for entry in entries for value in entry.values() if torch.is_tensor(value)]
    state_bytes = sum((value.to_local() if hasattr(value, "to_local") else value).nbytes for value in tensors)
    figures = torch.tensor([ms, state_bytes], dtype=torch.float64, device=device)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        Path(spec["out"]).write_text(json.dumps(dict(zip(("ms", "state_bytes"), figures.tolist(), strict=True))))
    dist.barrier()
    os._exit(0)  # freeing a gloo group can deadlock with its own threads


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
