"""Training loops on real libraries, each with timers of its own. `training_stacks.py` runs them."""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch

STEPS, UNTIMED = 300, 50
WIDTH, BATCH = 384, 128


class Timers:
    def __init__(self):
        self.seconds, self.steps, self.since = Counter(), 0, {}

    def start(self, name):
        self.since[name] = time.perf_counter()

    def stop(self, name):
        self.seconds[name] += time.perf_counter() - self.since[name]

    @contextlib.contextmanager
    def __call__(self, name):
        self.start(name)
        yield
        self.stop(name)

    def end_iteration(self):
        self.steps += 1
        if self.steps <= UNTIMED:
            self.seconds.clear()
        else:
            self.stop("iteration")
        self.start("iteration")

    def means_ms(self):
        return {name: 1000 * seconds / (self.steps - UNTIMED) for name, seconds in self.seconds.items()}


timed = Timers()


def network():
    return torch.nn.Sequential(*(m for _ in range(4) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())))


def loader(batches):
    return torch.utils.data.DataLoader([torch.randn(BATCH, WIDTH)] * batches, batch_size=None)


def timed_adamw(model, **options):
    """For Accelerate, whose wrapper has a cost of its own at every batch, whichever optimizer it holds."""
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    optimizer.register_step_pre_hook(lambda *_: timed.start("optimizer"))
    optimizer.register_step_post_hook(lambda *_: timed.stop("optimizer"))
    return optimizer


def loop(model, optimizer, step=None):
    for inputs in loader(STEPS):
        with timed("forward"):
            loss = model(inputs).square().mean()
        with timed("backward"):
            loss.backward()
        with timed("clipping"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with timed("optimizer"):
            (step or optimizer.step)()
        optimizer.zero_grad()
        timed.end_iteration()


def compiled_model():
    loop(torch.compile(model := network()), torch.optim.AdamW(model.parameters()))


def compiled_step():
    optimizer = torch.optim.AdamW((model := network()).parameters())
    loop(model, optimizer, torch.compile(lambda: optimizer.step()))


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(network())
    loop(model, torch.optim.AdamW(model.parameters()))


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = torch.nn.parallel.DistributedDataParallel(network())
    loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def fsdp2():
    model = torch.distributed.fsdp.fully_shard(network())
    loop(model, torch.optim.AdamW(model.parameters()))


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=3, cpu=True), network()
    model, optimizer, batches = accelerator.prepare(model, timed_adamw(model), loader(3 * STEPS))
    for inputs in batches:
        with accelerator.accumulate(model):
            with timed("forward"):
                loss = model(inputs).square().mean()
            with timed("backward"):
                accelerator.backward(loss)
            with timed("wrapped optimizer"):
                optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            timed.end_iteration()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, inputs):
            with timed("forward"):
                return self.model(inputs).square().mean()

        def backward(self, loss):
            with timed("backward"):
                loss.backward()

        def configure_gradient_clipping(self, *args, **kwargs):
            with timed("clipping"):
                super().configure_gradient_clipping(*args, **kwargs)
            timed.start("optimizer")  # the closure ends here

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            optimizer.register_step_post_hook(lambda *_: timed.stop("optimizer"))
            return optimizer

        def on_train_batch_end(self, *_):
            timed.end_iteration()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, **quiet).fit(Task(), loader(STEPS))


def huggingface():
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            timed.start("wrapped optimizer")

        def on_optimizer_step(self, *_, **__):
            timed.stop("wrapped optimizer")
            timed.end_iteration()

    class Trainer(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            with timed("forward"):
                return super().compute_loss(*args, **kwargs)

    config = transformers.GPT2Config(n_layer=2, n_embd=192, n_head=4, vocab_size=2000, n_positions=32)
    tokens = torch.randint(2000, (STEPS * 4, 32))
    settings = {"per_device_train_batch_size": 4, "max_steps": STEPS, "save_strategy": "no", "use_cpu": True}
    trainer = Trainer(
        model := transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments("trainer", disable_tqdm=True, **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        callbacks=[Callback()],
        optimizers=(timed_adamw(model, fused=True), None),
    )
    trainer.accelerator.backward = timed("backward")(trainer.accelerator.backward)
    trainer.train()


STACKS = {stack.__name__: stack for stack in (lightning, huggingface, accelerate, compiled_model, compiled_step)}
ON_TWO_RANKS = {stack.__name__: stack for stack in (ddp, zero, fsdp2)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] in ON_TWO_RANKS:
        import torch.distributed.fsdp

        torch.distributed.init_process_group("gloo")
    (STACKS | ON_TWO_RANKS)[sys.argv[1]]()
    if os.environ.get("RANK", "0") == "0":
        Path("timers.json").write_text(json.dumps(timed.means_ms()))
