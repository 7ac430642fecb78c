"""`sweep`: one small run for each combination of values. A finished point is its own folder, so a sweep resumes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from profiler_suite import store
from profiler_suite.commands.analyze import measure_config
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import combinations
from profiler_suite.config.schema import Config
from profiler_suite.diagnose.findings import BOTTLENECK_IDS
from profiler_suite.diagnose.scaling import mark_pareto_front, trends
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.planner.plan import Progress, no_progress, part_of
from profiler_suite.report.publish import publish
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.sweep import Sweep, SweepRow
from profiler_suite.store import RunFolder


def sweep(
    source: ConfigSource,
    vary: dict[str, list[Any]],
    overrides: Mapping[str, Any],
    only: Iterable[str],
    out: str | os.PathLike[str] | None,
    force: bool = False,
    progress: Progress = no_progress,
) -> tuple[Sweep, Path]:
    grid = combinations(vary)
    configs = [_resolve(source, {**overrides, **values}, only) for values in grid]
    valid = [config for config in configs if isinstance(config, Config)]
    if not valid:
        raise next(error for error in configs if isinstance(error, ConfigError))
    result = Sweep(created=store.now(), config=valid[0], vary=vary, interrupted=True)
    out = out or (None if force else _unfinished(result))
    with RunFolder(
        out, f"{valid[0].name}-sweep", force, resume=out is not None and _holds(Path(out), result)
    ) as folder:
        if force:
            folder.clear()
        store.save(result, folder.path)
        refusals = []
        try:
            for index, (values, config) in enumerate(zip(grid, configs, strict=True)):
                run = f"{store.POINTS}/{index:03d}"
                own_part = part_of(progress, index, len(grid), f"point {index + 1} of {len(grid)}: ")
                try:
                    earlier = _finished(config, folder.path / run)
                    result.reused_points += earlier is not None
                    result.points += _rows(values, earlier or _measure_point(config, folder.path / run, own_part), run)
                except ConfigError as error:
                    refusals.append(error)
                    names = [spec.name for spec in valid[0].optimizers]
                    result.points += [
                        SweepRow(values=values, optimizer=n, status="failed", error=str(error)) for n in names
                    ]
            result.interrupted = False
        except KeyboardInterrupt:
            pass
        if len(refusals) == len(grid):
            folder.clear()
            raise refusals[0]
        mark_pareto_front(result.points)
        result.trends = trends(result.points, vary)
        publish(result, folder.path)
    return result, folder.path


def _resolve(source: ConfigSource, overrides: dict[str, Any], only: Iterable[str]) -> Config | ConfigError:
    try:
        return source.resolve(overrides, only)
    except ConfigError as error:
        return error


def _stored(folder: Path) -> Any:
    try:
        return store.load(folder)
    except InputError:
        return None


def _same(stored: object, wanted: object) -> bool:
    return msgspec.json.encode(stored) == msgspec.json.encode(wanted)


def _holds(folder: Path, wanted: Sweep) -> bool:
    stored = _stored(folder)
    return isinstance(stored, Sweep) and _same((stored.config, stored.vary), (wanted.config, wanted.vary))


def _unfinished(wanted: Sweep) -> Path | None:
    folders = sorted(Path("traces").glob("*-sweep-*"), reverse=True)
    return next((folder for folder in folders if _holds(folder, wanted) and _stored(folder).interrupted), None)


def _finished(config: Config | ConfigError, path: Path) -> Analysis | None:
    stored = _stored(path)
    if not isinstance(stored, Analysis) or isinstance(config, ConfigError) or not _same(stored.config, config):
        return None
    return None if any(optimizer.status == "failed" for optimizer in stored.optimizers) else stored


def _measure_point(config: Config | ConfigError, path: Path, progress: Progress) -> Analysis:
    if isinstance(config, ConfigError):
        raise config
    with RunFolder(path, "", force=True) as folder:
        analysis, timelines = measure_config(config, folder, False, progress)
        if analysis.interrupted:
            raise KeyboardInterrupt
        store.save_timelines(timelines, path)
        store.save(analysis, path)
    return analysis


def _rows(values: dict[str, Any], analysis: Analysis, run: str) -> list[SweepRow]:
    order = [spec.name for spec in analysis.config.optimizers]
    return [
        SweepRow(
            values=values,
            optimizer=result.name,
            status=result.status,
            error=result.error,
            time=result.time,
            memory=result.memory,
            bottleneck=next((finding.id for finding in result.findings if finding.id in BOTTLENECK_IDS), None),
            run=run,
        )
        for result in sorted(analysis.optimizers, key=lambda result: order.index(result.name))
    ]
