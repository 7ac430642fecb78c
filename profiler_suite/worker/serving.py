"""A worker's end of the pipe: calls come in, and replies and signs of life go out."""

import contextlib
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from profiler_suite.measure.protocol import SETUP_TIMEOUT_S, BadInput, Heartbeat, SourceTree, Stuck
from profiler_suite.text import one_line
from profiler_suite.worker.calls import WorkerSession
from profiler_suite.worker.instruments.device import release_cached_memory
from profiler_suite.worker.rank_group import RankGroup
from profiler_suite.worker.stack_places import where_in


class _Sender:
    """Sends replies and heartbeats. Those are rare, since each wakes the command while a step is being timed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sent = threading.Condition()
        self._limit_s: float | None = None
        self.last: float | None = None

    def send(self, message: object) -> None:
        with self._sent:
            self._connection.send(message)
            self._limit_s = message.limit_s if isinstance(message, Heartbeat) else None
            self._sent.notify()

    def heartbeat(self, limit_s: float | None) -> None:
        if limit_s is None:
            self.send(Heartbeat(SETUP_TIMEOUT_S))
            self.last = None
        elif self.last is None or time.monotonic() - self.last > limit_s / 10:
            self.send(Heartbeat(limit_s))
            self.last = time.monotonic()

    def report_hangs(self, ranks: RankGroup) -> None:
        """Say where this rank is whenever a heartbeat is overdue. That tells which of the stopped ranks hangs."""
        with self._sent, contextlib.suppress(OSError):
            while True:
                if not self._sent.wait(self._limit_s):
                    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
                    self._connection.send(Stuck(ranks.progress(), where_in(frames)))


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
    sender = _Sender(connection)
    session = WorkerSession(sender.heartbeat)
    session.on_joining = lambda ranks: threading.Thread(target=sender.report_hangs, args=[ranks], daemon=True).start()
    session.enter(tree)
    while True:
        message = connection.recv_bytes()
        sender.last = None
        try:
            function, args, kwargs = _unpickle(message)
            del message  # it may hold a whole model
            reply = pkgutil.resolve_name(function)(session, *args, **kwargs)
            if session.stepper:
                release_cached_memory(session.stepper.device)
        except BaseException as error:  # users' code may call sys.exit
            reply = session.failure(error)
        sys.stderr.flush()
        sender.send(reply)
