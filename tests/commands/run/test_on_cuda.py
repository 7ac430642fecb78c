"""A training loop on a stand-in GPU, whose events read the simulated clock."""

import os

import pytest
import torch
from simulated import CLOCK, Scripted

from profiler_suite import watch
from profiler_suite.commands.run import recorder
from profiler_suite.commands.run.stopwatch import EventStopwatch
from profiler_suite.worker.instruments.profiler import is_profiling

pytestmark = pytest.mark.usefixtures("simulated_traces", "no_files")


class Gpu:
    has_failed = is_capturing = False

    def __init__(self):
        self.callers = set()

    def call(self, *_):
        self.callers.add(os.getpid())
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return True

    def event(gpu, enable_timing):
        class Event:
            query = gpu.call

            def record(self, stream):
                self.ms = gpu.call() and CLOCK.seconds * 1000

            def elapsed_time(self, later):
                return later.ms - self.ms

        return Event()


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(recorder.Recorder, "profiler_slows_later_work", True)
    monkeypatch.setattr(recorder, "stopwatch_for", lambda _, totals: EventStopwatch(totals, torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "current_stream", gpu.call)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.call)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: setattr(gpu, "is_capturing", False))
    return gpu


def optimizer_of(**options):
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    return Scripted([param], **options)


@pytest.mark.parametrize(("period", "refresh_ms"), [(1, 0), (5, 100), (16, 120), (50, 120)])
def test_by_default_the_loop_is_timed_before_the_profiler_slows_it(gpu, watched, period, refresh_ms):
    optimizer = optimizer_of(ms=10, extras=[[period, 0, 100, "cos"]] * (period > 1))

    def iteration(number):
        if is_slowed := number > 20 and optimizer.defaults["ms"] == 10:
            optimizer.defaults["ms"], optimizer.extras = 12, [[period, 0, 118, "cos"]] * (period > 1)
        assert not is_slowed or is_profiling()
        CLOCK.spend(3 * optimizer.defaults["ms"])
        optimizer.step()

    times = watched(optimizer, iteration, 260, skip=None, steps=20).training
    assert (times.other_ms, times.optimizer_ms) == pytest.approx((30, 10 + refresh_ms / period))


def test_a_window_that_opens_too_early_for_that_is_noted(gpu, watched):
    trace = watched(optimizer := optimizer_of(), lambda _: optimizer.step(), 60, skip=3)
    assert (trace.training.steps_timed > 40, "skip more steps" in trace.notes[0]) == (True, True)


@pytest.mark.parametrize("fails_at", [24, 40], ids=["in the window", "after it"])
def test_a_device_side_assert_leaves_a_report(gpu, tmp_path, fails_at):
    with pytest.raises(RuntimeError), watch(optimizer := optimizer_of(ms=10), steps=5, out=tmp_path) as watched:
        for number in range(1, 50):
            gpu.has_failed = number == fails_at
            optimizer.step()
            gpu.call()
    (trace,) = watched.result.traces
    assert (trace.training.optimizer_ms, bool(trace.optimizer_steps[0].ops)) == (pytest.approx(10), True)
    assert any("raised RuntimeError" in warning for warning in trace.warnings)
    assert not is_profiling()


@pytest.mark.parametrize("holds_step", [True, False])
def test_a_graph_that_holds_the_step_ends_the_window(gpu, watched, holds_step):
    optimizer, was_profiling = optimizer_of(), []

    def iteration(number):
        gpu.is_capturing = number == 4
        if not gpu.is_capturing or holds_step:
            optimizer.step()
        if gpu.is_capturing:
            torch.cuda.CUDAGraph.capture_end(None)
            was_profiling.append(is_profiling())

    trace = watched(optimizer, iteration, 4)
    assert was_profiling == [not holds_step]
    assert any("CUDA graph" in warning for warning in trace.warnings) == holds_step


def test_a_forked_data_worker_touches_no_event(gpu, watched):
    def in_worker(batch):
        torch.nn.Identity()(batch)
        return os.getpid() in gpu.callers

    def iteration(number):
        if number == 2:
            touched.extend(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker))
        optimizer.step()

    optimizer, touched = optimizer_of(), []
    watched(optimizer, iteration, 3, skip=5)
    assert (touched, gpu.callers) == ([False], {os.getpid()})
