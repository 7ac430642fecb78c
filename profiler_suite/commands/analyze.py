"""`analyze`: time, profile, rank and diagnose each optimizer of a config."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from profiler_suite import store
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError
from profiler_suite.experiments.assemble import assemble, costliest_first
from profiler_suite.experiments.verify import verify_remedies
from profiler_suite.planner.capacity import fit_together
from profiler_suite.planner.plan import Measurement, Progress, interruptible, measure, no_progress, part_of, survey
from profiler_suite.planner.worker_process import start_fork_server
from profiler_suite.protocol import Job
from profiler_suite.report.publish import load_writers, publish
from profiler_suite.results.analysis import Analysis
from profiler_suite.store import RunFolder, Timelines
from profiler_suite.text import unique_slugs


def analyze(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    verify: bool = False,
    force: bool = False,
) -> Analysis:
    """Measure a config, given as a file or a mapping, and write its run folder.

    `overrides` maps dotted keys to values. An optimizer that fails has that status in the result; nothing is raised.
    """
    resolved = ConfigSource.open(config).resolve(overrides, [only] if isinstance(only, str) else only)
    analysis = analyze_into(resolved, out, verify, force)[0]
    if analysis.interrupted:
        raise KeyboardInterrupt
    return analysis


def analyze_into(
    config: Config, out: str | os.PathLike[str] | None, verify: bool, force: bool, progress: Progress = no_progress
) -> tuple[Analysis, Path]:
    with RunFolder(out, config.name, force) as folder:
        progress("loading torch", 0)
        start_fork_server()
        load_writers()  # while the server imports torch
        analysis, timelines = measure_config(config, folder, verify, progress)
        progress("writing the report", 1)
        publish(analysis, folder.path, timelines)
    return analysis, folder.path


def measure_config(config: Config, folder: RunFolder, verify: bool, progress: Progress) -> tuple[Analysis, Timelines]:
    machine = survey(config)
    slugs = unique_slugs(spec.name for spec in config.optimizers)
    measurements = [
        Measurement(Job(config, spec, machine), folder.path / store.CHROME / f"{slug}.trace.json")
        for spec, slug in zip(config.optimizers, slugs, strict=True)
    ]
    analysis = Analysis(
        created=store.now(),
        optimizers=[],
        config=config,
        environment=machine.environment,
        parameters=machine.parameters,
        ceilings=machine.ceilings,
        took_turns=fit_together([measurement.job for measurement in measurements]),
    )
    stages = 2 if verify else 1
    with interruptible(measurements, analysis):
        measure(measurements, part_of(progress, 0, stages), analysis.took_turns, on_accepted=folder.clear)
    assembled = [assemble(measurement, folder.path) for measurement in measurements]
    results = [result for result, _ in assembled]
    analysis.optimizers = sorted(results, key=costliest_first)
    if verify and not analysis.interrupted:
        with contextlib.suppress(InputError):  # in case verifying is killed; `publish` deals with a full disk
            store.save(analysis, folder.path)
        with interruptible(measurements, analysis):
            for index, (measurement, result) in enumerate(zip(measurements, results, strict=True)):
                verify_remedies(measurement, result, part_of(part_of(progress, 1, 2), index, len(results), "verify: "))
    return analysis, {result.name: timelines for result, timelines in assembled}
