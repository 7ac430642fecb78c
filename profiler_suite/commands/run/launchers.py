"""Ranks that the script starts itself: Lightning's are put under `run` too, and spawned ones get a warning."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import wrapt

from profiler_suite import text
from profiler_suite.commands.run.destination import rank_folder
from profiler_suite.commands.run.patches import Patches
from profiler_suite.commands.run.session import WatchSession
from profiler_suite.processes import kill_tree
from profiler_suite.results import store

LIGHTNING_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
WAIT_AFTER_FAILURE_S = 60
WAIT_AFTER_SIGTERM_S = 15
WAIT_TO_NOTICE_S = 10
NOT_FOLLOWED = (
    "ranks from torch.multiprocessing.spawn, ddp_spawn or ddp_fork are not followed; "
    'use Lightning\'s strategy="ddp", or start the ranks with torchrun'
)


class LaunchedRanks:
    """The ranks that Lightning starts from this process. Each runs under `run`, with these `options`."""

    def __init__(self, session: WatchSession, options: list[str]) -> None:
        self._session = session
        self._options = options
        self._processes: dict[subprocess.Popen[bytes], Path] = {}  # with each one's folder
        self._has_taken_over = threading.Event()
        self._began_s = time.time()
        session.after_end = self._wait
        wrapt.register_post_import_hook(self._warn_of_spawning, "torch.multiprocessing.spawn")
        for package in LIGHTNING_PACKAGES:
            wrapt.register_post_import_hook(self._hook_launcher, f"{package}.strategies.launchers.subprocess_script")

    def _warn_of_spawning(self, module: Any) -> None:
        def warn(init: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
            if self._session.if_never_stepped != NOT_FOLLOWED:
                self._session.if_never_stepped = NOT_FOLLOWED
                _warn(NOT_FOLLOWED)  # now, and not only after the training
            init(*args, **kwargs)

        with contextlib.suppress(AttributeError):
            wrapt.wrap_function_wrapper(module, "ProcessContext.__init__", warn)

    def _hook_launcher(self, module: Any) -> None:
        def launch(start_ranks: Callable[..., None], launcher: Any, args: Any, kwargs: Any) -> None:
            with Patches() as patches:
                try:
                    first = launcher.cluster_environment.node_rank() * launcher.num_processes
                    if (world_size := launcher.num_nodes * launcher.num_processes) > 1:
                        start = functools.partial(self._start, self._session.become_rank(first, world_size), first)
                        patches.set(module, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": start}))
                except Exception as error:
                    _warn(f"only the first rank is followed: {text.one_line(error)}; start the ranks with torchrun")
                start_ranks(*args, **kwargs)

        def kill(send: Callable[[int], None], _: object, args: Any, kwargs: Any) -> None:
            # After Ctrl-C Lightning sends SIGKILL, which would lose the ranks' results. `_wait` sees that they end.
            number = [*args, *kwargs.values()][0]
            send(signal.SIGINT if number == getattr(signal, "SIGKILL", None) else number)

        def kill_all(send: Callable[[], None], *_: object) -> None:
            # A rank has failed. This one fails at its next collective, and can then still store its result.
            if not self._has_taken_over.wait(WAIT_TO_NOTICE_S):
                send()

        for name, wrapper in (
            ("_SubprocessScriptLauncher._call_children_scripts", launch),
            ("_SubprocessScriptLauncher.kill", kill),
            ("_ChildProcessObserver._terminate_all", kill_all),
        ):
            with contextlib.suppress(AttributeError):  # only the Trainer's module has `kill`, and Fabric's the observer
                wrapt.wrap_function_wrapper(module, name, wrapper)

    def _start(self, shared: Path, first: int, command: list[str], env: dict[str, str], **rest: Any) -> Any:
        """Start `python SCRIPT ARGS` or `python -m MODULE ARGS` under `run`. Leave RANK unset, as Lightning does."""
        python, *script = command
        rank = first + int(env["LOCAL_RANK"])
        ours = ["-m", "profiler_suite", "run", *self._options, f"--out={shared}", f"--launched-rank={rank}"]
        process = subprocess.Popen([python, *ours, *script], env=env, **rest)
        self._processes[process] = rank_folder(shared, rank)
        return process

    def take_over(self) -> None:
        """End Lightning's watch over the ranks, which would kill them all while they store if one has failed."""
        self._has_taken_over.set()

    def _wait(self, ending: str | None) -> None:
        """Wait for the ranks to store their results and end. If the script failed here, they have a limited time."""
        if not self._processes:
            return
        self.take_over()
        _disconnect_from([process.pid for process in self._running()])
        try:
            self._wait_for(WAIT_AFTER_FAILURE_S if ending else None)
            for process in self._running():
                process.terminate()
            self._wait_for(WAIT_AFTER_SIGTERM_S)
        finally:
            for process in self._running():
                kill_tree(process.pid)
                process.wait()
        for process, folder in self._processes.items():
            results = folder / store.RESULTS
            if self._session.result and not (results.exists() and results.stat().st_mtime >= self._began_s):
                _warn(f"{folder} holds no result of this run; that rank ended with code {process.returncode}")
        with contextlib.suppress(OSError):
            folder.parent.rmdir()  # only succeeds if no rank stored anything

    def _running(self) -> "list[subprocess.Popen[bytes]]":
        return [process for process in self._processes if process.poll() is None]

    def _wait_for(self, limit_s: float | None) -> None:
        began = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            for process in self._processes:
                process.wait(limit_s and began + limit_s - time.monotonic())


def _disconnect_from(pids: list[int]) -> None:
    """Close our connections to these processes, as our exit would. A rank may be waiting for us in a collective."""
    import psutil

    theirs = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            theirs |= {(link.raddr, link.laddr) for link in psutil.Process(pid).net_connections("tcp")}
    with contextlib.suppress(psutil.Error, OSError):
        for link in psutil.Process().net_connections("tcp"):
            if (link.laddr, link.raddr) in theirs:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(link.fd)) as connection:
                    connection.shutdown(socket.SHUT_RDWR)


def _warn(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        click.echo(text.printable(f"Warning: {message}"), sys.stderr)
