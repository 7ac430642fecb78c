"""Our own TensorBoard tab: it lists the runs under the log folder, and renders each from its stored results."""

import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import Any

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

from profiler_suite.errors import InputError
from profiler_suite.files import real
from profiler_suite.report.assets import script_hash
from profiler_suite.results.store import MANIFEST, OURS, POINTS, RESULTS, is_run, load, load_timelines

_SCRIPTS = Path(__file__).with_name("scripts")
_RENDERING = threading.Lock()  # matplotlib's settings are global


def find_runs(logdir: Path) -> dict[str, Path]:
    """Return the runs by name, newest first. A request can only pick from these, so it cannot name a path."""
    root = logdir.resolve()
    runs = []
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(OURS)]
        run = Path(parent)
        # The manifest shows a run to be ours even when its results are damaged.
        if (MANIFEST in files or (RESULTS in files and is_run(run))) and real(run / RESULTS).is_relative_to(root):
            runs.append(run)
    # A sweep comes before its points.
    runs.sort(key=lambda run: (run.parent.name == POINTS, -_changed_ns(run)))
    return {root.name if run == root else run.relative_to(root).as_posix(): run for run in runs}


def _changed_ns(run: Path) -> int:
    with contextlib.suppress(OSError):
        return (run / RESULTS).stat().st_mtime_ns
    return 0


@functools.lru_cache(maxsize=8)
def _page(run: Path, _version: int) -> str:
    """Render a run's page anew: the stored one has another release's script, which TensorBoard would not let run."""
    from profiler_suite.report.html import render_html
    from profiler_suite.report.presentation import compose

    document = load(run)
    with _RENDERING:
        return render_html(compose(document, load_timelines(run)), created=document.created, folder=str(run))


class ProfsuiteTab(base_plugin.TBPlugin):  # type: ignore[misc]
    """The plugin, which TensorBoard finds by its entry point."""

    plugin_name = "profsuite"

    def __init__(self, context: Any) -> None:
        self._logdir = context.logdir

    def _find_runs(self) -> dict[str, Path]:
        return find_runs(Path(self._logdir).expanduser()) if self._logdir else {}

    def is_active(self) -> bool:
        return bool(self._find_runs())

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="profsuite", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Any] = {"/runs": self._runs, "/version": self._version, "/report": self._report}
        routes |= {f"/{path.name}": functools.partial(_script, path) for path in _SCRIPTS.glob("*.js")}
        return {route: Request.application(handler) for route, handler in routes.items()}

    def _runs(self, request: Request) -> Any:
        return http_util.Respond(request, list(self._find_runs()), "application/json")

    def _version(self, request: Request) -> Any:
        """Answer with a text that changes when the run is replaced."""
        run = self._find_runs().get(request.args.get("run", ""))
        return http_util.Respond(request, str(run and _changed_ns(run)), "text/plain")

    def _report(self, request: Request) -> Any:
        run = self._find_runs().get(request.args.get("run", ""))
        if run is None:
            return http_util.Respond(request, "there is no such run under the log folder", "text/plain", code=404)
        try:
            page = _page(run, _changed_ns(run))
        except InputError as error:
            return http_util.Respond(request, str(error), "text/plain", code=422)
        except Exception as error:  # TensorBoard would answer with a bare "Internal Server Error"
            problem = f"{type(error).__name__}: {error}; run 'profsuite report' on it to see more"
            return http_util.Respond(request, problem, "text/plain", code=500)
        return http_util.Respond(request, page, "text/html", csp_scripts_sha256s=[script_hash()])


def _script(path: Path, request: Request) -> Any:
    return http_util.Respond(request, path.read_text(encoding="utf-8"), "application/javascript")
