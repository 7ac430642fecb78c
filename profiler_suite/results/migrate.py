"""All that is known about the runs of earlier releases: the fields that they lack, and the files that they wrote.

A migration only fills in what follows from the stored values, and changes none of them. What cannot be worked out
stays null, which reports take to mean unknown. In the first release's runs that is a trial's `same_results`, an
iteration's `other_ms`, the `step` of two traces, `rank_steps` and `rank_clock`.

File names are spelt out here, since they must not follow a later change to those in `store`.
"""

import contextlib
import re
from pathlib import Path

from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.common import Finding
from profiler_suite.results.estimate import Estimate
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep
from profiler_suite.text import unique_slugs

_PLOT_NAME = re.compile(
    r"phases|steps|memory|roofline|times|ratios|pareto|per-rank|cost-\d+|loss-by-(steps|seconds|rate)"
)
# What only our pages and plots hold: the security policy, and the grey of the axes.
_IN_OUR_HTML = b"img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"
_IN_OUR_PLOTS = b"stroke: #7d8590"
_SEARCHED_BYTES = 1_000_000


def upgrade(document: AnyDocument) -> None:
    """Fill in the fields that an earlier release lacked, or kept only in its wording."""
    if isinstance(document, Estimate):
        _add_peaks(document)
    elif isinstance(document, Analysis):
        _mark_outside_optimizer([finding for result in document.optimizers for finding in result.findings])
    elif isinstance(document, Inspection):
        _mark_outside_optimizer([finding for trace in document.traces for finding in trace.findings])


def _add_peaks(estimate: Estimate) -> None:
    """Take a rank's total as the floor of its peak, where only the step was counted."""
    for optimizer in estimate.optimizers:
        if (memory := optimizer.per_rank) and not memory.peak_bytes:
            memory.peak_bytes = memory.accumulating_bytes = memory.total_bytes
            estimate.activations_unknown = "this run counted only the step, so estimate it again"


def _mark_outside_optimizer(findings: list[Finding]) -> None:
    for finding in findings:
        finding.outside_optimizer |= finding.message.startswith("Outside the optimizer, ")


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
