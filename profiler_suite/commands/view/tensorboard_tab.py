"""Our own TensorBoard tab: it lists the runs under the log folder, and renders each from its stored results."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

from profiler_suite.errors import InputError
from profiler_suite.report.assets import asset, script_hash
from profiler_suite.results.store import OURS, POINTS, RESULTS, is_run, load, load_timelines

_RENDERING = threading.Lock()  # matplotlib's settings are global


def find_runs(logdir: Path) -> dict[str, Path]:
    """Return the runs by name, newest first. A request can only pick from these, so it cannot name a path."""
    root = logdir.resolve()
    runs = []
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(OURS)]
        if RESULTS in files and Path(parent, RESULTS).resolve().is_relative_to(root) and is_run(Path(parent)):
            runs.append(Path(parent))
    # A sweep comes before its points.
    runs.sort(key=lambda run: (run.parent.name == POINTS, -(run / RESULTS).stat().st_mtime))
    return {root.name if run == root else run.relative_to(root).as_posix(): run for run in runs}


@functools.lru_cache(maxsize=8)
def _page(run: Path, _changed_ns: int) -> str:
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
        routes = {"/index.js": self._module, "/runs": self._runs, "/report": self._report}
        return {route: Request.application(handler) for route, handler in routes.items()}

    def _module(self, request: Request) -> Any:
        return http_util.Respond(request, asset("tab.js"), "application/javascript")

    def _runs(self, request: Request) -> Any:
        return http_util.Respond(request, list(self._find_runs()), "application/json")

    def _report(self, request: Request) -> Any:
        run = self._find_runs().get(request.args.get("run", ""))
        if run is None:
            return http_util.Respond(request, "There is no such run under the log folder.", "text/plain", code=404)
        try:
            page = _page(run, (run / RESULTS).stat().st_mtime_ns)
        except InputError as error:
            return http_util.Respond(request, str(error), "text/plain", code=422)
        return http_util.Respond(request, page, "text/html", csp_scripts_sha256s=[script_hash()])
