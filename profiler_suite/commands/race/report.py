"""How the result of `race` is shown: its report, its flat rows, and its loss curves in TensorBoard."""

import math
from collections import Counter
from collections.abc import Iterator

from profiler_suite import text
from profiler_suite.analysis.ratios import is_too_wide
from profiler_suite.commands.race.schedule import FALLBACK_VALIDATION_BATCHES, MAX_MULTIPLE
from profiler_suite.config.overrides import describe_values
from profiler_suite.config.schema import PYTHON_PROSE
from profiler_suite.report.blocks import Block, Cell, Chart, Code, Name, Paragraph, Report, Row, Section, Series, Table
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File, Presentation, Record, Rendering, fields, flat, interval_fields
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.tables import (
    NONE,
    busy_answer,
    count_cell,
    ratio_cell,
    ratio_interval,
    sentence,
    time_cell,
)
from profiler_suite.results.race import BestSetting, OptimizerRace, Race, RaceTrial
from profiler_suite.results.store import Timelines
from profiler_suite.text import label, unique_slugs

ALIKE = 0.1
SHOWN_SHARE = 0.3  # of the way from the lowest loss up to the initial one
CAVEAT = (
    "A small race does not predict a large one. Gains over AdamW tend to shrink as models grow, and the optimizer's "
    "share of an iteration changes with the batch and the device."
)
NO_VALIDATION_LOSS = (
    "The workload has no validation loss, so the race used its training loss, as the mean of "
    f"{FALLBACK_VALIDATION_BATCHES} more calls in evaluation mode. "
    "That rewards memorizing; return a validation loss function too."
)


def race_report(run: Race, _: Timelines) -> Report:
    optimizers = sorted(run.optimizers, key=lambda optimizer: optimizer.seconds_to_target or float("inf"))
    base = next(
        (optimizer for optimizer in optimizers if optimizer.name == run.baseline), OptimizerRace(name=run.baseline)
    )
    others = [optimizer for optimizer in optimizers if optimizer is not base]
    points = [
        _sentence(run, optimizer, base) for optimizer in [*others, base] if not run.interrupted or optimizer.error
    ]
    points += [
        sentence(f"{text.code(optimizer.name)}: {warning}")
        for optimizer in optimizers
        for warning in optimizer.warnings
    ]
    if not run.has_validation_loss:
        points.append(NO_VALIDATION_LOSS)
    if run.reused_trials:
        points.append(f"{text.plural(run.reused_trials, 'trial')} came from an earlier call; --force runs all anew.")
    sections = [
        Section("Time to the target", [] if run.interrupted else [_table(optimizers)]),
        Section("Plots", _charts(run)),
        Section("Break-even", _break_even(run, others, base)),
        Section("Tuning", [_tuning_table(run, optimizers), *_method(run)]),
        Section("Environment", [tables.environment_table(run.environment)]),
        Section("To use it", _to_paste(run)),
    ]
    answer, tone = _answer(run, others, base)
    return Report(f"Race: {text.code(run.config.name)}", answer, [*points, *run.notes, CAVEAT], sections, tone)


def _answer(run: Race, others: list[OptimizerRace], base: OptimizerRace) -> tuple[str, str]:
    """Return the answer and its tone."""
    baseline = text.code(run.baseline)
    if run.interrupted:
        trials = text.plural(len(run.trials), "trial")
        return f"The race was interrupted after {trials}; run the same command again to resume it.", "unsure"
    if run.findings:
        return busy_answer(run.findings[0], "There is no verdict, but the same --out keeps the trials."), "unsure"
    if base.verdict == "failed":
        return f"There is no result, since the baseline, {baseline}, failed.", "bad"
    if faster := [optimizer for optimizer in others if optimizer.verdict == "faster"]:
        names = text.listed([text.code(optimizer.name) for optimizer in faster])
        verb = "reach" if faster[1:] else "reaches"
        return f"On this workload, {names} {verb} the loss of a tuned {baseline} sooner than it does.", "good"
    if not others:
        return f"Only the baseline, {baseline}, raced.", "neutral"
    if any(optimizer.verdict == "inconclusive" for optimizer in others):
        return f"On this workload, nothing is clearly faster than a tuned {baseline}.", "unsure"
    tone = "bad" if any(optimizer.verdict == "failed" for optimizer in others) else "neutral"
    return f"On this workload, nothing reaches the loss of a tuned {baseline} sooner than it does.", tone


def _sentence(run: Race, optimizer: OptimizerRace, base: OptimizerRace) -> str:
    name = text.code(optimizer.name)
    loss = f"{text.code(base.name)}'s loss"
    if optimizer.verdict == "failed":
        return sentence(f"{name} failed: {optimizer.error}")
    if base.verdict == "failed":
        return f"{name} had no target to reach."
    name += "" if optimizer.tuned else ", untuned since it has no rate to set,"
    if optimizer is base:
        target = _loss(run.target_loss)
        length = text.plural(round(base.steps_to_target or 0), "step")
        return f"{name} is the baseline: it reaches {target} in {length} and {_seconds(base.seconds_to_target).text}."
    if not (
        optimizer.speedup
        and optimizer.steps_to_target
        and optimizer.iteration_ms
        and base.steps_to_target
        and base.iteration_ms
    ):
        return f"{name} does not reach {loss}{_how_far(run, optimizer, base)}."
    steps = optimizer.steps_to_target / base.steps_to_target
    time = optimizer.iteration_ms / base.iteration_ms
    outcome = _outcome(optimizer, optimizer.speedup)
    return f"{name} reaches {loss} in {steps:.2f}× the steps, at {time:.2f}× the time a step: {outcome}."


def _how_far(run: Race, optimizer: OptimizerRace, base: OptimizerRace) -> str:
    if not optimizer.steps_by_seed:
        return ""
    most = MAX_MULTIPLE * run.config.race.steps
    missed = optimizer.steps_by_seed.count(None)
    how_far = f" in {most:,} steps"
    if any(optimizer.steps_by_seed):
        how_far += f" on {missed} of {len(optimizer.steps_by_seed)} seeds"
    if optimizer.iteration_ms and most * optimizer.iteration_ms / 1000 < (base.seconds_to_target or 0):
        how_far += ", which still take less time than the baseline's; make it the baseline"
    return how_far


def _outcome(optimizer: OptimizerRace, speedup: float) -> str:
    if optimizer.speedup_ci is None:
        if len(optimizer.steps_by_seed) > 1:
            return f"inconclusive, at {speedup:.2f}× the speed, for the reason below"
        return f"{speedup:.2f}× the speed, which one seed cannot confirm; raise `race.seeds`"
    low, high = optimizer.speedup_ci
    if missed := optimizer.steps_by_seed.count(None):
        outcome = "slower" if optimizer.verdict == "slower" else "inconclusive"
        return f"{outcome}, and it missed the target on {missed} of {len(optimizer.steps_by_seed)} seeds"
    if optimizer.verdict == "faster":
        return f"{speedup:.2f}× faster ({ratio_interval(low, high)})"
    if optimizer.verdict == "slower":
        return f"{1 / speedup:.2f}× slower ({ratio_interval(1 / high, 1 / low)})"
    if is_too_wide(low, high):
        return "inconclusive, since its runs or times differ too much; raise `race.seeds`, and stop other work"
    return f"inconclusive, at {speedup:.2f}× the speed ({ratio_interval(low, high)})"


def _loss(value: float | None) -> str:
    return text.UNKNOWN if value is None else f"{value:.4g}"


def _seconds(seconds: float | None) -> Cell:
    return time_cell(None if seconds is None else 1000 * seconds)


def _rate(optimizer: OptimizerRace) -> Cell:
    if not optimizer.steps_by_seed:
        return Cell(NONE)
    return Cell(f"{optimizer.lr:g}", optimizer.lr) if optimizer.tuned else Cell("untuned")


def _table(optimizers: list[OptimizerRace]) -> Table:
    rows: list[Row] = [
        [
            Name(optimizer.name),
            optimizer.verdict,
            _rate(optimizer),
            count_cell(round(optimizer.steps_to_target)) if optimizer.steps_to_target else NONE,
            time_cell(optimizer.iteration_ms),
            _seconds(optimizer.seconds_to_target),
            ratio_cell(optimizer.speedup),
            ratio_interval(*optimizer.speedup_ci) if optimizer.speedup_ci and optimizer.verdict != "baseline" else NONE,
        ]
        for optimizer in optimizers
    ]
    columns = ["Optimizer", "Verdict", "Rate", "Steps", "Iteration", "Time", "Speedup", "95% interval"]
    return Table("", columns, rows, expendable=("Rate", "Iteration"))


def _break_even(run: Race, others: list[OptimizerRace], base: OptimizerRace) -> list[Block]:
    rows: list[Row] = [
        [
            Name(optimizer.name),
            time_cell(optimizer.step_ms),
            _wins_when(optimizer, optimizer.steps_to_target / base.steps_to_target),
            _cost(optimizer),
            ratio_cell(optimizer.largest_cost.speedup_without if optimizer.largest_cost else None),
            ratio_cell(base.steps_to_target / optimizer.steps_to_target),
        ]
        for optimizer in others
        if optimizer.speedup and optimizer.steps_to_target and base.steps_to_target
    ]
    title = (
        f"Forward and backward take {text.duration(run.forward_backward_ms)} here, and {text.code(base.name)}'s step "
        f"{text.duration(base.step_ms)}. These figures hold if the steps to the target stay as they are"
    )
    columns = ["Optimizer", "Step", "Wins if the passes take", "Largest cost", "Speedup without it", "With long passes"]
    return [Table(title, columns, rows, expendable=("With long passes", "Step"))]


def _wins_when(optimizer: OptimizerRace, steps_ratio: float) -> str:
    if math.isclose(steps_ratio, 1, rel_tol=ALIKE) and optimizer.verdict == "inconclusive":
        return "too close to say"
    if optimizer.break_even_ms is None:
        return "any time" if (optimizer.speedup or 0) > 1 else "never"
    return f"{'over' if steps_ratio < 1 else 'under'} {text.duration(optimizer.break_even_ms)}"


def _cost(optimizer: OptimizerRace) -> str:
    if (cost := optimizer.largest_cost) is None:
        return text.UNKNOWN
    what = {"phase": f"the {cost.name} phase", "op": text.code(cost.name), "outside": "time outside any op"}[cost.kind]
    return f"{what}, {text.duration(cost.ms)}"


def _tuning_table(run: Race, optimizers: list[OptimizerRace]) -> Table:
    def row(optimizer: OptimizerRace) -> Row:
        tuning = run.trials_of(optimizer.name, "tune")
        lost = Counter(trial.outcome for trial in tuning if trial.outcome != "finished")
        best = min((trial.loss for trial in tuning if trial.loss is not None), default=None)
        return [
            Name(optimizer.name),
            count_cell(len(run.trials_of(optimizer.name, "scout"))),
            count_cell(len(tuning)),
            ", ".join(f"{count} {outcome}" for outcome, count in lost.items()) or NONE,
            Cell(NONE if best is None else _loss(best), best),
            ", ".join("missed" if steps is None else f"{steps:.0f}" for steps in optimizer.steps_by_seed) or NONE,
            _seconds(optimizer.tuning_s or None),
            time_cell(optimizer.startup_ms or None),
        ]

    columns = ["Optimizer", "Short trials", "Full trials", "Lost", "Best loss", "Steps by seed", "Tuning", "Compiling"]
    return Table("Tuning and compiling are not part of the time to the target", columns, list(map(row, optimizers)))


def _method(run: Race) -> list[Block]:
    rules = run.config.race
    source = run.config.workload.text
    paragraphs = [
        "Every optimizer got the same seeds, schedule and search for its learning rate. The target is the "
        f"tuned baseline's loss after {rules.steps:,} steps, on each of {text.plural(rules.seeds, 'fresh seed')}, and "
        "only runs that have cooled down are compared. The time is the steps times an iteration timed in turns."
    ]
    if run.text and source:
        name = "the prose that ships with Python" if source == PYTHON_PROSE else text.code(source)
        name = f"the start of {name}" if run.text.is_cut else name
        paragraphs.append(
            f"The text is {name}: {text.size(run.text.bytes)}, with a tenth held "
            f"out. Its SHA-256 begins with `{run.text.sha256[:16]}`."
        )
    return [Paragraph(paragraph) for paragraph in paragraphs]


def _to_paste(run: Race) -> list[Block]:
    remarks = [remark for choice in run.choices for remark in _remarks(run, choice)]
    return [*map(Paragraph, remarks), Code(run.config_lines)] if run.choices else []


def _remarks(run: Race, choice: BestSetting) -> list[str]:
    remarks = []
    entry = text.code(choice.entry)
    values = {optimizer.name: text.code(describe_values(optimizer.values)) for optimizer in run.optimizers}
    if choice.is_varied:
        ties = text.listed([values.get(name, name) for name in choice.ties_with])
        caveat = f", but the race cannot tell that from {ties}" if ties else ""
        remarks.append(f"{entry} gets there soonest with {values.get(choice.optimizer)}{caveat}.")
    if choice.rate_scale:
        remarks.append(f"No option sets all the rates of {entry}; multiply each group's by {choice.rate_scale:.3g}.")
    return remarks


def _charts(run: Race) -> list[Block]:
    """Return the plots. An optimizer has the same colour in each."""
    drawn = [optimizer for optimizer in run.optimizers if run.trials_of(optimizer.name, "tune")][: tables.MAX_SERIES]
    return [_against(run, drawn, "steps"), _against(run, drawn, "seconds"), _against_rate(run, drawn)]


def _drawn_finals(run: Race, optimizer: OptimizerRace) -> list[RaceTrial]:
    """Return the finished final trials on the first seed, the shortest first."""
    finished = (trial for trial in run.trials_of(optimizer.name, "final") if trial.loss is not None)
    drawn = (trial for trial in finished if trial.plan.validate_every and trial.plan.scale == optimizer.scale)
    return sorted(drawn, key=lambda trial: trial.plan.steps)


def _drawn_target(run: Race) -> float | None:
    seeds = {trial.plan.seed for trial in run.trials if trial.plan.validate_every and trial.plan.stage == "final"}
    return next((loss for seed, loss in run.targets if seed in seeds), None)


def _drawn_trial(run: Race, optimizer: OptimizerRace) -> RaceTrial | None:
    """Return the shortest trial on the first seed that reached the target, or else the longest."""
    trials = _drawn_finals(run, optimizer)
    target = _drawn_target(run)
    reached = (trial for trial in trials if target is not None and trial.score <= target)
    return next(reached, trials[-1] if trials else None)


def _against(run: Race, optimizers: list[OptimizerRace], unit: str) -> Chart:
    series = []
    for optimizer in optimizers:
        trial = _drawn_trial(run, optimizer)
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


def _against_rate(run: Race, optimizers: list[OptimizerRace]) -> Chart:
    series = []
    for optimizer in optimizers:
        tried = [trial for trial in run.trials_of(optimizer.name, "tune") if trial.loss is not None]
        rate = optimizer.configured_lr if optimizer.tuned or run.interrupted else None
        points = sorted((rate * trial.plan.scale, trial.score) for trial in tried) if rate else []
        name = optimizer.name if rate else f"{optimizer.name} (untuned)"
        series.append(Series(name, [x for x, _ in points], [y for _, y in points], "marked"))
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


def _records(run: Race) -> list[Record]:
    return [
        fields(optimizer, "name", "verdict", "lr", "steps_to_target", "iteration_ms", "seconds_to_target", "speedup")
        | interval_fields(optimizer.speedup_ci, "speedup_low", "speedup_high")
        | {key: flat(optimizer.values.get(key)) for key in run.vary}
        | {"error": optimizer.error}
        for optimizer in run.optimizers
    ]


def _extra_files(run: Race, rendering: Rendering) -> Iterator[File]:
    from profiler_suite.report.tensorboard_files import events_file, summary_scalars

    markdown = render_markdown(rendering.report, with_plots=False)
    optimizers = {optimizer.name: optimizer for optimizer in run.optimizers}
    names = [spec.name for spec in run.config.optimizers]
    for name, slug in zip(names, unique_slugs(names), strict=True):
        if (optimizer := optimizers.get(name)) is None or (trial := _drawn_trial(run, optimizer)) is None:
            continue
        settings = {"optimizer": name, "config": run.config.name} | ({"lr": optimizer.lr} if optimizer.lr else {})
        settings |= {key: label(value) for key, value in optimizer.values.items()}
        scalars = summary_scalars(optimizer, "steps_to_target", "seconds_to_target", "speedup")
        scalars += [("loss/training", step, loss) for step, loss in trial.training_losses]
        scalars += [("loss/validation", step, loss) for step, loss in trial.validation_losses]
        trial_id = f"{run.config.name}/{name}/{run.created}"
        yield events_file(slug, scalars, markdown, settings, trial_id, step_s=(optimizer.iteration_ms or 0) / 1000)
        markdown = ""  # only the first run holds the report


PRESENTATION = Presentation(race_report, _records, _extra_files)
