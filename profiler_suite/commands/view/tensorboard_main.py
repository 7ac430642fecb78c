"""TensorBoard as `view` runs it: three of its pages get scripts of ours, which `scripts/` holds."""

import re
import sys
from typing import Any

from werkzeug.wrappers import Request, Response

# For each page, the patterns to replace. A page that no longer has one is served as it is.
_EDITS: dict[str, dict[bytes, bytes]] = {
    "/": {rb'(?=<script src="index\.js)': b'<script src="data/plugin/profsuite/dashboards.js"></script>'},
    "/data/plugin/pytorch_profiler/index.html": {
        rb"https://www\.gstatic\.com/charts/loader\.js": b"../profsuite/charts.js",
        # Under another name, so that Google's script cannot mix with ours if it arrives late.
        rb"\bgoogle\.(?=charts\.|visualization\.)": b"profsuite.",
    },
    "/data/plugin/pytorch_profiler/trace_embedding.html": {
        rb'https://[^"]+/webcomponents\.min\.js': b"../profsuite/web_components.js"
    },
}


def with_our_scripts(app: Any) -> Any:
    """Wrap TensorBoard's WSGI application."""

    def edited(environ: dict[str, Any], start_response: Any) -> Any:
        if not (edits := _EDITS.get(Request(environ).path)):
            return app(environ, start_response)
        response = Response.from_app(app, environ | {"HTTP_ACCEPT_ENCODING": "identity"})
        for pattern, replacement in edits.items():
            response.data = re.sub(pattern, replacement, response.data)
        return response(environ, start_response)

    return edited


def main() -> None:
    # Imported here, since the profiler plugin imports this module again in a new process for each trace.
    from tensorboard import default, main_lib, program

    def server(app: Any, flags: Any) -> Any:
        return program.create_port_scanning_werkzeug_server(with_our_scripts(app), flags)

    main_lib.global_init()
    tensorboard = program.TensorBoard(default.get_plugins(), server_class=server)
    tensorboard.configure(sys.argv)
    sys.exit(tensorboard.main())


if __name__ == "__main__":
    main()
