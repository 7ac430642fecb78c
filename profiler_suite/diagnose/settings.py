"""The remedies that are only a setting. Findings recommend them, and `--verify` measures them."""

from dataclasses import dataclass, field
from typing import Any

from profiler_suite.preconditioners.options import METHODS

RARER_REFRESH = 4
MIN_BLOCK_DIM = 32


@dataclass(frozen=True)
class Knobs:
    """An optimizer's present settings, as far as they are known."""

    values: dict[str, Any] = field(default_factory=dict)
    preconditioner: str | None = None
    longest_axis: int = 0
    part: str | None = None  # whose they are, in a split optimizer
    depth: int = 0  # how many times `rest` leads to its entry


@dataclass(frozen=True)
class Setting:
    options: dict[str, Any]
    changes_results: bool
    needs_trial: bool = False  # it is as likely to harm as to help, so only `--verify` may recommend it


def as_yaml(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {str(value).lower()}" for key, value in options.items())


def settings_for(finding: str, knobs: Knobs) -> list[Setting]:
    makers = {
        "refresh_dominates": (_rarer_refresh, _smaller_blocks, _other_method),
        "oversized_factor": (_smaller_blocks,),
        "matmul_bound": (_smaller_blocks,),
        "dispatch_bound": (_batching, _foreach, _fused),
        "memory_bound": (_fused,),
        "copy_overhead": (_batching, _fused),
    }
    return [setting for make in makers.get(finding, ()) if (setting := make(knobs))]


def _rarer_refresh(knobs: Knobs) -> Setting | None:
    if not (period := knobs.values.get("precondition_frequency")):
        return None
    options = {"precondition_frequency": max(10, RARER_REFRESH * period)}
    if -1 < knobs.values.get("start_preconditioning_step", -1) < options["precondition_frequency"]:
        options["start_preconditioning_step"] = options["precondition_frequency"]
    return Setting(options, True)


def _smaller_blocks(knobs: Knobs) -> Setting | None:
    longest = min(knobs.values.get("max_preconditioner_dim") or 0, knobs.longest_axis)
    if longest <= MIN_BLOCK_DIM or (knobs.preconditioner and not METHODS[knobs.preconditioner]):
        return None
    return Setting({"max_preconditioner_dim": 2 ** ((longest - 1).bit_length() - 1)}, True)


def _other_method(knobs: Knobs) -> Setting | None:
    others = [method for method in METHODS.get(knobs.preconditioner or "", ()) if method != knobs.values["method"]]
    # Coupled Newton diverges on rank-deficient float32 factors, and only QR is known to be the cheaper method.
    return Setting({"method": others[0]}, True, needs_trial=others[0] != "qr") if others else None


def _batching(knobs: Knobs) -> Setting | None:
    return Setting({"batch_blocks": True}, False) if knobs.values.get("batch_blocks") is False else None


def _foreach(knobs: Knobs) -> Setting | None:
    if "foreach" not in knobs.values or knobs.values["foreach"] or knobs.values.get("fused"):
        return None
    return Setting({"foreach": True}, False)


def _fused(knobs: Knobs) -> Setting | None:
    if "fused" not in knobs.values or knobs.values["fused"]:
        return None
    return Setting({"fused": True} | ({"foreach": False} if knobs.values.get("foreach") else {}), False)
