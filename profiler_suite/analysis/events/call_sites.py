"""Who called an op, in a trace that was recorded with stacks."""

from profiler_suite.trace.categories import FRAME, Kind, is_telling_frame
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import innermost, nest
from profiler_suite.trace.tree import Trace


def callers(trace: Trace, events: Array) -> list[str | None]:
    """The frame around each host event, as in "train.py(12): log". Old traces give each op its own stack."""
    frames = trace.asides.take(trace.asides.kind == Kind.FRAME)
    host = trace.host
    parent = nest(frames.lane, frames.start, frames.end)
    around = innermost(host.lane[events], host.start[events], frames.lane, frames.start, frames.end, parent)
    shapes = host.shape[events].tolist()
    own = {shape: next(filter(is_telling_frame, trace.details(shape).stack.split(";")), None) for shape in set(shapes)}
    return [
        own[shape] or (trace.names[frames.name[frame]] if frame >= 0 else None)
        for shape, frame in zip(shapes, around.tolist(), strict=True)
    ]


def location_of(frame: str | None) -> str | None:
    parts = FRAME.fullmatch(frame or "")
    return f"{parts[1]}:{parts[2]}" if parts else None
