"""Harmless rewrites and small bugs of public optimizers and of ours, each as two config entries."""

import importlib
import inspect
import types
from typing import Any, NamedTuple

import torch

Entry = dict[str, Any]


class Rewrite(NamedTuple):
    label: str
    base: Entry
    new: Entry


def edited(params: Any, module: str, name: str, old: str, new: str, **options: Any) -> Any:
    """An installed optimizer, with one piece of its source replaced."""
    source = inspect.getsource(original := importlib.import_module(module))
    assert old in source, f"{module} no longer has {old!r}"
    copy = types.ModuleType(module)
    copy.__package__ = original.__package__
    exec(source.replace(old, new), vars(copy))
    return getattr(copy, name)(params, **options)


class Signed(torch.optim.Optimizer):
    """A small optimizer with one `fault` that only training shows, or one harmless `rewrite`."""

    def __init__(self, params: Any, fault: str = "", rewrite: str = "", lr: float = 1e-4, warm_up: int = 300) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99), "weight_decay": 1e-3, "warm_up": warm_up})
        self.fault, self.rewrite, self.first, self.calls = fault, rewrite, dict(self.defaults), 0

    @torch.no_grad()
    def step(self) -> None:
        self.calls += 1
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None and self.fault == "stops at a missing gradient":
                    break
                if param.grad is not None:
                    self._update(param, self.state[param], group)

    def _update(self, param: torch.Tensor, state: dict, group: dict) -> None:
        fault = self.fault
        lr = (self.first if fault == "ignores the schedule" else group)["lr"]
        beta = (self.first if fault == "keeps its first betas" else group)["betas"][0]
        if not state:
            state.update(step=0, mean=torch.zeros_like(param), last=torch.zeros_like(param), first=param.grad)
        grad = state["first"] if fault == "keeps the first gradient tensor" else param.grad
        if (fault == "skips a gradient of 0" and not grad.any()) or (fault == "skips a step at a rate of 0" and not lr):
            return
        state["size"] = 0.9 * state.get("size", grad.norm()) + 0.1 * grad.norm()
        if fault != "does not clip a spike" and state["step"] > 30 and grad.norm() > 5 * state["size"]:
            grad = grad * state["size"] / grad.norm()
        state["step"] = self.calls if fault == "one count for all tensors" else state["step"] + 1
        progress = state["step"] / group["warm_up"]
        lr *= progress if fault == "its warm-up never ends" else min(1, progress)
        if fault == "forgets its mean at step 1,000" and state["step"] == 1000:
            state["mean"].zero_()
        if self.rewrite == "the mean as a product and a sum":
            state["mean"].mul_(beta).add_(grad, alpha=1 - beta)
        else:
            state["mean"].lerp_(grad, 1 - beta)
        update = (state["mean"] + 0.1 * (grad - state["last"])).sign()
        state["last"] = grad if fault == "keeps the gradient without a copy" else grad.clone()
        if fault == "leaves weights of 0 alone" and not param.any():
            return
        if self.rewrite == "the decay inside the update":
            update.add_(param, alpha=group["weight_decay"])
        elif fault != "drops a decay of 1e-7 a step" and not (fault == "stops decaying late" and state["step"] > 600):
            param.mul_(1 - lr * group["weight_decay"])
        param.add_(update, alpha=-lr)


def compiled_adamw(params: Any) -> Any:
    optimizer = torch.optim.AdamW(params)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return optimizer


def _option(label: str, base: Entry, **options: Any) -> Rewrite:
    return Rewrite(label, base, base | {"options": base.get("options", {}) | options})


def _edit(label: str, base: Entry, old: str, new: str) -> Rewrite:
    module, _, name = base["target"].rpartition(".")
    edit = {"module": module, "name": name, "old": old, "new": new}
    return Rewrite(label, base, base | {"target": "rewrites.edited", "options": base.get("options", {}) | edit})


def _public(name: str, **options: Any) -> Entry:
    return {"target": f"pytorch_optimizer.optimizer.{name}", "options": options}


def _ours(name: str, **options: Any) -> Entry:
    return {"preconditioner": name, "options": {"precondition_frequency": 5, "max_preconditioner_dim": 64} | options}


ADAM = {"target": "torch.optim.adam.Adam", "options": {"weight_decay": 0.01, "decoupled_weight_decay": True}}
ADAMW = {"target": "torch.optim.AdamW"}
SGD = {"target": "torch.optim.SGD", "options": {"lr": 0.01, "momentum": 0.9}}
MUON = {"target": "torch.optim._muon.Muon", "parameters": "hidden"}
SOAP = _public("soap.SOAP", precondition_frequency=5)
LION, LAMB = _public("lion.Lion", foreach=False), _public("lamb.Lamb", foreach=False)
SPAM = _public("spam.SPAM", density=0.5, update_proj_gap=5, warmup_epoch=2)
ROOT, EIGEN = _ours("root_inverse_shampoo"), _ours("eigendecomposed_shampoo", grafting="adam")
CORRECTED = _ours("eigenvalue_corrected_shampoo", epsilon=1e-8, betas=[0.9, 0.95])

SIGNED = {"target": "rewrites.Signed"}
TRAINING_FAULTS = (
    "stops at a missing gradient",
    "one count for all tensors",
    "ignores the schedule",
    "keeps its first betas",
    "keeps the first gradient tensor",
    "keeps the gradient without a copy",
    "leaves weights of 0 alone",
    "its warm-up never ends",
    "forgets its mean at step 1,000",
    "drops a decay of 1e-7 a step",
    "stops decaying late",
    "skips a gradient of 0",
    "skips a step at a rate of 0",
    "does not clip a spike",
)

MUON_PRODUCT = "torch.addmm(ortho_grad, gram_update, ortho_grad, beta=a)"
SOAP_FACTOR = "outer_product.to(state['GG'][idx].dtype), weight"
ADAM_MEAN = "exp_avg.lerp_(grad, 1 - device_beta1)"
ADAM_ROOT = "(exp_avg_sq.sqrt() / bias_correction2_sqrt).add_(eps)"

HARMLESS = [
    _option("AdamW, batched with foreach", ADAMW, foreach=True),
    _option("AdamW, fused", ADAMW, fused=True),
    Rewrite("AdamW, compiled", ADAMW, {"target": "rewrites.compiled_adamw"}),
    _edit("Adam, lerp as a product and a sum", ADAM, ADAM_MEAN, "exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)"),
    _edit("Adam, correction under the root", ADAM, ADAM_ROOT, "(exp_avg_sq / bias_correction2).sqrt().add_(eps)"),
    _option("SGD, fused", SGD, fused=True),
    _edit("Muon, a bfloat16 sum unfused", MUON, MUON_PRODUCT, "a * ortho_grad + gram_update @ ortho_grad"),
    _edit("Muon, in float32", MUON, "grad.bfloat16()", "grad.clone()"),
    _option("Lion, batched", LION, foreach=True),
    _option("Lamb, batched", LAMB, foreach=True),
    _edit("SOAP, its factor rounded otherwise", SOAP, SOAP_FACTOR, "outer_product * 3 / 3, weight"),
    _edit("SOAP, a division as a reciprocal", SOAP, "projected / de_nom", "projected * de_nom.reciprocal()"),
    _option("SPAM, which draws random masks, unchanged", SPAM),
    _option("root-inverse, looped", ROOT, batch_blocks=False),
    Rewrite("root-inverse, as eigendecomposed", _ours("root_inverse_shampoo", grafting="adam"), EIGEN),
    _option("eigenvalue-corrected, looped", CORRECTED, batch_blocks=False),
    *(
        _option(f"signed, {name}", SIGNED, rewrite=name)
        for name in ("the mean as a product and a sum", "the decay inside the update")
    ),
]
BUGS = [
    _option("AdamW, sign flipped", ADAMW, maximize=True),
    _edit("Adam, second bias correction dropped", ADAM, ADAM_ROOT, "exp_avg_sq.sqrt().add_(eps)"),
    _edit("Adam, epsilon under the root", ADAM, ADAM_ROOT, "(exp_avg_sq / bias_correction2 + eps).sqrt()"),
    _option("Adam, decay not decoupled", ADAM, decoupled_weight_decay=False),
    _option("AdamW, decay dropped", ADAMW, weight_decay=0),
    _option("AdamW, beta2 0.99 for 0.999", ADAMW, betas=[0.9, 0.99]),
    _option("SGD, rate 0.1% higher", SGD, lr=0.01001),
    _option("Muon, one iteration fewer", MUON, ns_steps=4),
    _option("Muon, no Nesterov", MUON, nesterov=False),
    _option("Lion, betas swapped", LION, betas=[0.99, 0.9]),
    _edit("SOAP, refresh one step later", SOAP, "step > 0 and step %", "step > 1 and (step - 1) %"),
    _edit("SOAP, second moments not reordered", SOAP, ".index_select(ind, sort_idx)", ""),
    _option("SPAM, beta1 0.88 for 0.9", SPAM, betas=[0.88, 0.999]),
    _option("root-inverse, refresh every 6 steps", ROOT, precondition_frequency=6),
    _option("root-inverse, bias correction dropped", ROOT, use_bias_correction=False),
    _edit(
        "ScalableShampoo, another exponent",
        _public(
            "shampoo.ScalableShampoo", start_preconditioning_step=5, preconditioning_compute_steps=5, block_size=64
        ),
        "inverse_exponent_override: int = 0",
        "inverse_exponent_override: int = 2",
    ),
    _option("eigenvalue-corrected, refresh every 6 steps", CORRECTED, precondition_frequency=6),
    *(_option(f"signed, {fault}", SIGNED, fault=fault) for fault in TRAINING_FAULTS),
    _option(
        "signed, a warm-up of 3,000 steps never ends", SIGNED | {"options": {"warm_up": 3000}}, fault=TRAINING_FAULTS[7]
    ),
]
