"""Seeding the random generators that a workload or an optimizer may draw from."""

import random

import numpy as np
import torch


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would take longer than a small model's step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
