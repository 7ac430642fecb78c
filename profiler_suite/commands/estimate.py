"""`estimate`: the cost of optimizers on a model too large to run here."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from profiler_suite import store, text
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import checked_vary, combinations
from profiler_suite.config.schema import MUON, Config
from profiler_suite.diagnose.guards import how_to_quieten, is_noisy
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.experiments.result import costliest_first
from profiler_suite.experiments.sampling import choose_sample, sample_job, scale_up, state_only
from profiler_suite.experiments.variants import idle_key_notes, make_variants, side_by_side
from profiler_suite.planner.capacity import weight_bytes
from profiler_suite.planner.pieces import is_known
from profiler_suite.planner.plan import Batch, measure, survey
from profiler_suite.planner.shares import job_for, workload_notes
from profiler_suite.progress import SILENT, Progress
from profiler_suite.protocol import Survey
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results.estimate import Estimate

MAX_RANKS = 1_000_000
MAX_TOGETHER_BYTES = 1_500_000_000
PRICED = "only the built-ins, adamw, muon and splits of them"


def estimate(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    ranks: int | None = None,
    force: bool = False,
) -> Estimate:
    """Price a config's optimizers without allocating its model, and write a run folder.

    `vary` maps dotted keys of optimizer options to the values to compare. `ranks` spreads the blocks over so many.
    """
    if ranks is not None and not (isinstance(ranks, int) and 1 <= ranks <= MAX_RANKS):
        raise InputError(f"ranks must be a whole number from 1 to {MAX_RANKS:,}, not {ranks!r}")
    source, varied = ConfigSource.open(config), checked_vary(vary or {})
    return run_estimate(source, varied, overrides or {}, only, ranks, Destination(out, force)).finished()


def run_estimate(
    source: ConfigSource,
    vary: dict[str, list[Any]],
    overrides: Mapping[str, Any],
    only: Iterable[str],
    ranks: int | None,
    destination: Destination,
    progress: Progress = SILENT,
) -> Published[Estimate]:
    variants = make_variants(source, combinations(vary), overrides, only)
    config, _ = side_by_side(variants)
    with destination.claim(f"{config.name}-estimate") as output:
        result = _estimate(config, ranks, progress)
        result.notes += idle_key_notes(variants)
        return output.publish(result)


def _estimate(config: Config, ranks: int | None, progress: Progress) -> Estimate:
    progress("loading", "torch")
    has_muon = any(entry.target == MUON for spec in config.optimizers for entry in spec.chain())
    surveyed = survey(config, with_ceilings=has_muon)  # its sample is sized by them
    every_job = [job_for(config, spec, surveyed) for spec in config.optimizers]
    jobs = [job for job in every_job if all(map(is_known, job.shares))]
    if not jobs:
        raise ConfigError(f"estimate prices {PRICED}; use 'profsuite analyze' for any other target")
    samples = [(job, choose_sample(job)) for job in jobs]
    timed = [(job, sample) for job, sample in samples if sample]
    batch = Batch([], took_turns=True)
    if timed:
        sample_jobs = [sample_job(job, sample) for job, sample in timed]
        batch = measure(sample_jobs, progress, limit_bytes=MAX_TOGETHER_BYTES, keep_if_interrupted=True)
    estimates = [scale_up(*chosen, one, ranks) for chosen, one in zip(timed, batch.measurements, strict=True)]
    untimed = [state_only(job) for job, sample in samples if sample is None]
    result = Estimate(
        created=store.now(),
        optimizers=sorted(estimates + untimed, key=costliest_first),
        config=config.as_stored(),
        environment=surveyed.environment,
        parameter_count=sum(parameter.elements for parameter in surveyed.parameters),
        interrupted=batch.interrupted,
    )
    left_out = [job.optimizer.name for job in every_job if not any(job is priced for priced in jobs)]
    result.notes = [
        *_doubts(result, [one.name for one in untimed], surveyed, batch),
        f"This is an estimate for this device ({surveyed.environment.device_name}), scaled up from a few blocks "
        "of each shape. State bytes are exact.",
        "It leaves out the forward and backward pass, communication, temporary memory, and the "
        f"{text.size(2 * weight_bytes(surveyed.parameters))} of parameters and gradients.",
        *workload_notes(config, surveyed),
        *(f"{text.code(name)} is left out: `estimate` prices {PRICED}." for name in left_out),
    ]
    if not batch.took_turns and len(timed) > 1:
        result.notes.append("To bound memory, the optimizers ran one after another, so close times may swap places.")
    if surveyed.environment.device != "cpu":
        result.notes.append("Blocks at a wide tensor's edge take more launches than the sample's, so it may read low.")
    return result


def _doubts(result: Estimate, untimed: list[str], surveyed: Survey, batch: Batch) -> list[str]:
    doubts = []
    if noisy := [text.code(one.name) for one in result.optimizers if one.time and is_noisy(one.time)]:
        rounds = max(len(measurement.turns) for measurement in batch.measurements)
        remedy = how_to_quieten(result.config.measure, surveyed.environment.threads, rounds)
        doubts.append(f"The machine was too noisy to trust the time of {', '.join(noisy)}. {remedy}")
    if untimed:
        doubts.append(
            f"The time of {', '.join(map(text.code, untimed))} is unknown: Muon multiplies whole matrices in bfloat16, "
            f"which at this device's {text.number(surveyed.ceilings.matmul_gflops['bfloat16'])} GFLOP/s takes too "
            "long to sample. Estimate it on the device that you train on."
        )
    return doubts
