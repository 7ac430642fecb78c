"""The limits that a container or a cluster's scheduler puts on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Of versions 2 and 1: the limit, the use, and the prefix of the statistics that cover nested groups.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _groups(controller: str) -> Iterator[Path]:
    """The process's own and all above it, since any of them may hold the limit."""
    with contextlib.suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = MOUNT / controller if controllers else MOUNT
                yield from (root / group for group in (own, *own.parents))


def memory_left() -> float:
    """Cached files count as free, since they are dropped before anything is killed."""
    left = math.inf
    for group in _groups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                left = min(left, room := int((group / limit).read_text()))
                room -= int((group / use).read_text())
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                left = min(left, max(0, room + cached))
    return left


def cores_allowed() -> float:
    allowed = math.inf
    for group in _groups("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                allowed = min(allowed, math.ceil(quota / period)) if quota > 0 else allowed
    return allowed
