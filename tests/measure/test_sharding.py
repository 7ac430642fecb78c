import subprocess
import sys

import numpy as np
import pytest
from helpers import TESTS
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.config.schema import Config, OptimizerSpec, Workload
from profiler_suite.measure.iteration_memory import Iteration, assign_greedily
from profiler_suite.measure.protocol import (
    Job,
    MemoryEstimate,
    OptimizerAssignment,
    PassSegment,
    TensorMemory,
    WorkloadInfo,
)
from profiler_suite.results.analysis import Parameter

KINDS = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9), st.integers(1, 12)), min_size=1, max_size=5)


def like_adam(kinds, passes=None, roles_from="shapes", **fields):
    """Return the iteration of an optimizer with two tensors like the weights and a counter, with one temporary."""
    parameters = [
        Parameter(name=f"layers.{n}.weight", shape=(rows, cols), count=k) for n, (rows, cols, k) in enumerate(kinds)
    ]
    sizes = {param.name: 4 * param.elements // param.count for param in parameters}
    tensors = {name: TensorMemory(2 * size + 4, 2 * size, 4, size, size, False) for name, size in sizes.items()}
    state = sum(param.count * tensors[param.name].state_bytes for param in parameters)
    spec = OptimizerSpec("adam")
    memory = [MemoryEstimate(state, 0, max(sizes.values()), tensors, **fields)]
    workload_info = WorkloadInfo(None, parameters, None, None, roles_from)
    return Iteration(
        Job(Config("", Workload(), []), spec, workload_info, [OptimizerAssignment(spec, parameters)], memory=memory),
        passes,
    )


@given(st.lists(st.integers(0, 50), min_size=1, max_size=7), st.integers(1, 12), st.integers(1, 40))
def test_assigning_greedily_equals_giving_one_item_at_a_time(loads, size, count):
    taken = assign_greedily(np.array(loads), size, count)
    expected = [0] * len(loads)
    for _ in range(count):
        rank = loads.index(min(loads))
        loads[rank] += size
        expected[rank] += 1
    assert taken.tolist() == expected


@given(KINDS, st.integers(2, 9))
def test_each_scheme_divides_what_it_should(kinds, ranks):
    iteration = like_adam(kinds)
    alone = iteration.memory()
    ddp, zero, fsdp = (iteration.memory(shard, ranks) for shard in ("none", "state", "all"))
    first_pieces = sum(4 * -(-rows // ranks) * cols * count for rows, cols, count in kinds)
    assert (ddp.total_bytes, ddp.communication_bytes) == (alone.total_bytes, alone.gradient_bytes)
    assert ddp.peak_bytes == alone.peak_bytes + alone.gradient_bytes
    assert zero.parameter_bytes == zero.gradient_bytes == alone.parameter_bytes
    assert alone.state_bytes / ranks <= zero.state_bytes + zero.temporary_bytes
    assert zero.state_bytes <= alone.state_bytes
    assert (fsdp.parameter_bytes, fsdp.state_bytes) == (first_pieces, 2 * first_pieces + 4 * sum(k for *_, k in kinds))


@given(KINDS, st.sampled_from(["none", "state", "all"]), st.floats(0.05, 1.2))
def test_no_fewer_ranks_would_fit(kinds, shard, fraction):
    iteration = like_adam(kinds)
    device_bytes = int(fraction * iteration.memory().peak_bytes)
    fitting = (n for n in range(1, 62) if iteration.memory(shard, n).peak_bytes <= device_bytes)
    assert iteration.fewest_ranks(device_bytes, shard) == next(fitting, None)


@given(KINDS, st.sampled_from(["none", "state", "all"]), st.integers(1, 9), st.integers(1, 10**5))
def test_a_peak_without_activations_is_a_floor_and_no_peak_passes_the_sum(kinds, shard, ranks, activations):
    kinds = [(rows, columns, 1) for rows, columns, _ in kinds]
    layers = [(f"layers.{n}", 4 * rows * columns) for n, (rows, columns, _) in enumerate(kinds)]
    passes = [PassSegment(name, False, activations, activations) for name, _ in layers]
    gradients = 0
    for name, n_bytes in reversed(layers):
        passes.append(PassSegment(name, True, activations, activations + (gradients := gradients + n_bytes)))
    floor, whole = (like_adam(kinds, each, "modules").memory(shard, ranks) for each in (None, passes))
    assert (floor.activation_bytes, whole.activation_bytes) == (None, activations)
    assert whole.total_bytes <= floor.peak_bytes <= whole.peak_bytes <= whole.accumulating_bytes
    assert whole.accumulating_bytes <= whole.total_bytes + whole.communication_bytes + activations + gradients


def test_state_that_belongs_to_no_tensor_is_not_divided():
    iteration = like_adam([(4, 4, 4)], state_adds_up=False)
    assert (iteration.memory("state", 2), iteration.memory("none", 2).state_bytes) == (None, 4 * (2 * 64 + 4))


@pytest.mark.training
def test_a_ranks_memory_is_that_of_real_two_rank_runs():
    script = TESTS.parent / "benchmarks/rank_memory.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("exact") >= 20) == (0, True), done.stdout + done.stderr


@pytest.mark.training
def test_an_iterations_peak_is_that_of_real_training_loops():
    script = TESTS.parent / "benchmarks/iteration_memory.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count(" MB |") >= 30) == (0, True), done.stdout + done.stderr
