"""The Shampoo variants against their own arithmetic run bare, and against other implementations, in turns."""

import argparse
import importlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytorch_optimizer
import torch
from common import Table, in_turns, median_ratio

from profiler_suite import build_optimizer
from profiler_suite.preconditioners.blocking import count_blocks
from profiler_suite.worker.workloads.models import Block

MAX_DIM, PERIOD, ROUNDS = 512, 10, 9
OPTIONS = {"betas": (0.9, 0.999), "max_preconditioner_dim": MAX_DIM, "precondition_frequency": PERIOD}
# The shapes, and two targets: a plain step over bare, and root-inverse's lead over Meta's.
WORKLOADS = {
    "transformer block": ([tuple(param.shape) for param in Block(512, 8, 2048).parameters()], 1.3, 2),
    "200 of 64×64": ([(64, 64)] * 200, 2.0, 12),
}
REFRESH_TARGET = 1.15
VARIANTS = [
    ("root_inverse_shampoo", "eigh"),
    ("eigendecomposed_shampoo", "eigh"),
    ("eigenvalue_corrected_shampoo", "eigh"),
    ("eigenvalue_corrected_shampoo", "qr"),
]


def peer(variant: str, params: list[torch.Tensor]) -> torch.optim.Optimizer:
    if variant == "eigenvalue_corrected_shampoo":
        # SOAP leaves an axis above its limit unpreconditioned, so it gets the same blocks as separate tensors.
        return pytorch_optimizer.SOAP(
            params, weight_decay=0, precondition_frequency=PERIOD, max_precondition_dim=MAX_DIM, precondition_1d=True
        )
    return pytorch_optimizer.ScalableShampoo(
        params,
        block_size=MAX_DIM,
        preconditioning_compute_steps=PERIOD,
        start_preconditioning_step=PERIOD,
        skip_preconditioning_rank_lt=0,
        graft_type=0,
        nesterov=False,
    )


def metas(variant: str, method: str, params: list[torch.Tensor]) -> torch.optim.Optimizer:
    """Distributed Shampoo, with its defaults but for our blocks, period and betas."""
    meta = importlib.import_module("distributed_shampoo")
    config = {
        ("root_inverse_shampoo", "eigh"): meta.RootInvShampooPreconditionerConfig,
        ("eigendecomposed_shampoo", "eigh"): meta.EigendecomposedShampooPreconditionerConfig,
        ("eigenvalue_corrected_shampoo", "eigh"): meta.EigenvalueCorrectedShampooPreconditionerConfig,
        ("eigenvalue_corrected_shampoo", "qr"): lambda: meta.DefaultSOAPConfig,
    }[variant, method]()
    return meta.DistributedShampoo(params, preconditioner_config=config, **OPTIONS)


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


class Stepper:
    def __init__(self, shapes: list[tuple[int, ...]], build: Callable[..., torch.optim.Optimizer]) -> None:
        self.params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        self.optimizer = build(self.params)
        self.plain_ms: list[float] = []
        self.refresh_ms: list[float] = []
        for _ in range(PERIOD):
            self.step()

    def step(self) -> float:
        for param in self.params:
            param.grad = torch.randn_like(param)
        return milliseconds(self.optimizer.step)

    def period(self) -> float:
        times = [self.step() for _ in range(PERIOD)]
        self.plain_ms.append(statistics.median(times[:-1]))
        self.refresh_ms.append(times[-1])
        return statistics.fmean(times)


class Bare:
    """Only the products and decompositions that the algorithm needs, one batch for each block shape."""

    def __init__(self, variant: str, method: str, blocks: Counter[tuple[int, ...]], ours: Stepper) -> None:
        self.variant, self.method, self.ours = variant, method, ours
        self.products: list[Callable[[], object]] = []
        self.after_refresh: list[Callable[[], object]] = []
        is_corrected = variant == "eigenvalue_corrected_shampoo"
        for block, n in blocks.items():
            for axis, length in enumerate(block):
                rest = block[1 - axis] if len(block) == 2 else 1
                grad, out = torch.randn(2, n, rest, length)
                factor, basis, root = torch.randn(3, n, length, length)
                self.products.append(partial(factor.baddbmm_, grad.mT, grad, beta=0.999))
                self.products += [partial(torch.bmm, grad, basis, out=out)] * (2 if is_corrected else 1)
                # The momentum must be rotated into a new eigenbasis, but need not be in a plain step.
                self.after_refresh += [partial(torch.bmm, grad, basis, out=out)] * is_corrected
                if variant == "eigendecomposed_shampoo":
                    self.products.append(partial(torch.bmm, basis, basis.mT, out=root))

    def plain(self) -> float:
        return statistics.median(milliseconds(lambda: [product() for product in self.products]) for _ in range(5))

    def refresh(self) -> float:
        """On the optimizer's own factors, since a decomposition's time depends on the data."""
        by_size: dict[int, list[torch.Tensor]] = {}
        for state in self.ours.optimizer.state.values():
            for factor in (tensor for key, tensor in state.items() if "factor" in key):
                by_size.setdefault(len(factor), []).append(factor)
        stacks = [torch.stack(factors) + 1e-12 * torch.eye(size) for size, factors in by_size.items()]
        bases = [torch.linalg.qr(torch.randn_like(stack[0]))[0].expand_as(stack).contiguous() for stack in stacks]

        def decompose() -> None:
            for stack, basis in zip(stacks, bases, strict=True):
                if self.method == "qr":
                    torch.bmm(basis, torch.linalg.qr(basis.mT @ stack @ basis)[0])
                    continue
                vectors = torch.linalg.eigh(stack)[1]
                if self.variant == "root_inverse_shampoo":
                    torch.bmm(vectors, vectors.mT)
            for product in self.after_refresh:
                product()

        return milliseconds(decompose)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meta", type=Path, help="a clone of facebookresearch/optimizers, to add Distributed Shampoo")
    arguments = parser.parse_args()
    if arguments.meta and not (arguments.meta / "distributed_shampoo").is_dir():
        parser.error(f"{arguments.meta} holds no folder distributed_shampoo; name the top of the clone")
    rivals = {"pytorch-optimizer": lambda variant, method: partial(peer, variant)}
    if arguments.meta:
        sys.path.insert(0, str(arguments.meta))
        rivals["Meta's"] = lambda variant, method: partial(metas, variant, method)
    torch.manual_seed(0)
    table = Table(
        "Workload", "Variant", "Plain step", "Plain / bare", "Refresh / bare", *(f"{r} / ours" for r in rivals)
    )
    for workload, (shapes, plain_target, meta_target) in WORKLOADS.items():
        blocks = sum((count_blocks(shape, MAX_DIM) for shape in shapes), Counter[tuple[int, ...]]())
        for variant, method in VARIANTS:
            ours = Stepper(shapes, partial(build_optimizer, variant, method=method, **OPTIONS))
            bare = Bare(variant, method, blocks, ours)
            contenders = {"plain": bare.plain, "refresh": bare.refresh, "ours": ours.period}
            for name, builder in reversed(rivals.items()):
                is_soap = name == "pytorch-optimizer" and variant == "eigenvalue_corrected_shampoo"
                contenders[name] = Stepper(
                    list(blocks.elements()) if is_soap else shapes, builder(variant, method)
                ).period
            times = in_turns(contenders, ROUNDS)
            plain = median_ratio(ours.plain_ms, times["plain"])
            refresh = median_ratio(ours.refresh_ms, map(sum, zip(times["plain"], times["refresh"], strict=True)))
            leads = {name: median_ratio(times[name], times["ours"]) for name in rivals}
            targets = {"Meta's": meta_target} if variant == "root_inverse_shampoo" else {}
            table.row(
                workload,
                f"{variant.removesuffix('_shampoo')}, {method}",
                f"{statistics.median(ours.plain_ms):.1f} ms",
                table.judged(f"{plain:.2f}×", plain <= plain_target),
                table.judged(f"{refresh:.2f}×", refresh <= REFRESH_TARGET),
                *(table.judged(f"{lead:.2f}×", lead >= targets.get(name, 1)) for name, lead in leads.items()),
            )
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
