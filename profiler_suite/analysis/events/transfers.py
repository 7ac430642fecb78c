"""Copies between the host's memory and a device's."""

import numpy as np

from profiler_suite.results.common import HostTransfer
from profiler_suite.trace.categories import Kind, host_copy
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import starts_without_overlap
from profiler_suite.trace.tree import NS_PER_MS, Trace


def host_transfers(trace: Trace, weight: Array) -> list[HostTransfer]:
    """Add up the copies by their kind and op, costliest first. A device event counts `weight` times."""
    rows = np.flatnonzero(weight > 0)
    rows = rows[trace.named(host_copy, trace.device)[rows]] if len(rows) else rows
    if len(rows) == 0:
        return []
    copies, weight = trace.device.take(rows), weight[rows]
    work = trace.all_device_work
    start = starts_without_overlap(copies.start, copies.end)
    exposed_ns = copies.end - start - work.when(work.kind == Kind.KERNEL).inside(start, copies.end)
    shapes, shape = np.unique(copies.shape, return_inverse=True)
    size = np.array([trace.details(int(number)).copied_bytes for number in shapes], np.float64)[shape]  # or NaN
    op = lookup(trace.host.name, trace.launching_op[rows])
    transfers = []
    for name, op_name in sorted(set(zip(copies.name.tolist(), op.tolist(), strict=True))):
        share = weight * ((copies.name == name) & (op == op_name))
        n_bytes = float(share[share > 0] @ size[share > 0])
        kind = host_copy(trace.names[name])
        assert kind
        transfers.append(
            HostTransfer(
                to_device=kind.to_device,
                pinned=kind.pinned,
                op=trace.names[op_name] if op_name >= 0 else None,
                calls=float(share.sum()),
                ms=float(share @ copies.duration) / NS_PER_MS,
                exposed_ms=float(share @ exposed_ns) / NS_PER_MS,
                bytes=n_bytes if n_bytes > 0 else None,
            )
        )
    return sorted(transfers, key=lambda transfer: -transfer.ms)
