"""The keywords that an optimizer can be built with, which are the only ones that advice may name."""

import inspect
from typing import Any

from profiler_suite.preconditioners.optimizer import BlockedOptimizer


def keywords_of(optimizer: Any, builder: Any = None) -> dict[str, Any]:
    """Return each keyword with its default. `**kwargs` are followed from `builder` to the class and its bases."""
    if isinstance(optimizer, BlockedOptimizer) and builder is None:
        return dict(optimizer.defaults)
    constructors = [vars(cls)["__init__"] for cls in type(optimizer).__mro__[:-1] if "__init__" in vars(cls)]
    keywords: dict[str, Any] = {}
    for function in filter(None, [builder, *constructors]):
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            break
        named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
        keywords = {each.name: each.default for each in named} | keywords
        if all(each.kind != each.VAR_KEYWORD for each in parameters):
            break
    return keywords
