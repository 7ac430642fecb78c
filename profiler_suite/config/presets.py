"""The set-ups that people train with, as entries that one name stands for."""

from typing import Any

from profiler_suite.config.schema import ADAMW, HIDDEN, MUON

DEFAULT_REST = "adamw"
SHARED_OPTIONS = ("lr", "weight_decay")  # the `defaults` that mean the same to adamw and muon as to a built-in

# Every part takes steps of AdamW's size, so one learning rate and one weight decay suit them all.
_RATES = {"lr": 1e-3, "weight_decay": 0.01}
_MATRIX_OPTIONS = _RATES | {"precondition_frequency": 10, "max_preconditioner_dim": 1024, "keep_matrices": True}
PRESETS: dict[str, dict[str, Any]] = {
    "adamw": {"target": ADAMW, "options": _RATES},
    "muon": {"target": MUON, "parameters": HIDDEN, "options": _RATES | {"adjust_lr_fn": "match_rms_adamw"}},
    "shampoo": {
        "preconditioner": "root_inverse_shampoo",
        "parameters": HIDDEN,
        "options": _MATRIX_OPTIONS | {"betas": [0.9, 0.95], "epsilon": 1e-12, "grafting": "adam"},
    },
    "soap": {
        "preconditioner": "eigenvalue_corrected_shampoo",
        "parameters": HIDDEN,
        "options": _MATRIX_OPTIONS | {"betas": [0.9, 0.95], "epsilon": 1e-8, "method": "qr"},
    },
}
