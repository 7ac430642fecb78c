"""The remedies that are only a setting. Findings recommend them, and `--verify` measures them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from profiler_suite.preconditioners.blocking import Shape, count_blocks
from profiler_suite.preconditioners.options import METHODS

RARER_REFRESH = 4
MIN_BLOCK_DIM = 32
FEWER_NEWTON_SCHULZ_STEPS = 3
MODEL_SLACK = 0.8  # less work may also run at a higher rate, as when it comes to fit the cache

Cause = Literal["refresh", "factors", "products", "calls", "passes", "copies"]


@dataclass(frozen=True)
class CurrentSettings:
    """An optimizer's present settings, as far as they are known."""

    values: dict[str, Any] = field(default_factory=dict)
    preconditioner: str | None = None
    shapes: dict[Shape, int] = field(default_factory=dict)  # how many parameters have each
    part: str | None = None  # whose they are, in a split optimizer
    depth: int = 0  # how many times `rest` leads to its entry


@dataclass(frozen=True)
class Setting:
    options: dict[str, Any]
    changes_results: bool
    reach: Literal["calls", "refresh", "step"]  # the time that it can shorten
    kept_share: float = 0.0  # of that time, the least that remains
    needs_trial: bool = False  # it is as likely to harm as to help, so only `--verify` may recommend it


def as_yaml(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {str(value).lower()}" for key, value in options.items())


def settings_for(cause: Cause | None, current_settings: CurrentSettings) -> list[Setting]:
    return [setting for make, causes in _MAKERS.items() if cause in causes and (setting := make(current_settings))]


def all_settings(current_settings: CurrentSettings) -> list[tuple[Setting, tuple[Cause, ...]]]:
    """Each that applies, with the causes that it remedies."""
    return [(setting, causes) for make, causes in _MAKERS.items() if (setting := make(current_settings))]


def _rarer_refresh(current_settings: CurrentSettings) -> Setting | None:
    name = current_settings.values.get("period_option", "precondition_frequency")
    if not (period := current_settings.values.get(name)):
        return None
    options = {name: max(10, RARER_REFRESH * period)}
    if -1 < current_settings.values.get("start_preconditioning_step", -1) < options[name]:
        options["start_preconditioning_step"] = options[name]
    return Setting(options, True, "refresh")


def _smaller_blocks(current_settings: CurrentSettings) -> Setting | None:
    limit = current_settings.values.get("max_preconditioner_dim") or 0
    if limit <= MIN_BLOCK_DIM or (current_settings.preconditioner and not METHODS[current_settings.preconditioner]):
        return None
    blocks = _blocks(current_settings, limit)
    if (longest := max(map(max, blocks), default=0)) <= MIN_BLOCK_DIM:
        return None
    smaller = 2 ** ((longest - 1).bit_length() - 1)
    kept = min(new / old for new, old in zip(_work(_blocks(current_settings, smaller)), _work(blocks), strict=True))
    return Setting({"max_preconditioner_dim": smaller}, True, "step", MODEL_SLACK * min(1.0, kept))


def _blocks(current_settings: CurrentSettings, limit: int) -> Counter[Shape]:
    blocks: Counter[Shape] = Counter()
    keep_matrices = bool(current_settings.values.get("keep_matrices"))
    for shape, tensors in current_settings.shapes.items():
        blocks.update({block: n * tensors for block, n in count_blocks(shape, limit, keep_matrices).items()})
    return blocks


def _work(blocks: Counter[Shape]) -> list[int]:
    """In proportion to the decompositions, the products and the passes over factors."""
    each = [(n, sum(d**3 for d in b), math.prod(b) * sum(b), sum(d**2 for d in b)) for b, n in blocks.items()]
    return [sum(row[0] * row[column] for row in each) for column in (1, 2, 3)]


def _fewer_newton_schulz_steps(current_settings: CurrentSettings) -> Setting | None:
    if (steps := current_settings.values.get("ns_steps") or 0) <= FEWER_NEWTON_SCHULZ_STEPS:
        return None
    kept = FEWER_NEWTON_SCHULZ_STEPS / steps
    return Setting({"ns_steps": FEWER_NEWTON_SCHULZ_STEPS}, True, "step", MODEL_SLACK * kept)


def _muon_in_float32(current_settings: CurrentSettings) -> Setting | None:
    """It helps only on a CPU without bfloat16 instructions."""
    return Setting({"dtype": "float32"}, True, "step", needs_trial=True) if "dtype" in current_settings.values else None


def _other_method(current_settings: CurrentSettings) -> Setting | None:
    others = [
        method
        for method in METHODS.get(current_settings.preconditioner or "", ())
        if method != current_settings.values["method"]
    ]
    # Coupled Newton diverges on rank-deficient float32 factors, and only QR is known to be the cheaper method.
    return Setting({"method": others[0]}, True, "refresh", needs_trial=others[0] != "qr") if others else None


def _batching(current_settings: CurrentSettings) -> Setting | None:
    return (
        Setting({"batch_blocks": True}, False, "calls")
        if current_settings.values.get("batch_blocks") is False
        else None
    )


def _foreach(current_settings: CurrentSettings) -> Setting | None:
    if (
        "foreach" not in current_settings.values
        or current_settings.values["foreach"]
        or current_settings.values.get("fused")
    ):
        return None
    return Setting({"foreach": True}, False, "calls")


def _fused(current_settings: CurrentSettings) -> Setting | None:
    if "fused" not in current_settings.values or current_settings.values["fused"]:
        return None
    return Setting(
        {"fused": True} | ({"foreach": False} if current_settings.values.get("foreach") else {}), False, "calls"
    )


_MAKERS: dict[Callable[[CurrentSettings], Setting | None], tuple[Cause, ...]] = {
    _rarer_refresh: ("refresh",),
    _smaller_blocks: ("refresh", "factors", "products"),
    _other_method: ("refresh",),
    _fewer_newton_schulz_steps: ("products",),
    _muon_in_float32: ("products",),
    _batching: ("calls", "copies"),
    _foreach: ("calls",),
    _fused: ("calls", "passes", "copies"),
}
