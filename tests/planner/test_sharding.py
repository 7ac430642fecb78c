import subprocess
import sys

import numpy as np
import pytest
from helpers import TESTS
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.planner.sharding import deal, fewest_ranks, rank_memory
from profiler_suite.protocol import Load, Share, TensorLoad
from profiler_suite.results.analysis import Parameter

KINDS = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9), st.integers(1, 12)), min_size=1, max_size=5)


def like_adam(kinds, **load):
    """Two tensors like the weights and a counter, with one temporary."""
    parameters = [Parameter(name=str(n), shape=(rows, cols), count=k) for n, (rows, cols, k) in enumerate(kinds)]
    sizes = {one.name: 4 * one.elements // one.count for one in parameters}
    tensors = {name: TensorLoad(2 * size + 4, 2 * size, 4, size, size, False) for name, size in sizes.items()}
    state = sum(one.count * tensors[one.name].state_bytes for one in parameters)
    return [(Share(OptimizerSpec("adam"), parameters), Load(state, 0, max(sizes.values()), tensors, **load))]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=7), st.integers(1, 12), st.integers(1, 40))
def test_dealing_equals_giving_one_item_at_a_time(loads, size, count):
    taken = deal(np.array(loads), size, count)
    expected = [0] * len(loads)
    for _ in range(count):
        rank = loads.index(min(loads))
        loads[rank], expected[rank] = loads[rank] + size, expected[rank] + 1
    assert taken.tolist() == expected


@given(KINDS, st.integers(2, 9))
def test_each_scheme_divides_what_it_should(kinds, ranks):
    weighed = like_adam(kinds)
    alone, (ddp, zero, fsdp) = rank_memory(weighed), (rank_memory(weighed, s, ranks) for s in ("none", "state", "all"))
    first_pieces = sum(4 * -(-rows // ranks) * cols * count for rows, cols, count in kinds)
    assert ddp == alone
    assert zero.parameter_bytes == zero.gradient_bytes == alone.parameter_bytes
    assert alone.state_bytes / ranks <= zero.state_bytes + zero.temporary_bytes
    assert zero.state_bytes <= alone.state_bytes
    assert (fsdp.parameter_bytes, fsdp.state_bytes) == (first_pieces, 2 * first_pieces + 4 * sum(k for *_, k in kinds))


@given(KINDS, st.sampled_from(["none", "state", "all"]), st.floats(0.05, 1.2))
def test_no_fewer_ranks_would_fit(kinds, shard, share):
    weighed = like_adam(kinds)
    device_bytes = int(share * rank_memory(weighed).total_bytes)
    fitting = (n for n in range(1, 62) if rank_memory(weighed, shard, n).total_bytes <= device_bytes)
    assert fewest_ranks(weighed, shard, device_bytes) == next(fitting, None)


def test_state_that_belongs_to_no_tensor_is_not_divided():
    weighed = like_adam([(4, 4, 4)], state_adds_up=False)
    assert (rank_memory(weighed, "state", 2), rank_memory(weighed, "none", 2)) == (None, rank_memory(weighed))


@pytest.mark.training
def test_a_ranks_memory_is_that_of_real_two_rank_runs():
    script = TESTS.parent / "benchmarks/rank_memory.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("exact") >= 20) == (0, True), done.stdout + done.stderr
