"""The limits that a container or a cluster's scheduler puts on a process."""

import math

import pytest

from profiler_suite import processes

V2 = {"slurm/memory.max": "8000", "slurm/memory.current": "3000", "slurm/memory.stat": "anon 2000\ninactive_file 1000"}
V2 |= {"slurm/job/memory.max": "max", "slurm/job/cpu.max": "150000 100000", "cpu.max": "max 100000"}
V1 = {"memory/job/memory.limit_in_bytes": "8000", "memory/job/memory.usage_in_bytes": "3000"}
V1 |= {"memory/job/memory.stat": "inactive_file 5\ntotal_inactive_file 1000"}
V1 |= {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/slurm/job", V2, (6000, 2)),
        ("4:memory:/job\n2:cpu,cpuacct:/docker/1", V1, (6000, 2)),
        ("0::/", V1, (math.inf, 64)),
    ],
)
def test_the_limits_are_those_of_the_processs_own_group_and_all_above(tmp_path, monkeypatch, membership, files, limits):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(processes, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(processes, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert (processes.memory_left(), processes.usable_cores()) == limits


@pytest.mark.skipif(not processes.heap_bytes(), reason="needs glibc 2.33")
def test_heap_bytes_leave_out_freed_memory_that_stays_resident():
    before = processes.heap_bytes()
    blocks = [b"x" * (50_000 + index % 2) for index in range(800)]
    assert processes.heap_bytes() - before == pytest.approx(40e6, rel=0.1)
    del blocks[::2]  # the holes lie between live blocks, so they cannot be handed back
    assert processes.heap_bytes() - before == pytest.approx(20e6, rel=0.1)
