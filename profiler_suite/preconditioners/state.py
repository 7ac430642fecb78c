"""Linking the stacks to `optimizer.state`, which holds each block's view of them and which users may change."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.options import METHODS, OPTION_NAMES
from profiler_suite.preconditioners.stacks import BlockedParameter, Stack

_BLOCK = "block_"
_OPTIONAL = (".momentum", ".graft_squares")  # a scheduler may have switched these off


def addresses(state: Mapping[Tensor, Mapping[str, Any]]) -> list[int]:
    """List the state tensors' addresses, which change when one is replaced, removed, or given other `data`."""
    values = [*itertools.chain.from_iterable(entry.values() for entry in state.values())]
    try:
        return list(map(Tensor.data_ptr, values))  # a loop in Python would be a tenth of a step on small tensors
    except TypeError:  # its owner keeps something else there too
        return [value.data_ptr() for value in values if isinstance(value, Tensor)]


def move_into_stacks(state: dict[Tensor, Any], stacks: list[Stack], preconditioner: str) -> set[BlockedParameter]:
    """Copy what `state` holds into the stacks, and point it at them. Return the parameters that start afresh."""
    views: dict[BlockedParameter, dict[str, Tensor]] = defaultdict(dict)
    for stack in stacks:
        for name, stacked in stack.state.items():
            for (blocked, block), view in zip(stack.members, stacked.unbind(), strict=True):
                views[blocked][f"{_BLOCK}{block}.{name}"] = view
    held = {blocked: state.get(blocked.param, {}) for stack in stacks for blocked, _ in stack.members}
    for blocked, saved in held.items():
        if saved and (problem := _mismatch(saved, views.get(blocked, {}))):
            raise ConfigError(
                f"the state {problem}, so it is not that of {preconditioner} on these parameters; "
                "load it into the optimizer that saved it"
            )
    fresh = {blocked for blocked in views if not held[blocked]}
    for blocked, block_views in views.items():
        saved = state.setdefault(blocked.param, {})
        saved.update({key: view.copy_(saved[key]) if saved else view for key, view in block_views.items()})
    return fresh


def _mismatch(saved: Mapping[str, Any], views: dict[str, Tensor]) -> str | None:
    for key, view in views.items():
        if getattr(saved.get(key), "shape", None) != view.shape:
            return f"has no fitting {key}"
    extra = (key for key in map(str, saved) if key.startswith(_BLOCK) and key not in views)
    return next((f"holds {key}" for key in extra if not key.endswith(_OPTIONAL)), None)


def check_origin(state_dict: Mapping[str, Any], preconditioner: str) -> None:
    """Refuse a state_dict whose groups are another optimizer's. `move_into_stacks` checks its tensors."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError("this is not an optimizer's state_dict: it lacks state or param_groups; pass that part alone")
    for group in state_dict["param_groups"]:
        if missing := [name for name in (*OPTION_NAMES, "step") if name not in (*group, "keep_matrices")]:
            problem = f"its groups have no {missing[0]}"
        elif group["method"] not in (METHODS[preconditioner] or (None,)):
            problem = f"its method is {group['method']}"
        elif preconditioner == "adagrad" and group["step"] and not (state_dict["state"] or group["betas"][0]):
            problem = "it has taken steps and kept no state, as sgd does"
        else:
            continue
        raise ConfigError(
            f"the state_dict is not {preconditioner}'s: {problem}; load it into the optimizer that saved it"
        )
