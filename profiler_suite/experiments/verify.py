"""`analyze --verify`: each remedy that is a setting, measured in turns with the original."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.diagnose.settings import Setting, as_yaml, settings_for
from profiler_suite.experiments.assemble import assemble, knobs_of
from profiler_suite.planner.capacity import fit_together
from profiler_suite.planner.plan import Measurement, Progress, measure
from profiler_suite.results.analysis import OptimizerResult, Trial
from profiler_suite.timing.summary import median_interval, round_times

MIN_USEFUL_SPEEDUP = 1.05


def verify_remedies(original: Measurement, result: OptimizerResult, progress: Progress) -> None:
    trials: dict[str, Trial] = {}
    for finding in result.findings:
        for setting in settings_for(finding.id, knobs_of(original)):
            trial = trials.setdefault(as_yaml(setting.options), _trial(original.job.optimizer, setting))
            trial.findings.append(finding.id)
    if not trials:
        return
    job = original.job
    variants = [replace(job, optimizer=_with_options(job.optimizer, trial.settings)) for trial in trials.values()]
    together = fit_together([job, *variants])
    with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
        baseline, *tried = (Measurement(one, Path(scratch, f"{n}.json")) for n, one in enumerate([job, *variants]))
        measure([baseline, *tried], progress, together, refuse_bad_input=False)
        before = assemble(baseline)[0]
        for trial, measurement in zip(trials.values(), tried, strict=True):
            _fill_in(trial, baseline, before, measurement)
    if not together:
        result.warnings.append("its remedies did not fit in memory together, so they were not measured in turns")
    result.trials = sorted(trials.values(), key=lambda trial: -(trial.speedup or 0))
    for finding in result.findings:
        finding.measured_speedup = next(
            (trial.speedup for trial in result.trials if finding.id in trial.findings), None
        )


def _with_options(spec: OptimizerSpec, options: dict[str, object]) -> OptimizerSpec:
    period = None if "precondition_frequency" in options else spec.period
    return msgspec.structs.replace(spec, options=spec.options | options, period=period)


def _trial(spec: OptimizerSpec, setting: Setting) -> Trial:
    entry = msgspec.to_builtins(_with_options(spec, setting.options))
    lines = "\n    ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items())
    config_lines = f"optimizers:\n  - {lines}"
    return Trial(
        findings=[], settings=setting.options, changes_results=setting.changes_results, config_lines=config_lines
    )


def _fill_in(trial: Trial, baseline: Measurement, before: OptimizerResult, tried: Measurement) -> None:
    after = assemble(tried)[0]
    if not (before.time and before.memory and after.time and after.memory):
        trial.error = after.error or before.error
        return
    rounds = zip(round_times(baseline.turns, baseline.schedule), round_times(tried.turns, tried.schedule), strict=False)
    low, high = median_interval([old / new for old, new in rounds])
    trial.speedup = before.time.amortized_ms / after.time.amortized_ms
    trial.speedup_ci = min(low, trial.speedup), max(high, trial.speedup)
    trial.state_bytes_change = after.memory.state_bytes - before.memory.state_bytes
    if after.memory.peak_bytes is not None and before.memory.peak_bytes is not None:
        trial.peak_bytes_change = after.memory.peak_bytes - before.memory.peak_bytes
    if trial.speedup < MIN_USEFUL_SPEEDUP:
        trial.outcome = "did not help"
    else:
        trial.outcome = "helped" if low > 1 else "inconclusive"
