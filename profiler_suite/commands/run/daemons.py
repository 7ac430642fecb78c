"""Daemon threads, which Python stops at the script's end. Left to run during our report, they would train on.

Worse, the process aborts if one is inside torch when the interpreter then finalizes.
"""

import threading
import warnings
from collections.abc import Callable

from torch.compiler import is_dynamo_compiling, set_stance
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler_suite.worker.instruments.compiler import never_compiled


def halt_other_threads(may_halt: Callable[[], bool]) -> None:
    """For good, at their next module call or optimizer step, where they hold no lock that the report needs."""
    this_thread, never = threading.get_ident(), threading.Event()

    @never_compiled
    def halt(*_: object) -> None:
        if not is_dynamo_compiling() and threading.get_ident() != this_thread and may_halt():
            never.wait()

    # Compiled code would be compiled again for the new hooks, and would still not call them.
    set_stance("force_eager")
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    register_module_forward_pre_hook(halt)
    register_optimizer_step_pre_hook(halt)
