"""Build each optimizer's `Job` by dividing the parameters among its entries, and word the notes on a workload."""

import math
import re

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import HIDDEN, Config, OptimizerSpec
from profiler_suite.errors import ConfigError
from profiler_suite.measure.block_counts import flattened_matrices
from profiler_suite.measure.parameters import count_tensors, is_picked, matches
from profiler_suite.measure.protocol import Job, OptimizerAssignment, SourceTree, WorkloadInfo
from profiler_suite.results.analysis import Parameter

SHOWN_NAMES = 8


def job_for(config: Config, spec: OptimizerSpec, workload_info: WorkloadInfo, tree: SourceTree | None = None) -> Job:
    if any(entry.receives == "model" for entry in spec.chain()) and workload_info.roles_from != "modules":
        raise ConfigError(
            f"optimizer {spec.name}: receives: model, but shapes and checkpoints have none; "
            "use receives: named_parameters, or a model, target or huggingface workload"
        )
    bare = msgspec.structs.replace(config, optimizers=[])  # a worker is sent its own optimizer only
    return Job(bare, spec, workload_info, divide(spec, workload_info.parameters), tree)


def divide(spec: OptimizerSpec, parameters: list[Parameter]) -> list[OptimizerAssignment]:
    """Assign each entry of the chain its pick of what the earlier ones left. One that is left nothing is dropped."""
    assignments = []
    left = parameters
    for depth, entry in enumerate(spec.chain()):
        if not left:
            break
        place = f"optimizer {spec.name}: {'rest.' * depth}parameters"
        for pattern in entry.patterns:
            # What an earlier entry took may still be excluded here.
            _require_match(place, pattern.removeprefix("!"), parameters if pattern.startswith("!") else left, depth)
        picked = [parameter for parameter in left if is_picked(entry.patterns, parameter)]
        if not picked:
            raise ConfigError(
                f"{place}: the patterns exclude all that they include; the names are like {_examples(left)}"
            )
        assignments.append(OptimizerAssignment(entry, picked))
        left = [parameter for parameter in left if not is_picked(entry.patterns, parameter)]
    return assignments


def _require_match(place: str, pattern: str, parameters: list[Parameter], depth: int) -> None:
    if any(matches(pattern, parameter) for parameter in parameters):
        return
    among = "trainable parameter that is left" if depth else "trainable parameter"
    if pattern == HIDDEN:
        raise ConfigError(
            f"{place}: no {among} is a hidden matrix (not an embedding table or the output head); "
            f"give patterns over names such as {_examples(parameters)}"
        )
    raise ConfigError(f"{place}: {pattern!r} matches no {among}; the names are like {_examples(parameters)}")


def _examples(parameters: list[Parameter]) -> str:
    """List names that differ in more than their numbers, matrices first."""
    by_form: dict[str, str] = {}
    for parameter in sorted(parameters, key=lambda parameter: parameter.role == "other"):
        by_form.setdefault(re.sub(r"\.\d+\.", ".", parameter.name), parameter.name)
    names = list(by_form.values())
    return ", ".join(map(text.shorten, names[:SHOWN_NAMES])) + (", …" if len(names) > SHOWN_NAMES else "")


def workload_notes(config: Config, workload_info: WorkloadInfo) -> list[str]:
    """Return notes on where the workload differs from its source, what `hidden` means, and what is flattened."""
    entries = [entry for spec in config.optimizers for entry in spec.chain()]
    notes = list(workload_info.notes)
    if any(pattern.removeprefix("!") == HIDDEN for entry in entries for pattern in entry.patterns):
        notes.append(_meaning_of_hidden(workload_info))
    return notes + _flattening(config, workload_info)


def _flattening(config: Config, workload_info: WorkloadInfo) -> list[str]:
    by_optimizer = {
        spec.name: [
            matrix for assignment in divide(spec, workload_info.parameters) for matrix in flattened_matrices(assignment)
        ]
        for spec in config.optimizers
    }
    if not (matrices := {matrix.name: matrix for flat in by_optimizer.values() for matrix in flat}):
        return []
    names = [text.code(name) for name, flat in by_optimizer.items() if flat]
    largest = max(matrices.values(), key=lambda matrix: math.prod(matrix.shape))
    count = count_tensors(list(matrices.values()))
    side = math.prod(largest.shape)
    return [
        f"As Distributed Shampoo does, {text.listed(names)} flattened {count:,} small "
        f"{'matrix' if count == 1 else 'matrices'}: {text.code(largest.name)} ({text.shape(largest.shape)}) became a "
        f"vector with a {text.shape((side, side))} factor. To avoid that cost, set `keep_matrices: true`."
    ]


def _meaning_of_hidden(workload_info: WorkloadInfo) -> str:
    if workload_info.roles_from == "shapes":
        return (
            "Bare shapes do not say which is an embedding table or the output head, so every matrix is assumed to be "
            '`hidden`. To leave one out, write `parameters: [hidden, "!shapes.0"]`.'
        )
    exceptions = []
    for role, noun in (("embedding", "embedding table"), ("head", "output head")):
        names = [text.code(parameter.name) for parameter in workload_info.parameters if parameter.role == role]
        if names:
            exceptions.append(f"the {noun}{'s' if len(names) > 1 else ''} {text.listed(names)}")
    basis = "the model's modules" if workload_info.roles_from == "modules" else "well-known names"
    if not exceptions:
        return f"Going by {basis}, there is no embedding table or output head to train, so every matrix is `hidden`."
    has_head = any(parameter.role == "head" for parameter in workload_info.parameters)
    no_head = "" if has_head else " There is no separate output head to train."
    return f"Going by {basis}, `hidden` is every matrix except {', and '.join(exceptions)}.{no_head}"
