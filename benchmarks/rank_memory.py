"""`estimate`'s memory for a rank, against real runs on two gloo ranks under DDP, ZeRO-1 and FSDP2."""

import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from common import Table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import profiler_suite
from profiler_suite.preconditioners.optimizer import BlockedOptimizer
from profiler_suite.worker.instruments.state_counter import StateCounter, storages
from profiler_suite.worker.workloads.models import build_model
from profiler_suite.worker.workloads.modules import describe_module

RANKS = 2
# The tables have an odd number of rows, so that FSDP's pieces differ.
SIZES = {"width": 64, "layers": 3, "heads": 4, "hidden": 256, "vocab": 1001, "context": 15, "batch": 2}
SHAMPOO = {"precondition_frequency": 2, "max_preconditioner_dim": 128, "grafting": "adam"}
STATE_TOLERANCE, TOTAL_TOLERANCE = 0.01, 0.1


class Shampoo(BlockedOptimizer):
    """ZeroRedundancyOptimizer wants a class that takes the parameters first."""

    def __init__(self, params, **options):
        super().__init__("root_inverse_shampoo", params, SHAMPOO)


class FinishedCollectives(TorchDispatchMode):
    """The profiler does not see what gloo's threads free, so this thread must be the last to let go of each buffer."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op.namespace == "_c10d_functional" and type(result) is torch.Tensor:
            torch.ops._c10d_functional.wait_tensor(result)
            time.sleep(0.003)
        return result


ALL, UNSHARDED = ("none", "state", "all"), ("none", "state")
# A config's entry, the class for the hidden matrices, another for the rest, and the schemes that it runs under.
OPTIMIZERS = {
    "adamw": ("adamw", torch.optim.AdamW, None, ALL),
    "muon": ("muon", torch.optim.Muon, torch.optim.AdamW, ALL),
    "Adafactor": ({"target": "torch.optim.Adafactor"}, torch.optim.Adafactor, None, UNSHARDED),
    "root_inverse_shampoo": ({"name": "root_inverse_shampoo", "options": SHAMPOO}, Shampoo, None, UNSHARDED),
}


def held(name: str, shard: str) -> dict[str, int]:
    _, first, rest, _ = OPTIMIZERS[name]
    model = called = build_model("transformer", SIZES)
    hidden = {parameter.name for parameter in describe_module(model) if parameter.role == "hidden"}
    if shard == "all":
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        called = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    groups: dict[type, list[torch.Tensor]] = {}
    for key, param in model.named_parameters():
        groups.setdefault(first if key in hidden or rest is None else rest, []).append(param)
    optimizers = [
        ZeroRedundancyOptimizer(params, kind, lr=1e-3) if shard == "state" else kind(params, lr=1e-3)
        for kind, params in groups.items()
    ]
    peak = 0
    for step in range(4):
        model.zero_grad()
        called(torch.Generator().manual_seed(step)).backward()
        finishing = FinishedCollectives() if shard == "all" else nullcontext()
        with torch.profiler.profile(profile_memory=True) as profile, finishing:
            for optimizer in optimizers:
                optimizer.step()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        changes = torch.tensor([0] + [event.nbytes() for event in events if event.name() == "[memory]"])
        peak = max(peak, int(changes.cumsum(0).max())) if step > 1 else 0  # once the state is made
    params = list(model.parameters())
    counter = StateCounter(params)
    found = {
        "parameter_bytes": sum(storages(params).values()),
        "gradient_bytes": sum(storages(param.grad for param in params).values()),
        "state_bytes": sum(counter.by_optimizer([getattr(optimizer, "optim", optimizer) for optimizer in optimizers])),
        "temporary_bytes": peak + counter.scratch_bytes,
    }
    return found | {"total_bytes": sum(found.values())}


def run_rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    found = {name: {shard: held(name, shard) for shard in shards} for name, (*_, shards) in OPTIMIZERS.items()}
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def main(folder: Path) -> int:
    os.environ |= {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    torch.multiprocessing.spawn(run_rank, (folder,), RANKS)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    table = Table("Optimizer", "Scheme", "Parameters", "Gradients", "State", "Temporary", "Total")
    for shard, scheme in zip(ALL, ("DDP", "ZeRO-1", "FSDP2"), strict=True):
        entries = [entry for entry, *_, shards in OPTIMIZERS.values() if shard in shards]
        config = {"device": "cpu", "workload": {"model": "transformer", "options": SIZES}, "optimizers": entries}
        estimate = profiler_suite.estimate(config, ranks=RANKS, shard=shard, memory_only=True, out=folder / shard)
        for row in estimate.optimizers:
            real = max((rank[row.name][shard] for rank in ranks), key=lambda found: found["total_bytes"])
            cells = []
            for key, n_bytes in real.items():
                error = getattr(row.per_rank, key) / n_bytes - 1
                limit = {"temporary_bytes": float("inf"), "total_bytes": TOTAL_TOLERANCE}.get(key, STATE_TOLERANCE)
                shown = f"{n_bytes / 1000:,.0f} ({f'{error:+.1%}' if error else 'exact'})"
                cells.append(table.judged(shown, abs(error) <= limit))
            table.row(row.name, scheme, *cells)
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
