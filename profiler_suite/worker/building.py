"""From a job's entries to the optimizers that step its workload."""

import importlib
from typing import Any

from torch import Tensor

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.optimizer import BlockedOptimizer
from profiler_suite.protocol import Job
from profiler_suite.worker.parts import BuiltInPart, ForeignPart, Part
from profiler_suite.workloads.targets import call_target
from profiler_suite.workloads.workload import Workload


class _OnBlocks(BlockedOptimizer):
    """For `estimate`, whose parameters are blocks already: a 4×1 block must not become a vector."""

    merges_axes = False


def build_parts(job: Job, workload: Workload) -> list[Part]:
    parts: list[Part] = []
    for position, share in enumerate(job.shares):
        spec = share.spec
        params = [workload.named[name] for parameter in share.parameters for name in parameter.tensor_names()]
        if options := spec.built_in_options():
            parts.append(BuiltInPart(spec.name, position, spec, _built_in(spec, params, job), options))
        else:
            parts.append(ForeignPart(spec.name, position, spec, _foreign(spec, params)))
    return parts


def _built_in(spec: OptimizerSpec, params: list[Tensor], job: Job) -> Any:
    assert spec.preconditioner is not None
    if job.parameters_are_blocks:
        return _OnBlocks(spec.preconditioner, params, spec.options)
    # Looked up now, since a gate may have put another tree's preconditioners in place.
    module = importlib.import_module("profiler_suite.preconditioners.optimizer")
    return module.build_optimizer(spec.preconditioner, params, **spec.options)


def _foreign(spec: OptimizerSpec, params: list[Tensor]) -> Any:
    assert spec.target is not None
    optimizer = call_target(spec.target, params, options=spec.options)
    if not callable(getattr(optimizer, "step", None)):
        raise ConfigError(f"{spec.target} returned {type(optimizer).__name__}; it must return an optimizer")
    return optimizer
