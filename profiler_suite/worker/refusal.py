"""Explaining an optimizer's failure: the tensors that it refuses, and a split entry that avoids them."""

import glob
import re
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from profiler_suite import text
from profiler_suite.config.presets import DEFAULT_REST
from profiler_suite.config.schema import HIDDEN, Receives
from profiler_suite.config.written import as_written
from profiler_suite.config.yaml_text import as_flow
from profiler_suite.errors import ConfigError
from profiler_suite.measure.parameters import LAYER_NUMBER, count_tensors, is_picked, matches
from profiler_suite.measure.protocol import Job, OptimizerAssignment
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.building import build_assignment, takes_matrices_only
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import BuiltWorkload
from profiler_suite.worker.workloads.targets import import_target, signature_of

MAX_TRIED_STEPS = 32
SPARSE_REST = {"target": "torch.optim.SparseAdam"}
_ALLOCATION_FAILED = re.compile(r"allocate memory|not enough memory|std::bad_alloc")
_RECEIVES_BY_ARGUMENT = {"module": "model", "named_params": "named_parameters"} | {
    name: name for name in get_args(Receives)
}


def explain_refusal(job: Job, workload: BuiltWorkload, steps: int, heartbeat: SendHeartbeat) -> str | None:
    """Try each foreign entry on one tensor of each shape, for the `steps` that it took to fail, and suggest a split."""
    if steps > MAX_TRIED_STEPS or job.is_sample:
        return None
    if steps:
        workload.refill()
        workload.forward_backward()
    grads = {name: param.grad for name, param in workload.named.items() if param.grad is not None}
    sparse = {name for name, grad in grads.items() if grad.is_sparse}
    whole = entry = as_written(job.optimizer)
    for assignment in job.assignments:
        errors: dict[object, BaseException | None] = {}
        refused = []
        for parameter in assignment.parameters if assignment.spec.target else ():
            kind = parameter.shape, parameter.dtype, parameter.name in sparse
            if kind not in errors:
                heartbeat(job.config.measure.timeout_s)
                errors[kind] = _error_on(job, replace(assignment, parameters=[parameter]), workload, grads, steps)
            if errors[kind]:
                refused.append(parameter)
        is_sparse = all(parameter.name in sparse for parameter in refused)
        if refused and (patterns := _patterns_without(refused, assignment, is_sparse)) is not None:
            entry["parameters"] = HIDDEN if patterns == [HIDDEN] else patterns
            entry["rest"] = entry.pop("rest", SPARSE_REST if is_sparse else DEFAULT_REST)
            others = f" and {count - 1:,} more" if (count := count_tensors(refused)) > 1 else ""
            cause = text.shorten(text.one_line(next(filter(None, errors.values()))), 200)
            return (
                f"{assignment.spec.target} refuses {refused[0].name} ({text.shape(refused[0].shape)}){others} "
                f"({cause}); split it, with this entry: {as_flow(whole)}"
            )
        entry = entry.get("rest", {})
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_ALLOCATION_FAILED.search(str(error)))


def explain_out_of_memory(error: BaseException, place: str) -> str:
    """Say how much memory a failed allocation asked for. `place` says where, in brackets."""
    in_bytes = re.search(r"allocate (\d+) bytes", str(error))
    with_unit = re.search(r"allocate ([\d.]+ \w+)", str(error))
    size = text.size(int(in_bytes[1])) if in_bytes else with_unit and with_unit[1]
    return (
        f"it ran out of memory{f' asking for {size}' if size else ''}{place}; "
        "shrink the workload, or see what needs the memory with 'profsuite estimate --memory-only'"
    )


def receives_hint(job: Job) -> str | None:
    """Suggest another `receives`, where the name of a target's first argument asks for it."""
    for spec in (assignment.spec for assignment in job.assignments):
        arguments = signature_of(import_target(spec.target)) if spec.target else None
        first = arguments[0].name if arguments else ""
        if (wanted := _RECEIVES_BY_ARGUMENT.get(first, spec.receives)) != spec.receives:
            return f"the first argument of {spec.target} is {first}, so try receives: {wanted}"
    return None


def _error_on(
    job: Job, assignment: OptimizerAssignment, workload: BuiltWorkload, grads: dict[str, Tensor], steps: int
) -> BaseException | None:
    try:
        parts = build_assignment(job, 0, assignment, workload)
        for _ in range(steps):
            for name in assignment.parameters[0].tensor_names():
                workload.named[name].grad = grads[name].clone() if name in grads else None
            for part in parts:
                part.step()
    except ConfigError as error:
        return error.__context__ or error
    except Exception as error:
        return None if is_out_of_memory(error) else error  # a split is not the remedy for that
    return None


def _patterns_without(refused: list[Parameter], assignment: OptimizerAssignment, is_sparse: bool) -> list[str] | None:
    """Return an entry's `parameters` with the refused tensors excluded, or None if that leaves none."""
    spec = assignment.spec
    if spec.parameters is None and takes_matrices_only(spec):  # once it is split, it gets kernels as matrices
        refused = [parameter for parameter in refused if parameter.role != "hidden"]
    names = {parameter.name for parameter in refused}
    if not (accepted := [parameter for parameter in assignment.parameters if parameter.name not in names]):
        return None
    takes_hidden = not is_sparse and any(parameter.role == "hidden" for parameter in accepted)
    patterns = list(spec.patterns or ([HIDDEN] if takes_hidden else []))
    for parameter in refused:
        if is_picked(patterns, parameter):
            exact = glob.escape(parameter.name)
            in_every_layer = LAYER_NUMBER.sub("*", exact)
            patterns.append(
                f"!{exact if any(matches(in_every_layer, other) for other in accepted) else in_every_layer}"
            )
    return patterns
