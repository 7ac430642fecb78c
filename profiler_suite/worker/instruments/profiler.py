"""Starting, pausing and exporting torch.profiler."""

import contextlib
import gc
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from profiler_suite.errors import TraceError
from profiler_suite.files import replacing
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import SET_UP
from profiler_suite.trace.tree import Trace
from profiler_suite.worker.instruments.device import gpus_in_use, synchronize
from profiler_suite.worker.instruments.torch_internals import Internal, find

# Once, since a change to the filters makes a training script's warnings show again.
warnings.filterwarnings("ignore", message=".*Profiler clears events")

SPARE_KERNELS = 8
_sessions = itertools.count()
_Config = find(Internal.PROFILER_CONFIG)


class _Profile(profile):
    """A profile that leaves torch's compiler unloaded, and that stops on whichever GPUs are in use."""

    def prepare_trace(self) -> None:
        """Prepare without the import of the compiler, which torch makes to ask whether CUDA graphs are on."""
        lazy: set[str] = getattr(torch, "_lazy_modules", set())
        hidden = lazy & {"_inductor"}
        lazy -= hidden
        try:
            super().prepare_trace()
        finally:
            lazy |= hidden

    def stop_trace(self) -> None:
        """Wait for the GPUs in use. torch waits for the current one, and leaves the profile running if that fails."""
        if self.profiler and ProfilerActivity.CUDA in self.activities:
            with contextlib.suppress(RuntimeError):  # after a device-side assert, every CUDA call raises
                for gpu in gpus_in_use():
                    synchronize(gpu)
            self.profiler.use_device = None
        super().stop_trace()


def new_profile(on_cuda: bool, shapes: bool = True, memory: bool = True) -> profile:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_cuda else [])]
    # Where torch allows it, stopping skips building Python's events, which takes most of its time and memory.
    quick = _Config(trace_only=True) if hasattr(_Config, "trace_only") else None
    return _Profile(activities=activities, record_shapes=shapes, profile_memory=memory, experimental_config=quick)


def start_profile(on_cuda: bool, shapes: bool = True, memory: bool = True) -> profile:
    """Start a profile. CUPTI 12.6 to 13.0 loses the first kernels, one more each time, so it is given some to lose."""
    profiler = new_profile(on_cuda, shapes, memory)
    earlier_sessions = next(_sessions)
    profiler.start()
    if on_cuda and not torch.cuda.is_current_stream_capturing():
        with record_function(SET_UP), contextlib.suppress(torch.OutOfMemoryError):
            for gpu in gpus_in_use() * (SPARE_KERNELS + 2 * earlier_sessions):
                torch.ones(1, device=gpu)
    return profiler


def start_light_profile() -> profile:
    """Start a profile of the CPU without shapes or memory, which slows ops far less than a full one."""
    profiler = new_profile(on_cuda=False, shapes=False, memory=False)
    profiler.start()
    with Scope(SET_UP):
        torch.empty(0, device="cpu")  # the first event allocates the profiler's buffers
    return profiler


def is_profiling() -> bool:
    """Return whether a profiler is in use. One that only waits or warms up counts: a second would crash the process."""

    def is_under_way(candidate: Any) -> bool:
        if type(candidate) is torch.autograd.profiler.profile:
            return bool(getattr(candidate, "entered", False)) and candidate.kineto_results is None
        return type(candidate) in (profile, _Profile) and getattr(candidate, "step_rec_fn", None) is not None

    return find(Internal.PROFILER_ENABLED)() or any(map(is_under_way, gc.get_objects()))


def is_compiled(step: Callable[..., Any]) -> bool:
    """Return whether `torch.compile` made this step, which then lacks torch's scope and needs one of ours."""
    return hasattr(step, "_torchdynamo_orig_callable")


@contextlib.contextmanager
def _exported(profiler: profile) -> Iterator[Path]:
    profiler.stop()
    try:
        with tempfile.TemporaryDirectory(prefix="profsuite-") as scratch:
            profiler.export_chrome_trace(str(path := Path(scratch, "window.json")))
            # Otherwise its events would wait for the garbage collector, which may run in a timed step.
            profiler.profiler = None
            yield path
    except (OSError, RuntimeError) as error:
        raise TraceError(f"a window could not be written: {error}") from None


def stop_to_bytes(profiler: profile) -> bytes:
    with _exported(profiler) as path:
        return path.read_bytes()


def stop_and_read(profiler: profile) -> Trace:
    with _exported(profiler) as path:
        trace = read_trace(path, parts=1)
    if trace.partial:
        raise TraceError("a window was cut off, as happens on a full disk")
    return trace


def stop_and_export(profiler: profile, path: Path) -> None:
    """Stop a profile and write its Chrome trace to `path`, whole or not at all."""
    profiler.stop()
    # Kineto copies the path into the file unescaped, so it gets a plain name inside the folder.
    with replacing(path) as temporary, contextlib.chdir(temporary.parent):
        try:
            with contextlib.suppress(RuntimeError):
                profiler.export_chrome_trace(temporary.name)
        finally:
            Path(f"{temporary.name}.tmp").unlink(missing_ok=True)
        if not Path(temporary.name).exists():
            raise OSError("torch exported nothing, as happens on a full disk")
        with Path(temporary.name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            if b'"traceName"' not in (tail := file.read()) and not tail.rstrip().endswith(b"]}"):
                raise OSError("the trace was cut off")  # Kineto does not report a full disk


@contextlib.contextmanager
def unrecorded(profiler: profile, on_cuda: bool) -> Iterator[None]:
    """Keep the work of a block out of the figures of a running profile."""
    if on_cuda:  # pausing the CPU side alone puts kernels on the wrong rows
        with record_function(SET_UP):
            yield
        return
    set_recording(profiler, False)
    try:
        yield
    finally:
        set_recording(profiler, True)


def set_recording(profiler: profile, on: bool) -> None:
    """Pause or resume a profile of the CPU."""
    profiler.toggle_collection_dynamic(on, [ProfilerActivity.CPU])
