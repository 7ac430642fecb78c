"""Replacing attributes in somebody else's process, so that they can be put back."""

import contextlib
from typing import Any

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """Replaced attributes, which `close` puts back."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_restore, owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)


def _restore(owner: Any, name: str, ours: Any, earlier: Any) -> None:
    if vars(owner).get(name) is not ours:
        return  # someone has wrapped it since, and ours now just passes through
    if earlier is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, earlier)
