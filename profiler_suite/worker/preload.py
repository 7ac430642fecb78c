"""Imported by the fork server, so that the seconds of importing torch are paid once.

Nothing here may touch CUDA or start a thread pool: neither survives a fork.
"""

import contextlib
import gc
import importlib
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.disable()
importlib.import_module("profiler_suite.worker.serving")
for private_module in ("torch._dynamo", "torch._inductor.config"):  # the first optimizer and profile import them
    with contextlib.suppress(ImportError):
        importlib.import_module(private_module)
gc.freeze()  # collections and the search for live tensors then skip a million objects
gc.enable()
