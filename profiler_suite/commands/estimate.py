"""`estimate`: the cost of optimizers on a model too large to run here."""

from collections.abc import Mapping, Sequence
from typing import Any

from profiler_suite import store, text
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import combinations
from profiler_suite.config.schema import Config
from profiler_suite.diagnose.guards import QUIETEN, is_noisy
from profiler_suite.errors import ConfigError
from profiler_suite.experiments.result import costliest_first
from profiler_suite.experiments.sampling import sample_job, scale_up
from profiler_suite.experiments.variants import make_variants, side_by_side
from profiler_suite.planner.capacity import weight_bytes
from profiler_suite.planner.plan import measure, survey
from profiler_suite.progress import SILENT, Progress
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results.estimate import Estimate

MAX_TOGETHER_BYTES = 1_500_000_000


def run_estimate(
    source: ConfigSource,
    vary: dict[str, list[Any]],
    overrides: Mapping[str, Any],
    only: Sequence[str],
    ranks: int | None,
    destination: Destination,
    progress: Progress = SILENT,
) -> Published[Estimate]:
    config, _ = side_by_side(make_variants(source, combinations(vary), overrides, only))
    with destination.claim(f"{config.name}-estimate") as output:
        return output.publish(_estimate(config, ranks, progress))


def _estimate(config: Config, ranks: int | None, progress: Progress) -> Estimate:
    specs = [spec for spec in config.optimizers if spec.preconditioner]
    if not specs:
        raise ConfigError("estimate works for the built-in preconditioners only; use 'profsuite analyze' for a target")
    progress("loading", "torch")
    surveyed = survey(config, with_ceilings=False)
    jobs = [sample_job(config, spec, surveyed) for spec in specs]
    batch = measure(jobs, progress, limit_bytes=MAX_TOGETHER_BYTES, keep_if_interrupted=True)
    estimates = [scale_up(measurement, surveyed.parameters, ranks) for measurement in batch.measurements]
    result = Estimate(
        created=store.now(),
        optimizers=sorted(estimates, key=costliest_first),
        config=config,
        environment=surveyed.environment,
        parameter_count=sum(parameter.elements for parameter in surveyed.parameters),
        interrupted=batch.interrupted,
    )
    result.notes = [
        f"This is an estimate for this device ({surveyed.environment.device_name}), scaled up from a few blocks "
        "of each shape. State bytes are exact.",
        "It leaves out the forward and backward pass, communication, temporary memory, and the "
        f"{text.size(2 * weight_bytes(surveyed.parameters))} of parameters and gradients.",
        *(f"{text.code(s.name)} is left out: only built-ins can be estimated." for s in config.optimizers if s.target),
    ]
    if noisy := [text.code(one.name) for one in result.optimizers if one.time and is_noisy(one.time)]:
        result.notes.insert(0, f"The machine was too noisy to trust the time of {', '.join(noisy)}. {QUIETEN}")
    if not batch.took_turns and len(specs) > 1:
        result.notes.append("To bound memory, the optimizers ran one after another, so close times may swap places.")
    if surveyed.environment.device != "cpu":
        result.notes.append("Blocks cut from a larger tensor take more launches than the sample's, so it may read low.")
    return result
