"""Naming the tensor subclass of an optimizer's parameters, which a trace does not record."""

from collections import Counter
from inspect import ismethod
from typing import Any


def subclass_of(optimizer: Any) -> str | None:
    """Return the type of the optimizer's parameters, if it is one that dispatches their ops in Python."""
    groups = getattr(optimizer, "param_groups", None) or ()
    types = Counter(type(param) for group in groups for param in group.get("params", ()))
    return next(
        (kind.__name__ for kind, _ in types.most_common() if ismethod(getattr(kind, "__torch_dispatch__", None))), None
    )
