"""Which files a stored run wrote, told from its results. Any other file in its folder is the user's."""

import contextlib
from pathlib import Path

from profiler_suite.errors import InputError
from profiler_suite.report.compose import compose
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep
from profiler_suite.text import unique_slugs


def plot_file(name: str) -> Path:
    return Path(store.PLOTS, f"{name}.svg")


def tensorboard_traces(document: AnyDocument) -> list[Path]:
    """One for each optimizer or trace. Ranks are the workers of one TensorBoard run; any other has its own folder."""
    names: list[str] = []
    if isinstance(document, Analysis | Race):
        names = [spec.name for spec in document.config.optimizers]
    elif isinstance(document, Inspection):
        names = [Path(trace.path).name.split(".json")[0].removesuffix(".trace") for trace in document.traces]
    are_ranks = isinstance(document, Inspection) and document.ranks
    return [
        Path(store.TENSORBOARD, "ranks" if are_ranks else slug, f"{slug}{store.ADAPTED_SUFFIX}")
        for slug in unique_slugs(names)
    ]


def samples_folder(trace: Path) -> Path:
    """Beside the TensorBoard run that holds the trace."""
    return trace.parent.with_name(f"{trace.parent.name}.steps")


def rendered_files(document: AnyDocument, folder: Path) -> set[Path]:
    traces = tensorboard_traces(document)
    runs = {run for trace in traces for run in (trace.parent, samples_folder(trace))}
    return {
        *map(Path, [store.MARKDOWN, store.HTML, *[store.CSV] * isinstance(document, Sweep)]),
        *(plot_file(chart.name) for chart in compose(document).charts()),
        *[plot_file("pareto")] * isinstance(document, Sweep),  # the first release drew it for any sweep
        *traces,
        *(file.relative_to(folder) for run in runs for file in (folder / run).glob(store.EVENTS)),
    }


def run_files(folder: Path) -> set[Path]:
    """Relative to it. None can be told where the results are damaged."""
    with contextlib.suppress(InputError):
        document = store.load(folder)
        return {
            *map(Path, (store.RESULTS, store.TIMELINES, store.PROVENANCE)),
            *store.traces_of(document),
            *rendered_files(document, folder),
            *(point / file for point in store.points_of(document, folder) for file in run_files(folder / point)),
        }
    return set()
