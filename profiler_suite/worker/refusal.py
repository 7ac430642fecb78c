"""After an optimizer has failed: whether it refuses only some tensors, and the entry that keeps those from it."""

import glob
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from profiler_suite import text
from profiler_suite.config.presets import DEFAULT_REST
from profiler_suite.config.schema import HIDDEN, OptimizerSpec
from profiler_suite.config.written import as_written
from profiler_suite.config.yaml_text import as_flow
from profiler_suite.errors import ConfigError
from profiler_suite.measure.protocol import Job, OptimizerAssignment
from profiler_suite.measure.selection import is_picked, matches
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.building import build_share, takes_matrices_only
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import Workload
from profiler_suite.worker.workloads.targets import import_target, signature_of

MAX_TRIED_STEPS = 32
SPARSE_REST = {"target": "torch.optim.SparseAdam"}
_RECEIVES_BY_ARGUMENT = {
    "params": "params",
    "model": "model",
    "module": "model",
    "named_params": "named_parameters",
    "named_parameters": "named_parameters",
}


def explain_refusal(job: Job, workload: Workload, steps: int, heartbeat: SendHeartbeat) -> str | None:
    """Tries each foreign entry on one tensor of each shape, for the `steps` that it took to fail."""
    if steps > MAX_TRIED_STEPS or job.is_sample:
        return None
    grads = _gradients(workload) if steps else {}
    for depth, share in enumerate(job.assignments):
        if share.spec.target is None:
            continue
        outcomes: dict[object, Exception | None] = {}
        refused: list[tuple[Parameter, Exception]] = []
        for parameter in share.parameters:
            kind = parameter.shape, parameter.dtype, _is_sparse(parameter, grads)
            if kind not in outcomes:
                heartbeat(job.config.measure.timeout_s)
                outcomes[kind] = _try(job, replace(share, parameters=[parameter]), workload, grads, steps)
            if error := outcomes[kind]:
                refused.append((parameter, error))
        if refused and (entry := _split_entry(job.optimizer, depth, share, [one for one, _ in refused], grads)):
            (first, error) = refused[0]
            others = sum(one.count for one, _ in refused) - 1
            return (
                f"{share.spec.target} refuses {first.name} ({text.shape(first.shape)})"
                f"{f' and {others:,} more' if others else ''} ({text.shorten(text.one_line(error), 200)}); "
                f"split it, with this entry: {as_flow(entry)}"
            )
    return None


def receives_hint(job: Job) -> str | None:
    """Where the name of a target's first argument asks for something other than what it was given."""
    for spec in (share.spec for share in job.assignments):
        arguments = signature_of(import_target(spec.target)) if spec.target else None
        first = arguments[0].name if arguments else ""
        if (wanted := _RECEIVES_BY_ARGUMENT.get(first, spec.receives)) != spec.receives:
            return f"the first argument of {spec.target} is {first}, so try receives: {wanted}"
    return None


def _gradients(workload: Workload) -> dict[str, Tensor | None]:
    workload.refill()
    workload.forward_backward()
    return {name: param.grad for name, param in workload.named.items()}


def _is_sparse(parameter: Parameter, grads: dict[str, Tensor | None]) -> bool:
    return bool(getattr(grads.get(parameter.name), "is_sparse", False))


def _try(
    job: Job, share: OptimizerAssignment, workload: Workload, grads: dict[str, Tensor | None], steps: int
) -> Exception | None:
    try:
        parts = build_share(job, 0, share, workload)
        for _ in range(steps):
            for name in share.parameters[0].tensor_names():
                workload.named[name].grad = None if (grad := grads[name]) is None else grad.clone()
            for part in parts:
                part.step()
    except (torch.OutOfMemoryError, MemoryError):  # a split is not the remedy for that
        return None
    except Exception as error:
        return (
            error.__context__ if isinstance(error, ConfigError) and isinstance(error.__context__, Exception) else error
        )
    return None


def _split_entry(
    optimizer: OptimizerSpec,
    depth: int,
    share: OptimizerAssignment,
    refused: list[Parameter],
    grads: dict[str, Tensor | None],
) -> dict[str, Any] | None:
    """The optimizer's whole entry, with the one at `depth` kept from the refused tensors. None if it takes none."""
    spec = share.spec
    is_sparse = all(_is_sparse(parameter, grads) for parameter in refused)
    if spec.parameters is None and takes_matrices_only(spec):  # once it is split, it gets kernels as matrices
        refused = [parameter for parameter in refused if parameter.role != "hidden"]
    names = {parameter.name for parameter in refused}
    accepted = [parameter for parameter in share.parameters if parameter.name not in names]
    if not accepted:
        return None
    takes_hidden = not is_sparse and any(parameter.role == "hidden" for parameter in accepted)
    patterns = spec.patterns or [HIDDEN] * takes_hidden
    for parameter in refused:
        if is_picked(patterns, parameter):
            patterns = [*patterns, f"!{_pattern_for(parameter, accepted)}"]
    whole = entry = as_written(optimizer)
    for _ in range(depth):
        entry = entry["rest"]
    entry["parameters"] = HIDDEN if patterns == [HIDDEN] else patterns
    entry["rest"] = entry.pop("rest", SPARSE_REST if is_sparse else DEFAULT_REST)
    return dict(whole)


def _pattern_for(parameter: Parameter, accepted: list[Parameter]) -> str:
    """The same tensor in every layer, unless that would take an accepted one too."""
    exact = glob.escape(parameter.name)
    in_every_layer = re.sub(r"(?<=\.)\d+(?=\.)", "*", exact)
    return exact if any(matches(in_every_layer, other) for other in accepted) else in_every_layer
