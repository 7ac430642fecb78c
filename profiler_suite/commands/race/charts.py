"""A race's plots. An optimizer has the same colour in each."""

from profiler_suite.report.blocks import Chart, Series
from profiler_suite.report.sections.tables import MAX_SERIES
from profiler_suite.results.race import Race, Racer, RaceTrial

SHOWN_SHARE = 0.3  # of the way from the lowest loss up to the initial one


def race_charts(run: Race) -> list[Chart]:
    optimizers = [optimizer for optimizer in run.optimizers if run.trials_of(optimizer.name, "tune")][:MAX_SERIES]
    return [_against(run, optimizers, "steps"), _against(run, optimizers, "seconds"), _against_rate(run, optimizers)]


def _drawn_finals(run: Race, optimizer: Racer) -> list[RaceTrial]:
    """Return the finished final trials on the first seed, the shortest first."""
    finished = (trial for trial in run.trials_of(optimizer.name, "final") if trial.loss is not None)
    drawn = (trial for trial in finished if trial.plan.validate_every and trial.plan.scale == optimizer.scale)
    return sorted(drawn, key=lambda trial: trial.plan.steps)


def _drawn_target(run: Race) -> float | None:
    seeds = {trial.plan.seed for trial in run.trials if trial.plan.validate_every and trial.plan.stage == "final"}
    return next((loss for seed, loss in run.targets if seed in seeds), None)


def drawn_trial(run: Race, optimizer: Racer) -> RaceTrial | None:
    """Return the shortest trial on the first seed that reached the target, or else the longest."""
    trials = _drawn_finals(run, optimizer)
    target = _drawn_target(run)
    reached = (trial for trial in trials if target is not None and trial.score <= target)
    return next(reached, trials[-1] if trials else None)


def _against(run: Race, optimizers: list[Racer], unit: str) -> Chart:
    series = []
    for optimizer in optimizers:
        trial = drawn_trial(run, optimizer)
        scale = 1.0 if unit == "steps" else (optimizer.iteration_ms or 0) / 1000
        curve = trial.validation_losses if trial and scale else []
        ends = _drawn_finals(run, optimizer) if scale else []
        series += [
            Series(optimizer.name, [step * scale for step, _ in curve], [loss for _, loss in curve]),
            Series("", [end.plan.steps * scale for end in ends], [end.score for end in ends], "dots", optimizer.name),
        ]
    if (target := _drawn_target(run)) is not None and (reach := [x for line in series for x in line.x]):
        series.append(Series("target", [0, max(reach)], [target, target], "guide"))
    title = f"Loss against {unit}, on the first seed; each dot ends a cooled run"
    return _chart(run, f"loss-by-{unit}", title, unit, series, linear_x=True)


def _against_rate(run: Race, optimizers: list[Racer]) -> Chart:
    series = []
    for optimizer in optimizers:
        tried = [trial for trial in run.trials_of(optimizer.name, "tune") if trial.loss is not None]
        rate = optimizer.configured_lr if optimizer.tuned or run.interrupted else None
        points = sorted((rate * trial.plan.scale, trial.score) for trial in tried) if rate else []
        label = optimizer.name if rate else f"{optimizer.name} (untuned)"
        series.append(Series(label, [x for x, _ in points], [y for _, y in points], "marked"))
    title = f"Loss after {run.config.race.steps:,} steps against learning rate, on the tuning seed"
    return _chart(run, "loss-by-rate", title, "learning rate", series)


def _chart(run: Race, name: str, title: str, x_label: str, series: list[Series], linear_x: bool = False) -> Chart:
    """Return a chart without the highest losses: the first steps, or a rate that nearly diverged, would flatten it."""
    losses = [loss for line in series for loss in line.y]
    if not losses:
        return Chart(name, title, x_label, "", [])
    low = min(losses)
    bests = [min(line.y) for line in series if line.y]
    ceiling = low + SHOWN_SHARE * ((run.initial_loss or 0) - low)
    high = min(max(losses), max(ceiling, *(loss for loss in bests if loss < (run.initial_loss or 0)), low))
    margin = 0.06 * (high - low) or 0.06 * abs(low) or 1
    y_label = "validation loss" if run.has_validation_loss else "loss on new batches"
    return Chart(name, title, x_label, y_label, series, linear_x, linear_y=(low - margin, high + margin))
