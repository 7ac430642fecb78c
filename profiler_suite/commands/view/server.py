"""`view`: TensorBoard on 127.0.0.1, until it is interrupted."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from profiler_suite import text
from profiler_suite.commands.output import warn
from profiler_suite.errors import InputError
from profiler_suite.processes import kill_tree
from profiler_suite.results.store import RESULTS

HOST = "127.0.0.1"
START_TIMEOUT_S = 120
MAX_VIEWED_BYTES = 500_000_000


def serve(folder: Path, port: int) -> None:
    """Run TensorBoard on a folder until Ctrl-C."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder; name the one that holds your runs, or run 'profsuite analyze' first"
        )
    if not any(next(folder.rglob(pattern), None) for pattern in (RESULTS, "*.pt.trace.json*", "*tfevents*")):
        raise InputError(
            f"{folder} holds no runs; run 'profsuite analyze', or 'profsuite inspect TRACE --out DIR' first"
        )
    port = _free_port(port)
    # The fast loader is another process, with its own port.
    flags = [f"--logdir={folder.resolve()}", f"--host={HOST}", f"--port={port}", "--load_fast=false"]
    # Otherwise it waits for ever on an event file that --force has deleted.
    flags += ["--reload_multifile=true", "--reload_multifile_inactive_secs=-1"]
    command = [sys.executable, "-P", "-m", "profiler_suite.commands.view.tensorboard_main", *flags]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            if _wait_until_listening(server, port):
                warn(oversized_traces(folder))
                click.echo(f"TensorBoard is at http://{HOST}:{port}/#profsuite (Ctrl-C stops it)")
                server.wait()
            log.seek(0)
            last_line = (log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"])[-1]
            raise InputError(f"TensorBoard stopped: {last_line}; run 'tensorboard --logdir' yourself to see more")
        except KeyboardInterrupt:
            pass  # the usual way to stop
        finally:
            kill_tree(server.pid)
            server.wait()


def oversized_traces(folder: Path) -> list[str]:
    """Return a warning for each trace that the PyTorch Profiler tab would not manage to show."""
    sizes = {path: _unpacked_bytes(path) for path in sorted(folder.rglob("*.pt.trace.json*")) if path.is_file()}
    return [
        f"{path} holds {text.size(n_bytes)}, and the PyTorch Profiler tab's viewer fails above about "
        f"{text.size(MAX_VIEWED_BYTES)}; use the profsuite tab, or record fewer steps"
        for path, n_bytes in sizes.items()
        if n_bytes > MAX_VIEWED_BYTES
    ]


def _unpacked_bytes(path: Path) -> int:
    """Return a file's size once unpacked. gzip ends with that, but counts only up to 4 GiB."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if path.suffix != ".gz":
            return size
        file.seek(-4, os.SEEK_END)
        stated = int.from_bytes(file.read(), "little")
        return stated + (2**32 if stated < size - 1000 else 0)
    return 0


def _free_port(port: int) -> int:
    with socket.socket() as trial:
        if os.name != "nt":  # lets a port be used again at once; on Windows it would share a busy one
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((HOST, port))
        except OSError as error:
            raise InputError(
                f"port {port} is busy or closed ({error.strerror}); pass --port 0 for a free one"
            ) from None
        return int(trial.getsockname()[1])


def _wait_until_listening(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return True
        time.sleep(0.2)
    return False
