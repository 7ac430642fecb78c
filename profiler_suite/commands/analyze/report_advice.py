"""What `--verify` measured of each remedy, and the config lines of those that helped."""

from profiler_suite import text
from profiler_suite.analysis.findings.settings import as_yaml
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Block, Cell, Code, Name, Paragraph, Row
from profiler_suite.report.sections.tables import NONE, results_cell, results_phrase
from profiler_suite.results.analysis import Analysis, RemedyTrial

SCREEN_TRIALS = 6


def advice_blocks(run: Analysis, is_brief: bool = False) -> list[Block]:
    """List the trials, each optimizer's best first. A brief list keeps only the best of many, and one to paste."""
    trials = [(result.name, trial) for result in run.optimizers for trial in result.trials]
    if is_brief and len(trials) > SCREEN_TRIALS:
        trials = [(result.name, trial) for result in run.optimizers for trial in result.trials[:1]]
    columns = ["Optimizer", "Setting", "Outcome", "Speedup", "Interval", "State", "Peak", "Results"]
    table = blocks.Table(
        "",
        columns,
        [_row(name, trial) for name, trial in trials],
        expendable=("Peak", "State", "Interval"),
        only_if={"Optimizer": len(run.optimizers) > 1},
    )
    advice: list[Block] = [table]
    for name, trial in trials:
        if trial.error:
            advice.append(
                Paragraph(f"{text.code(name)} with {text.code(as_yaml(trial.settings))} failed: {trial.error}")
            )
    helped = [(name, trial) for name, trial in trials if trial.outcome == "helped"]
    for name, trial in helped[: len(run.optimizers) == 1] if is_brief else helped:
        advice.append(Code(trial.config_lines, [name], list(trial.settings)))
        if not is_brief and (phrase := results_phrase(trial)):
            advice.append(Paragraph(f"With these lines, {phrase}."))
    return advice


def _row(name: str, trial: RemedyTrial) -> Row:
    return [
        Name(name),
        Name(as_yaml(trial.settings) + (f" ({trial.part})" if trial.part else "")),
        trial.outcome,
        Cell(text.times(trial.speedup), trial.speedup),
        " to ".join(map(text.times, trial.speedup_ci)) if trial.speedup_ci else NONE,
        _size_change(trial.state_bytes_change),
        _size_change(trial.peak_bytes_change),
        results_cell(trial),
    ]


def _size_change(n_bytes: int | None) -> Cell:
    return Cell(("+" if n_bytes and n_bytes > 0 else "") + text.size(n_bytes), n_bytes)
