"""A model's layers, as FSDP wraps them, and the tensors that it holds but does not train."""

import re
from dataclasses import dataclass

ROOT = ""  # stands for the layer of whatever lies outside all layers, such as the embeddings and the head
_NUMBERED_MODULE = re.compile(r"((?:[^.]+\.)*?\d+)\.")


@dataclass(frozen=True)
class FrozenTensor:
    """A parameter without a gradient, or a buffer."""

    name: str
    shape: tuple[int, ...]
    n_bytes: int
    is_buffer: bool = False  # FSDP leaves it whole on every rank


def layer_of(name: str) -> str:
    """The outermost numbered module that holds a tensor, such as `model.layers.3`."""
    return match[1] if (match := _NUMBERED_MODULE.match(name)) else ROOT
