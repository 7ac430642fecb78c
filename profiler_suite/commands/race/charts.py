"""A race's plots. An optimizer has the same colour in each."""

from collections.abc import Callable

from profiler_suite.report.blocks import Chart, Series
from profiler_suite.report.sections.tables import MAX_SERIES
from profiler_suite.results.race import Race, Racer, RaceTrial

SHOWN_SHARE = 0.3  # of the way from the lowest loss up to the initial one


def race_charts(run: Race) -> list[Chart]:
    racers = [racer for racer in run.optimizers if run.trials_of(racer.name, "tune")][:MAX_SERIES]
    return [
        _against(run, racers, "steps", lambda racer: 1.0),
        _against(run, racers, "seconds", lambda racer: racer.iteration_ms and racer.iteration_ms / 1000),
        _against_rate(run, racers),
    ]


def _drawn_finals(run: Race, racer: Racer) -> list[RaceTrial]:
    trials = run.trials_of(racer.name, "final")
    drawn = [
        one for one in trials if one.plan.validate_every and one.plan.scale == racer.scale and one.loss is not None
    ]
    return sorted(drawn, key=lambda trial: trial.plan.steps)


def _drawn_target(run: Race) -> float | None:
    seeds = {trial.plan.seed for trial in run.trials if trial.plan.validate_every and trial.plan.stage == "final"}
    return next((loss for seed, loss in run.targets if seed in seeds), None)


def drawn_trial(run: Race, racer: Racer) -> RaceTrial | None:
    """On the first seed, the shortest run that reached the target, or else the longest."""
    trials = _drawn_finals(run, racer)
    target = _drawn_target(run)
    return next((one for one in trials if target is not None and one.score <= target), trials[-1] if trials else None)


def _against(run: Race, racers: list[Racer], unit: str, per_step: Callable[[Racer], float | None]) -> Chart:
    series = []
    for racer in racers:
        trial = drawn_trial(run, racer)
        scale = per_step(racer) or 0
        curve = trial.validation_losses if trial and scale else []
        ends = _drawn_finals(run, racer) if scale else []
        series += [
            Series(racer.name, [step * scale for step, _ in curve], [loss for _, loss in curve]),
            Series("", [one.plan.steps * scale for one in ends], [one.score for one in ends], "dots", racer.name),
        ]
    if (target := _drawn_target(run)) is not None and (reach := [x for one in series for x in one.x]):
        series.append(Series("target", [0, max(reach)], [target, target], "guide"))
    title = f"Loss against {unit}, on the first seed; each dot ends a cooled run"
    return _chart(run, f"loss-by-{unit}", title, unit, series, linear_x=True)


def _against_rate(run: Race, racers: list[Racer]) -> Chart:
    series = []
    for racer in racers:
        tried = [trial for trial in run.trials_of(racer.name, "tune") if trial.loss is not None]
        rate = racer.configured_lr if racer.tuned or run.interrupted else None
        points = sorted((rate * trial.plan.scale, trial.score) for trial in tried) if rate else []
        label = racer.name if rate else f"{racer.name} (untuned)"
        series.append(Series(label, [x for x, _ in points], [y for _, y in points], "marked"))
    title = f"Loss after {run.config.race.steps:,} steps against learning rate, on the tuning seed"
    return _chart(run, "loss-by-rate", title, "learning rate", series)


def _chart(run: Race, name: str, title: str, x_label: str, series: list[Series], linear_x: bool = False) -> Chart:
    """The first steps, and a rate that nearly diverged, would flatten what matters."""
    losses = [loss for one in series for loss in one.y]
    if not losses:
        return Chart(name, title, x_label, "", [])
    low = min(losses)
    bests = [min(one.y) for one in series if one.y]
    ceiling = low + SHOWN_SHARE * ((run.initial_loss or 0) - low)
    high = min(max(losses), max(ceiling, *(loss for loss in bests if loss < (run.initial_loss or 0)), low))
    margin = 0.06 * (high - low) or 0.06 * abs(low) or 1
    y_label = "validation loss" if run.has_validation_loss else "loss on new batches"
    return Chart(name, title, x_label, y_label, series, linear_x, linear_y=(low - margin, high + margin))
