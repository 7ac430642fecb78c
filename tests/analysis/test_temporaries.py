"""`large_temporary`, through each command that raises it."""

from dataclasses import replace

import pytest
import torch
import wasteful
from helpers import QUICK, ids

import profiler_suite
from profiler_suite.commands.estimate.extrapolation import memory_result
from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.jobs import job_for
from profiler_suite.worker.calls import WorkerSession

OPS = ["einsum", "kron", "outer", "matmul", "sub", "diag"]
SQUARE_BYTES = 4 * 1024**2  # of a 32×32 tensor's elements


def with_gradients(*shapes):
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def inspected(folder, step):
    step()
    with torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True) as profile:
        step()
        step()
    profile.export_chrome_trace(str(folder / "trace.json"))
    return profiler_suite.inspect_trace(folder / "trace.json").traces[0]


def config_of(update, shape):
    entry = {"target": "wasteful.Applies", "options": {"update": update}}
    return {
        "device": "cpu",
        "measure": QUICK | {"seconds": 0.2},
        "workload": {"shapes": [shape]},
        "optimizers": [entry],
    }


def named(result):
    """The op, size and place of the finding that leads."""
    finding = result.findings[0]
    assert finding.id == "large_temporary"
    return finding.message.split("`")[1], finding.evidence["temporary_bytes"], finding.location.rpartition("/")[2]


@pytest.mark.parametrize("update", OPS)
def test_a_trace_names_the_op_that_the_author_wrote(update, tmp_path):
    optimizer = wasteful.Applies(with_gradients((32, 32)), update)
    op, n_bytes, place = named(inspected(tmp_path, optimizer.step))
    # A trace's frames give the line at which a function starts.
    assert (op, n_bytes, place.startswith("wasteful.py:")) == (f"aten::{update}", SQUARE_BYTES, True)


@pytest.mark.parametrize("update", OPS)
def test_an_estimate_names_a_temporary_that_could_never_be_allocated(update):
    config = ConfigSource.open(config_of(update, [1024, 1024])).resolve()
    job = job_for(config, config.optimizers[0], WorkerSession().describe_workload(config, with_ceilings=False))
    result = memory_result(replace(job, memory=WorkerSession().estimate_memory(job, "cpu", 10**8)))
    assert (*named(result), result.state_divides) == (f"aten::{update}", 4 * 1024**4, wasteful.line_of(update), True)


def test_analyze_gives_its_line_and_no_advice_about_its_symptoms(tmp_path):
    (result,) = profiler_suite.analyze(config_of("kron", [32, 32]), out=tmp_path).optimizers
    assert named(result) == ("aten::kron", SQUARE_BYTES, wasteful.line_of("kron"))
    assert "memory_bound" not in ids(result)


def test_a_watched_loop_gives_its_line(tmp_path):
    optimizer = wasteful.Applies(with_gradients((32, 32)), "sub")
    with profiler_suite.watch(optimizer, skip=1, steps=4, out=tmp_path) as watched:
        for _ in range(40):
            optimizer.step()
    assert named(watched.result.traces[0]) == ("aten::sub", SQUARE_BYTES, wasteful.line_of("sub"))


def test_a_failed_allocation_is_not_taken_for_a_refused_tensor(tmp_path):
    config = config_of("beyond_any_memory", [4, 4])
    (result,) = profiler_suite.analyze(config, out=tmp_path).optimizers
    assert "ran out of memory" in result.error
    assert wasteful.line_of("beyond_any_memory") in result.error


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("AdamW", {}), ("AdamW", {"foreach": True}), ("Adafactor", {}), ("Muon", {"ns_steps": 1})],
)
def test_ordinary_optimizers_have_none(name, options, tmp_path):
    optimizer = getattr(torch.optim, name)(with_gradients((20_000, 64), (8, 8)), **options)
    assert "large_temporary" not in ids(inspected(tmp_path, optimizer.step))


def test_a_closures_activations_are_not_the_optimizers(tmp_path):
    model, batch = torch.nn.Linear(4, 64), torch.randn(20_000, 4)
    optimizer = torch.optim.SGD(model.parameters())
    result = inspected(tmp_path, lambda: optimizer.step(lambda: model(batch).square().mean().backward()))
    assert "large_temporary" not in ids(result)
