"""`not_compiled`, from real compilations with a backend that generates no code."""

import pytest
import torch
import wasteful
from helpers import QUICK

import profiler_suite

SHAPES = [[4, 2 + index] for index in range(5)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    def forget():
        torch.compiler.reset()
        torch._dynamo.utils.clear_compilation_metrics()

    forget()
    with torch._dynamo.config.patch(recompile_limit=2, suppress_errors=True):
        yield
    forget()


def parameters():
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def found(result):
    return next((finding for finding in result.findings if finding.id == "not_compiled"), None)


@pytest.fixture(autouse=True)
def _no_hooks_left(monkeypatch):
    """Hooks that code was compiled with stay in torch, where other tests would meet them."""
    monkeypatch.setattr("profiler_suite.commands.run.hooks._LEFT_IN_PLACE", left := [])
    yield
    for hooks in left:
        hooks._patches.close()


def watched(folder, optimizer, step=None):
    with profiler_suite.watch(optimizer, skip=4, steps=3, out=folder) as watching:
        for _ in range(12):
            step() if step else optimizer.step()
    return found(watching.result.traces[0])


def inspected(folder, step):
    with torch.profiler.profile() as profile:  # the compilations too
        for _ in range(6):
            step()
    profile.export_chrome_trace(str(folder / "trace.json"))
    return found(profiler_suite.inspect_trace(folder / "trace.json").traces[0])


def test_a_limit_is_counted_in_calls_and_named_by_its_function(tmp_path):
    finding = watched(tmp_path, wasteful.Compiled(parameters(), "limit"))
    assert "limit of 2 for `_sign`, so 3 of 5 calls" in finding.message
    assert ("dynamic=True" in finding.remedy, "wasteful.py:" in finding.location) == (True, True)


def test_a_trace_alone_shows_a_limit(tmp_path):
    finding = inspected(tmp_path, wasteful.Compiled(parameters(), "limit").step)
    assert finding.evidence == {"eager_calls": 3, "calls": 5}


def test_analyze_finds_the_default_limit(tmp_path):
    entry = {"target": "wasteful.Compiled", "options": {"way": "limit"}}
    workload = {"shapes": [[4, 2 + index] for index in range(10)]}
    config = {"device": "cpu", "measure": QUICK | {"seconds": 0.2}, "workload": workload, "optimizers": [entry]}
    (result,) = profiler_suite.analyze(config, out=tmp_path).optimizers
    assert "limit of 8 for `_sign`, so 2 of 10 calls" in result.findings[0].message


@pytest.mark.parametrize(("way", "words"), [("break", "skipped `_looks_at_values`"), ("error", "no compiler here")])
def test_a_function_that_the_compiler_gave_up_on_is_named(way, words, tmp_path):
    assert words in watched(tmp_path, wasteful.Compiled(parameters(), way)).message


def test_a_whole_step_that_falls_back_for_a_changing_number_is_found(tmp_path):
    optimizer = torch.optim.Adam(parameters()[:1])
    compiled = torch.compile(lambda: optimizer.step(), backend="eager", dynamic=False)

    def step():
        optimizer.param_groups[0]["lr"] *= 0.9
        compiled()

    assert "number that changes" in watched(tmp_path / "run", optimizer, step).remedy
    assert not inspected(tmp_path, step).outside_optimizer


def test_a_models_limit_is_not_the_optimizers(tmp_path):
    params = parameters()
    optimizer, forward = torch.optim.SGD(params), torch.compile(wasteful._sign, backend="eager", dynamic=False)

    def step():
        sum(forward(param).sum() for param in params).backward()
        optimizer.step()

    assert watched(tmp_path, optimizer, step).outside_optimizer


@pytest.mark.parametrize("whole", [False, True])
def test_a_fully_compiled_step_has_none(whole, tmp_path):
    optimizer = torch.optim.AdamW(parameters()[:2]) if whole else wasteful.Compiled(parameters(), "dynamic")
    step = torch.compile(lambda: optimizer.step(), backend="eager") if whole else lambda: optimizer.step()
    assert (inspected(tmp_path, step), watched(tmp_path / "run", optimizer, step)) == (None, None)
