"""Imported by the fork server, so that the seconds of importing torch are paid once.

Nothing here may touch CUDA or start a thread pool: neither survives a fork.
"""

import contextlib
import gc
import importlib
import signal

# Each needs private parts of torch. If one fails here, it fails again in the call that uses it, and only there.
OPTIONAL_MODULES = (
    "torch._dynamo",  # the first optimizer and the first profile import these two
    "torch._inductor.config",
    "profiler_suite.worker.memory.optimizer_memory",  # imported later, these would bind the built-ins of a gate's tree
    "profiler_suite.worker.memory.pass_memory",
    "profiler_suite.worker.replay",
)

signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.disable()
importlib.import_module("profiler_suite.worker.serving")
for module in OPTIONAL_MODULES:
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module(module)
gc.freeze()  # collections and the search for live tensors then skip a million objects
gc.enable()
