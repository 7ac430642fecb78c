"""All that is known about the runs of earlier releases: the fields that they lack, and the files that they wrote.

A migration only adds what follows from the stored values, and changes none of them. What cannot be worked out stays
null, which reports take to mean unknown, as they do for a current run. So it is with the first release's `other_ms`,
since that release did not tell clipping and evaluation from the rest of an iteration.

File names are spelt out here, since they must not follow a later change to those in `store`.
"""

import contextlib
import math
import re
from pathlib import Path

from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis, OptimizerResult
from profiler_suite.results.common import Finding
from profiler_suite.results.comparison import Comparison, StepChange
from profiler_suite.results.estimate import Estimate
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep, SweepRow
from profiler_suite.text import code, percent, unique_slugs

_PLOT_NAME = re.compile(
    r"phases|steps|memory|roofline|times|ratios|pareto|per-rank|cost-\d+|loss-by-(steps|seconds|rate)"
)
# What only our pages and plots hold: the security policy, and the grey of the axes.
_IN_OUR_HTML = b"img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"
_IN_OUR_PLOTS = b"stroke: #7d8590"
_SEARCHED_BYTES = 1_000_000
# The first release's findings that name a bottleneck, and the one that stands in for them.
_BOTTLENECK = re.compile(
    r"refresh_dominates|slow_op|oversized_factor|host_sync|copy_overhead|(dispatch|matmul|memory)_bound|largest_cost"
)


def upgrade(document: AnyDocument) -> None:
    """Fill in the fields that an earlier release lacked, or kept only in its wording."""
    if isinstance(document, Estimate):
        _add_peaks(document)
    elif isinstance(document, Analysis):
        for result in document.optimizers:
            _mark_outside_optimizer(result.findings)
            _add_bottleneck(result)
            _note_expected_results(result)
    elif isinstance(document, Inspection):
        for trace in document.traces:
            _mark_outside_optimizer(trace.findings)
            if (times := trace.training) and not times.sample_steps:  # they were plotted by their positions
                times.sample_steps = list(range(1, len(times.optimizer_samples_ms) + 1))
        _add_basis_of_ranks(document)
    elif isinstance(document, Comparison) and document.verdict is None:
        document.step = document.step or StepChange(name="recording", base_ms=None, new_ms=None)
    elif isinstance(document, Race):
        _add_lines_of_choices(document)
    elif isinstance(document, Sweep) and not any(row.turn_group for row in document.points):
        _note_missing_marks(document)


def upgrade_trace_note(note: object) -> object:
    """Turn the one schedule that the first release noted in its traces into a list of them."""
    if not (isinstance(note, dict) and note.get("schedule")):
        return note
    flags = note.get("refresh")
    kinds = [(0,) if flag else () for flag in flags] if flags and isinstance(flags, list) else None
    return note | {"schedules": [note["schedule"]], "kinds": kinds}


def _add_lines_of_choices(race: Race) -> None:
    """Give each choice its own entry of the race's config lines."""
    entries = re.sub(r"\n# multiply .*", "", race.config_lines).split("\n  - ")[1:]
    for choice, entry in zip(race.choices, entries, strict=False):
        choice.config_lines = choice.config_lines or f"optimizers:\n  - {entry}"


def _add_peaks(estimate: Estimate) -> None:
    """Take a rank's total as the floor of its peak, where only the step was counted."""
    for optimizer in estimate.optimizers:
        if (memory := optimizer.per_rank) and not memory.peak_bytes:
            memory.peak_bytes = memory.accumulating_bytes = memory.total_bytes
            estimate.activations_unknown = "this run counted only the step, so estimate it again"


def _mark_outside_optimizer(findings: list[Finding]) -> None:
    for finding in findings:
        finding.outside_optimizer |= finding.message.startswith("Outside the optimizer, ")


def _add_bottleneck(result: OptimizerResult) -> None:
    """Name the costliest op where no rule found a cause."""
    ids = (finding.id for finding in result.findings if not finding.outside_optimizer)
    if result.ops and result.remainder_ms is None and not any(map(_BOTTLENECK.fullmatch, ids)):
        message = f"Its costliest op is {code(result.ops[0].name)}, with {percent(result.ops[0].share)}."
        result.findings.append(Finding(id="largest_cost", message=message, remedy="Analyze it again for a remedy."))


def _note_expected_results(result: OptimizerResult) -> None:
    for trial in result.trials:
        if trial.same_results is None and not (trial.results_note or trial.error):
            expected = "change" if trial.changes_results else "keep"
            trial.results_note = f"this run did not compare them, but the setting is expected to {expected} them"


def _add_basis_of_ranks(inspection: Inspection) -> None:
    """Each rank was a mean over all its steps, if every rank had some. With a device, the clocks were mixed."""
    traces = {trace.path: trace for trace in inspection.traces}
    ranks = {row.rank: traces[row.path] for row in inspection.ranks if row.path in traces}
    if inspection.rank_steps is None and inspection.slowest_rank in ranks:
        has_steps = all(trace.steps for trace in ranks.values())
        inspection.rank_steps = len(ranks[inspection.slowest_rank].steps) if has_steps else 0
        if not any(trace.device_total_us for trace in ranks.values()):
            inspection.rank_clock = "cpu"


def _note_missing_marks(sweep: Sweep) -> None:
    """Say so if a point lacks its Pareto mark only because a point of another workload beat it."""

    def group(row: SweepRow) -> str:
        settings = "defaults", "optimizers", "tf32"
        return repr([row.optimizer, *(row.values[key] for key in row.values if not key.lower().startswith(settings))])

    costs = [(row.memory.state_bytes, row.time.amortized_ms, row) for row in sweep.points if row.time and row.memory]
    lowest_ms: dict[str, float] = {}
    note = "This run marked only the Pareto points that no point of any workload beats; sweep again for the others."
    for _, ms, row in sorted(costs, key=lambda cost: cost[:2]):
        if ms < lowest_ms.get(group(row), math.inf):
            lowest_ms[group(row)] = ms
            if not row.pareto and note not in sweep.notes:
                sweep.notes.append(note)


def rendered_files(document: AnyDocument, folder: Path) -> set[Path]:
    """Work out which files were rendered for a run that has no manifest. Some of them may not exist.

    Results are often saved among the user's files, so nothing counts without a sign that it is ours.
    """
    if not _holds(folder / "report.html", _IN_OUR_HTML) and not (folder / "timelines.json").exists():
        return set()
    files = {Path("report.md"), Path("report.html"), *_tensorboard_files(document, folder)}
    if isinstance(document, Sweep):
        files.add(Path("sweep.csv"))
    for plot in folder.glob("plots/*.svg"):
        if _PLOT_NAME.fullmatch(plot.stem) and _holds(plot, _IN_OUR_PLOTS):
            files.add(plot.relative_to(folder))
    return files


def _tensorboard_files(document: AnyDocument, folder: Path) -> set[Path]:
    names = []
    if isinstance(document, Analysis | Race):
        names = [spec.name for spec in document.config.optimizers]
    elif isinstance(document, Inspection):
        names = [Path(trace.path).name.split(".json")[0].removesuffix(".trace") for trace in document.traces]
    files = set()
    for slug in unique_slugs(names):
        run = "ranks" if isinstance(document, Inspection) and document.ranks else slug
        files.add(Path("tensorboard", run, f"{slug}.1.pt.trace.json.gz"))
        for subfolder in (run, f"{run}.steps"):
            events = folder.glob(f"tensorboard/{subfolder}/events.out.tfevents.*.profsuite")
            files.update(path.relative_to(folder) for path in events)
    return files


def _holds(path: Path, content: bytes) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe would block
            with path.open("rb") as file:
                return content in file.read(_SEARCHED_BYTES)
    return False
