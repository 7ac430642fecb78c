"""Lay out one step as a timeline with a bounded number of spans."""

import numpy as np

from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.subclasses import dispatch_name, names_with_dispatch
from profiler_suite.analysis.ops.shapes import describe_inputs
from profiler_suite.results.common import Timeline
from profiler_suite.text import duration, shorten
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import depths, is_marked, lookup
from profiler_suite.trace.scopes import OTHER, PHASE_NAMES, during, event_phases, under, working_steps
from profiler_suite.trace.tree import NS_PER_MS, Trace

MAX_SPANS = 3000
MAX_ROWS = 24
MERGE_BUCKETS = 300


def timelines(trace: Trace, optimizers: list[StepKinds]) -> list[Timeline]:
    """Lay out a typical plain and refresh step of the first optimizer; with none, a typical step, or everything."""
    chosen: list[tuple[str, Mask]] = []
    for kinds in optimizers[:1]:
        for title, steps in (("Plain step", kinds.steps[~kinds.refresh]), ("Refresh step", kinds.steps[kinds.refresh])):
            if len(steps):
                chosen.append((title, under(trace, _typical(trace, steps)) >= 0))
    if not chosen and len(steps := working_steps(trace)):
        chosen.append(("One step", during(trace, _typical(trace, steps)) >= 0))
    if not chosen:
        return [_timeline(trace, "Whole recording", trace.host.timed, trace.device.timed)]
    return [_timeline(trace, title, host, is_marked(host, trace.launch) & trace.device.timed) for title, host in chosen]


def _typical(trace: Trace, steps: Array) -> Array:
    """Return the step of median length, as an array of one."""
    return steps[np.argsort(trace.host.duration[steps], kind="stable")][len(steps) // 2 :][:1]


def _timeline(trace: Trace, title: str, host_mask: Mask, device_mask: Mask) -> Timeline:
    """Lay out these events, a row for each depth of each thread. Past MAX_SPANS, short ones merge into blocks."""
    host, device = trace.host.take(host_mask), trace.device.take(device_mask)
    name, shape, kind, start, end = (
        np.concatenate([getattr(host, column), getattr(device, column)])
        for column in ("name", "shape", "kind", "start", "end")
    )
    if len(start) == 0:
        return Timeline(title=title, rows=[], labels=[], spans=[])
    phases = event_phases(trace)
    phase = np.concatenate([phases[host_mask], lookup(phases, trace.launch[device_mask], OTHER)])
    depth = np.concatenate([depths(trace.parent)[host_mask], np.zeros(len(device), np.int32)])
    track = np.concatenate([host.track, device.track + len(trace.tracks)]).astype(np.int64)
    row_keys, row = np.unique(track * 2**31 + depth, return_inverse=True)
    # With too many rows, the busiest stay.
    shown_rows = np.sort(np.argsort(-np.bincount(row, end - start), kind="stable")[:MAX_ROWS])
    shown = np.isin(row, shown_rows)
    row = np.searchsorted(shown_rows, row)

    origin = start.min()
    length = end - start
    shortest = np.sort(length[shown])[-(MAX_SPANS // 2) - 1] + 1 if shown.sum() > MAX_SPANS else 0
    names = names_with_dispatch(trace, dispatch_name(trace))
    labels: dict[tuple[str, str, str], int] = {}
    spans = []
    for event in np.flatnonzero(shown & (length >= shortest)).tolist():
        inputs = describe_inputs(*trace.inputs(int(shape[event]))) if kind[event] == Kind.OP else ""
        label = shorten(names[name[event]], 160), inputs, PHASE_NAMES[phase[event]]
        number = labels.setdefault(label, len(labels))
        spans.append((int(row[event]), int(start[event] - origin) / 1000, int(length[event]) / 1000, number, 1))

    short = np.flatnonzero(shown & (length < shortest))
    buckets = max(1, min(MERGE_BUCKETS, MAX_SPANS // 2 // len(shown_rows)))
    cell = row[short] * buckets + (start[short] - origin) // (int(end.max() - origin) // buckets + 1)
    order = np.argsort(cell, kind="stable")
    merged = []
    for events in np.split(short[order], np.flatnonzero(np.diff(cell[order])) + 1) if len(short) else ():
        number = labels.setdefault(("short calls", "", PHASE_NAMES[np.bincount(phase[events]).argmax()]), len(labels))
        first, last = int(start[events].min()), int(end[events].max())
        merged.append((int(row[events[0]]), int(first - origin) / 1000, (last - first) / 1000, number, len(events)))

    notes = ["These times include the profiler's cost."]
    if len(short):
        notes.append(f"{len(short):,} calls shorter than {duration(shortest / NS_PER_MS)} are merged into pale blocks.")
    if len(row_keys) > MAX_ROWS:
        notes.append(f"The {len(row_keys) - MAX_ROWS:,} least busy rows are left out.")
    rows = [_row_name(trace, int(key) // 2**31) for key in row_keys[shown_rows]]
    return Timeline(title=title, rows=rows, labels=list(labels), spans=merged + spans, note=" ".join(notes))


def _row_name(trace: Trace, track: int) -> str:
    pid, tid = trace.tracks[track % len(trace.tracks)]
    return shorten(
        f"device {pid}, stream {tid.removeprefix('stream ')}" if track >= len(trace.tracks) else f"thread {tid}"
    )
