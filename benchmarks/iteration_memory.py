"""`estimate`'s peak of an iteration, against plain training loops on the CPU, on one process and on two gloo ranks.

python benchmarks/iteration_memory.py [PART OF A LABEL]
"""

import contextlib
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from common import Table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import profiler_suite

TOLERANCE = 0.1
ITERATIONS = 3  # DDP builds its buckets again in the second
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 4000,
}
MODELS = {
    "Llama": ("LlamaForCausalLM", DECODER),
    "Qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 32, "tie_word_embeddings": True}),
    "Mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4, "num_hidden_layers": 3}),
    "GPT-2": ("GPT2LMHeadModel", {"n_embd": 128, "n_layer": 4, "n_head": 4, "vocab_size": 4000}),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 128, "d_ff": 256, "num_layers": 2, "vocab_size": 4000, "decoder_start_token_id": 0},
    ),
}
LORA = {"rank": 8, "modules": ["q_proj", "v_proj"]}


class SetUp(NamedTuple):
    model: str
    batch: int
    sequence: int
    workload: dict = {}  # noqa: RUF012
    precision: dict = {}  # noqa: RUF012
    shard: str | None = None


AUTOCAST, MASTERS = {"mixed_precision": "autocast"}, {"mixed_precision": "master_weights"}
SET_UPS = {
    "float32": SetUp("Llama", 4, 128),
    "float32, a short batch": SetUp("Qwen3", 1, 16),
    "autocast": SetUp("Llama", 2, 64, precision=AUTOCAST),
    "master weights": SetUp("Llama", 1, 32, precision=MASTERS),
    "checkpointing": SetUp("Llama", 4, 128, {"checkpointing": True}),
    "LoRA": SetUp("Llama", 2, 64, {"lora": LORA}),
    "LoRA, bfloat16, checkpointing": SetUp(
        "Qwen3", 2, 64, {"lora": LORA, "checkpointing": True}, {"dtype": "bfloat16"}
    ),
    "dropout, autocast": SetUp("GPT-2", 2, 128, precision=AUTOCAST),
    "experts": SetUp("Mixtral", 2, 128),
    "encoder and decoder": SetUp("T5", 2, 64),
    "DDP": SetUp("Llama", 2, 64, shard="none"),
    "ZeRO-1": SetUp("Llama", 1, 32, shard="state"),
    "FSDP2": SetUp("Llama", 2, 64, shard="all"),
    "FSDP2, a short batch": SetUp("Llama", 1, 8, shard="all"),
    "FSDP2, LoRA, checkpointing": SetUp("Llama", 1, 32, {"lora": LORA, "checkpointing": True}, shard="all"),
}


class FinishedCollectives(TorchDispatchMode):
    """The profiler does not see what gloo's threads free, so this thread must be the last to let go of each buffer."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op.namespace == "c10d":
            torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            time.sleep(0.003)
        return result


def model_config(name: str) -> transformers.PretrainedConfig:
    architecture, sizes = MODELS[name]
    return getattr(transformers, architecture).config_class(architectures=[architecture], **sizes)


def train(set_up: SetUp) -> None:
    """As a user would write it, with nothing of profsuite's."""
    has_masters = set_up.precision == MASTERS
    dtype = torch.bfloat16 if has_masters or "dtype" in set_up.precision else torch.float32
    config = model_config(set_up.model)
    model = getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype).train()
    layers = getattr(model.base_model, "layers", ())
    if lora := set_up.workload.get("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora["rank"], target_modules=lora["modules"]))
    if set_up.workload.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if set_up.shard == "all":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    elif set_up.shard:
        model = torch.nn.parallel.DistributedDataParallel(model)
    weights = [param for param in model.parameters() if param.requires_grad]
    stepped = [weight.detach().float() for weight in weights] if has_masters else weights
    optimizer = (
        ZeroRedundancyOptimizer(stepped, torch.optim.AdamW) if set_up.shard == "state" else torch.optim.AdamW(stepped)
    )
    for _ in range(ITERATIONS):
        with torch.profiler.record_function("iteration"):
            tokens = torch.randint(config.vocab_size, (set_up.batch, set_up.sequence))
            with torch.autocast("cpu", enabled=set_up.precision == AUTOCAST):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            for master, weight in zip(stepped, weights, strict=True) if has_masters else ():
                master.grad, weight.grad = weight.grad.float(), None
            optimizer.step()
            for master, weight in zip(stepped, weights, strict=True) if has_masters else ():
                weight.data.copy_(master)
            optimizer.zero_grad()


def measured_peak(set_up: SetUp) -> int:
    """The most that the allocator held in the last iteration, from the profiler's events."""
    gc.collect()  # or an earlier model would be freed during this profile
    finishing = FinishedCollectives() if set_up.shard else contextlib.nullcontext()
    with torch.profiler.profile(profile_memory=True) as profile, finishing:
        train(set_up)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    began = max(event.start_ns() for event in events if event.name() == "iteration")
    changes = [event for event in events if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in changes]).cumsum(0)
    return int(held[sum(event.start_ns() < began for event in changes) :].max())


def run_rank(rank: int, labels: list[str], folder: Path) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    # The ranks take turns at the set-ups of one process.
    own = [label for index, label in enumerate(labels) if SET_UPS[label].shard or index % 2 == rank]
    (folder / f"{rank}.json").write_text(json.dumps({label: measured_peak(SET_UPS[label]) for label in own}))
    dist.destroy_process_group()


def estimated_peak(set_up: SetUp, folder: Path) -> int:
    model_config(set_up.model).save_pretrained(folder / "model")
    workload = {"huggingface": str(folder / "model"), "batch": set_up.batch, "sequence": set_up.sequence}
    config = {"device": "cpu", "workload": workload | set_up.workload, "optimizers": ["adamw"], **set_up.precision}
    cluster = {"ranks": 2, "shard": set_up.shard} if set_up.shard else {}
    estimate = profiler_suite.estimate(config, memory_only=True, out=folder / "run", force=True, **cluster)
    assert estimate.activations_unknown is None, estimate.activations_unknown
    return estimate.optimizers[0].per_rank.peak_bytes


def main(wanted: str, folder: Path) -> int:
    os.environ |= {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR", "PYTHONWARNINGS": "ignore"}
    labels = [label for label in SET_UPS if wanted in label]
    transformers.logging.set_verbosity_error()
    torch.multiprocessing.spawn(run_rank, (labels, folder), 2)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    table = Table("Set-up", "Model", "Batch", "Measured", "Estimated", "Error")
    for label in labels:
        set_up = SET_UPS[label]
        real, estimated = max(rank.get(label, 0) for rank in ranks), estimated_peak(set_up, folder)
        error = table.judged(f"{estimated / real - 1:+.1%}", abs(estimated / real - 1) <= TOLERANCE)
        sizes = (f"{n_bytes / 1e6:.1f} MB" for n_bytes in (real, estimated))
        table.row(label, set_up.model, f"{set_up.batch}×{set_up.sequence}", *sizes, error)
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1] if sys.argv[1:] else "", Path(scratch)))
