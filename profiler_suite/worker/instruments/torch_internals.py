"""The private names of torch that `run` and the profiling instruments use, and what is lost if one disappears."""

import pkgutil
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

_ABSENT = object()  # None is the value of some names


class Internal(StrEnum):
    """The dotted path of something that torch may drop in any release."""

    BACKWARD_TASK_ID = "torch._C._current_graph_task_id"
    PROFILER_ENABLED = "torch.autograd._profiler_enabled"
    PREPARE_TRACE = "torch.autograd.profiler.profile._prepare_trace"
    ON_PROFILER_START = "torch.autograd.profiler._run_on_profiler_start"
    ANY_PROFILER_ENABLED = "torch.autograd.profiler._is_profiler_enabled"
    STEP_DECORATOR = "torch.optim.Optimizer.profile_hook_step"
    RUN_BACKWARD = "torch.autograd._engine_run_backward"
    NEXT_BATCH = "torch.utils.data.dataloader._BaseDataLoaderIter.__next__"
    AUTOGRAD_NODE_COUNT = "torch.autograd._get_sequence_nr"
    COMPILE_CONTEXT = "torch._dynamo.eval_frame.OptimizeContext"
    COMPILE_COUNTERS = "torch._dynamo.utils.counters"
    SET_FRAME_STRATEGY = "torch._C._dynamo.eval_frame.set_code_exec_strategy"
    FRAME_STRATEGY = "torch._C._dynamo.eval_frame._FrameExecStrategy"
    FRAME_ACTION = "torch._C._dynamo.eval_frame._FrameAction"
    # Without these, `watch` may make compiled code compile once more.
    COMPILED_CODE = "torch._dynamo.convert_frame.input_codes.seen"
    CACHE_ENTRIES = "torch._dynamo.eval_frame._debug_get_cache_entry_list"
    TRACED_MODULE_CALL = "torch._dynamo.variables.nn_module.unpatched_nn_module_call"
    # Without this, `not_compiled` knows only what a trace shows.
    COMPILE_RECORDS = "torch._dynamo.utils.get_compilation_metrics"
    # These only save time or memory.
    MODULE_CALL = "torch.nn.Module._wrapped_call_impl"
    EAGER_MODULE_CALL = "torch.nn.Module._call_impl"
    COMPILED_MODULE_CALL = "torch.nn.Module._compiled_call_impl"
    ENABLE_SCOPES = "torch.autograd._enable_record_function"
    PROFILER_CONFIG = "torch.profiler._ExperimentalConfig"
    START_LEGACY_PROFILER = "torch.autograd._enable_profiler_legacy"
    STOP_LEGACY_PROFILER = "torch.autograd._disable_profiler_legacy"
    SCOPE_KIND = "torch._C._profiler.RecordScope"


# They tell where a profile can start and stop in another's process without crashing it.
SAFE_PROFILING = (
    Internal.BACKWARD_TASK_ID,
    Internal.PROFILER_ENABLED,
    Internal.PREPARE_TRACE,
    Internal.ON_PROFILER_START,
)
FRAME_SKIPPING = (Internal.SET_FRAME_STRATEGY, Internal.FRAME_STRATEGY, Internal.FRAME_ACTION)
_EFFECTS_ON_TIMES = {
    (Internal.ANY_PROFILER_ENABLED,): "iterations under the script's own profiler are timed too",
    (Internal.RUN_BACKWARD,): "the backward pass counts as the rest",
    (Internal.NEXT_BATCH,): "waiting for data counts as the rest",
    (Internal.AUTOGRAD_NODE_COUNT,): "a compiled forward pass counts as the rest",
    (Internal.COMPILE_CONTEXT,): "compiled passes and steps may count as the rest",
    (Internal.COMPILE_COUNTERS,): "recompilations are not counted, and their time stays in the means",
    FRAME_SKIPPING: "compiled code may compile again for our hooks, and count as the wrong part",
}


def find(path: str, default: Any = None) -> Any:
    """Return the object at a dotted path, or `default` if this release of torch has none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def missing(paths: Iterable[Internal]) -> str | None:
    """Return a clause that names the first of these that torch lacks, or None if it has them all."""
    return next((f"this release of torch lacks {path}" for path in paths if find(path, _ABSENT) is _ABSENT), None)


def timing_warnings() -> list[str]:
    """Return a warning for each way in which a missing name changes the times of a training loop."""
    return [f"{cause}, so {effect}" for paths, effect in _EFFECTS_ON_TIMES.items() if (cause := missing(paths))]
