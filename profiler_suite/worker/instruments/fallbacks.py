"""Asking torch.compile which functions it gave up on, and so runs eagerly."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from profiler_suite.analysis.events.compiled_calls import Fallback
from profiler_suite.worker.instruments.optimizer_code import code_of, location_in
from profiler_suite.worker.instruments.torch_internals import Internal, find

_LIMIT = re.compile(r"exceeding the (\w+) cache size limit(?: \(currently set to (\d+))?")
_STACK_FRAME = re.compile(r"Line: (\d+), Name: (.*), Filename: (.*)")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_TORCH = Path(torch.__file__).parent
_STEP_WRAPPER = "wrapper", str(_TORCH / "optim/optimizer.py")
# torch skips these by itself. It raises other errors, unless it is told to suppress them.
_UNSUPPORTED = "Unsupported", "UserError"


def compile_fallbacks(optimizer_classes: Iterable[type], folder: Path) -> list[Fallback]:
    """Return the fallbacks among torch's records of its latest compilations. Files are named relative to `folder`."""
    if "torch._dynamo" not in sys.modules:
        return []
    classes = {base for cls in optimizer_classes for base in cls.__mro__}
    steps = [code for cls in classes if (code := code_of(vars(cls).get("step")))]
    try:
        return list(_fallbacks(find(Internal.COMPILE_RECORDS, list)(), steps, folder))
    except (AttributeError, TypeError):  # the records have other fields in this release
        return []


def _fallbacks(records: list[Any], steps: list[CodeType], folder: Path) -> Iterator[Fallback]:
    # The record of a limit names no function, so that comes from an earlier one with the same frame's number.
    latest: dict[str, Any] = {}
    for record in records:
        frame = str(record.compile_id).partition("/")[0]
        if record.co_name:
            latest[frame] = record
        if not record.fail_type or not (named := latest.get(frame)):
            continue
        function = _RESUMED.sub(r"\1", named.co_name)
        place = named.co_filename, named.co_firstlineno
        in_step = _is_in_step(named, steps)
        reason = record.fail_reason or ""
        if limit := _LIMIT.search(reason):
            differed = re.sub(r"^[\d/]+: |\s+#.*", "", (record.recompile_reason or "").partition("\n")[0])
            count = int(limit[2]) if limit[2] else None
            yield Fallback("limit", function, location_in(folder, *place), differed, in_step, limit[1], count)
        elif not record.fail_type.endswith(_UNSUPPORTED) and not reason.startswith(_UNSUPPORTED):
            words = " ".join(reason.strip().split("\n\n")[0].split())
            yield Fallback("error", function, location_in(folder, *place), words, in_step)
        elif not Path(named.co_filename).is_relative_to(_TORCH):  # its wrappers are skipped by design
            if record.fail_user_frame_filename == named.co_filename:
                place = named.co_filename, record.fail_user_frame_lineno
            yield Fallback("unsupported", function, location_in(folder, *place), reason.partition("\n")[0], in_step)


def _is_in_step(record: Any, steps: list[CodeType]) -> bool:
    """Tell whether a function is an optimizer's step or was called from one, and not through a model in a closure."""
    stack = [frame.groups() for frame in map(_STACK_FRAME.match, record.stack_trace or ()) if frame]
    for line, name, file in reversed([*stack, (record.co_firstlineno, record.co_name, record.co_filename)]):
        if name in ("forward", "_call_impl", "closure"):
            return False
        if (name, file) == _STEP_WRAPPER:  # the record leaves out the direct caller, which may be the step
            return True
        for code in steps:
            last = max((number for *_, number in code.co_lines() if number), default=0)
            if file == code.co_filename and code.co_firstlineno <= int(line) <= last:
                return True
    return False
