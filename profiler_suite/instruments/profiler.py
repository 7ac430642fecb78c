"""Starting, pausing and exporting torch.profiler."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, record_function

from profiler_suite.files import replacing
from profiler_suite.trace.scopes import SET_UP


def new_profile(on_cuda: bool, shapes: bool = True) -> profile:
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_cuda else [])]
    return profile(activities=activities, record_shapes=shapes, profile_memory=True)


def stop_and_export(profiler: profile, path: Path) -> None:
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
    if on_cuda:  # pausing the CPU side alone puts kernels on the wrong rows
        with record_function(SET_UP):
            yield
        return
    profiler.toggle_collection_dynamic(False, [ProfilerActivity.CPU])
    try:
        yield
    finally:
        profiler.toggle_collection_dynamic(True, [ProfilerActivity.CPU])
