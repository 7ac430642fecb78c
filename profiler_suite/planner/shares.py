"""Dividing a workload's parameters among an optimizer's entries."""

from profiler_suite.config.schema import Config, OptimizerSpec
from profiler_suite.protocol import Job, Share, Survey, Tree


def job_for(config: Config, spec: OptimizerSpec, survey: Survey, tree: Tree | None = None) -> Job:
    return Job(config, spec, survey, [Share(spec, survey.parameters)], tree)
