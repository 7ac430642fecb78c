"""A worker's end of the pipe: calls come in, and replies and signs of life go out."""

import pickle
import pkgutil
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from profiler_suite.measure.protocol import SETUP_TIMEOUT_S, BadInput, Heartbeat, SourceTree
from profiler_suite.text import one_line
from profiler_suite.worker.calls import WorkerSession
from profiler_suite.worker.instruments.device import release_cached_memory


class _HeartbeatSender:
    """Sends heartbeats, but rarely, since each wakes the command while a step is being timed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.last: float | None = None

    def __call__(self, limit_s: float | None) -> None:
        if limit_s is None:
            self._connection.send(Heartbeat(SETUP_TIMEOUT_S))
            self.last = None
        elif self.last is None or time.monotonic() - self.last > limit_s / 10:
            self._connection.send(Heartbeat(limit_s))
            self.last = time.monotonic()


def _unpickle(message: bytes) -> Any:
    try:
        return pickle.loads(message)
    except Exception as error:
        raise BadInput(
            f"an object in the config cannot be rebuilt in a worker process ({one_line(error)}); "
            "make its module importable, or define it in the notebook or script itself"
        ) from None


def serve(connection: Connection, tree: SourceTree | None) -> None:
    """Run the command's calls on one session, until the pipe closes."""
    session = WorkerSession(heartbeat := _HeartbeatSender(connection))
    session.enter(tree)
    while True:
        message = connection.recv_bytes()
        heartbeat.last = None
        try:
            function, args, kwargs = _unpickle(message)
            del message  # it may hold a whole model
            reply = pkgutil.resolve_name(function)(session, *args, **kwargs)
            if session.stepper:
                release_cached_memory(session.stepper.device)
        except BaseException as error:  # users' code may call sys.exit
            reply = session.failure(error)
        sys.stderr.flush()
        connection.send(reply)
