"""Our own TensorBoard tab: it lists the runs under the log folder and shows their HTML reports."""

import os
from pathlib import Path
from typing import Any

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

from profiler_suite.report.assets import asset, script_hash
from profiler_suite.store import RESULTS


def find_reports(logdir: Path) -> dict[str, Path]:
    """By run name, newest first. A request can only pick from these, so it cannot name a path."""
    root, found = logdir.resolve(), []
    for folder, _, files in os.walk(root):
        report = Path(folder, "report.html")
        if RESULTS in files and report.is_file() and report.resolve().is_relative_to(root):
            found.append(report)
    found.sort(key=lambda report: -report.stat().st_mtime)
    return {root.name if one.parent == root else one.parent.relative_to(root).as_posix(): one for one in found}


class ProfsuiteTab(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "profsuite"

    def __init__(self, context: Any) -> None:
        self._logdir = context.logdir

    def _reports(self) -> dict[str, Path]:
        return find_reports(Path(self._logdir).expanduser()) if self._logdir else {}

    def is_active(self) -> bool:
        return bool(self._reports())

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="profsuite", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/index.js": self._module, "/runs": self._runs, "/report": self._report}
        return {route: Request.application(handler) for route, handler in routes.items()}

    def _module(self, request: Request) -> Any:
        return http_util.Respond(request, asset("tab.js"), "application/javascript")

    def _runs(self, request: Request) -> Any:
        return http_util.Respond(request, list(self._reports()), "application/json")

    def _report(self, request: Request) -> Any:
        report = self._reports().get(request.args.get("run", ""))
        if report is None:
            return http_util.Respond(request, "There is no such run under the log folder.", "text/plain", code=404)
        # Only this release's script may run, whatever the stored page holds.
        return http_util.Respond(request, report.read_bytes(), "text/html", csp_scripts_sha256s=[script_hash()])
