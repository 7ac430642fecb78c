"""What the CUDA path decides, tested with stand-ins for the device."""

import contextlib
from dataclasses import replace

import msgspec
import pytest
import torch
from helpers import launch, op, scope, write_config, write_trace
from simulated import built, measured, scripted

from profiler_suite import analyze, inspect_trace, watch
from profiler_suite.commands.run.recorder import Recorder
from profiler_suite.errors import TooLargeError
from profiler_suite.measure import capacity
from profiler_suite.measure.protocol import WorkerFailure
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.worker import windows
from profiler_suite.worker.instruments import device, profiler
from profiler_suite.worker.instruments.op_counts import counting_ops

GB = 10**9


def test_a_foreign_optimizer_is_watched_without_any_profiler_session(monkeypatch):
    monkeypatch.setattr(torch.autograd.profiler, "_prepare_profiler", pytest.fail)
    assert measured(scripted(extras=[[5, 0, 10.0, "cos"]]))[0].period == 5


@pytest.mark.parametrize("has_legacy", [True, False])
def test_only_ops_are_counted(monkeypatch, has_legacy):
    if not has_legacy:
        monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    tensor = torch.ones(2)
    with counting_ops() as counts, torch.profiler.record_function("cudaMalloc"):
        tensor.cos_().cos_()
    assert counts == {"aten::cos_": 2}


def test_each_session_is_given_more_kernels_to_lose_and_none_is_counted(monkeypatch):
    new_profile, launched = profiler.new_profile, []
    monkeypatch.setattr(profiler, "new_profile", lambda on_cuda, *rest: new_profile(False, *rest))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch, "ones", lambda size, device: launched[-1].append(torch.zeros(size)))
    for _ in range(2):
        launched.append([])
        session = profiler.start_profile(on_cuda=True)
        torch.empty(1)
        trace = profiler.stop_and_read(session)
        assert [trace.names[name] for name in trace.host.name] == ["aten::empty"]
    assert profiler.SPARE_KERNELS <= len(launched[0]) < len(launched[1])


class QueueingDevice:
    """A launch takes the host 8 µs, and its kernel starts when the device is free."""

    host_ms = device_ms = 0.0

    def launch(self, ms):
        self.host_ms += 0.008
        self.device_ms = max(self.device_ms, self.host_ms) + ms

    def event(outer, enable_timing):
        class Event:
            def record(self):
                self.ms = max(outer.device_ms, outer.host_ms)

            def elapsed_time(self, later):
                return later.ms - self.ms

        return Event()


def test_a_pass_quicker_than_its_launch_is_timed_by_the_device(monkeypatch):
    gpu = QueueingDevice()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert device.queued_ms(lambda: gpu.launch(0.003), lambda: gpu.launch(1), torch.device("cuda")) == pytest.approx(
        0.003
    )


def on_gpu(free_bytes):
    job = built({"preconditioner": "sgd"})[1]
    environment = msgspec.structs.replace(job.workload_info.environment, device="cuda:0")
    return replace(job, workload_info=replace(job.workload_info, environment=environment, free_device_bytes=free_bytes))


@pytest.mark.parametrize(("device_gb", "host_gb", "fits"), [(80, 100, True), (1, 100, False), (80, 2, False)])
def test_jobs_take_turns_if_both_the_device_and_the_host_hold_them(monkeypatch, device_gb, host_gb, fits):
    monkeypatch.setattr(capacity, "available_bytes", lambda: host_gb * GB)
    assert capacity.fit_together([on_gpu(device_gb * GB)] * 3, limit_bytes=int(1.5 * GB)) == fits


def test_a_job_that_the_host_cannot_hold_is_refused_on_cuda_too(monkeypatch):
    monkeypatch.setattr(capacity, "available_bytes", lambda: GB // 2)
    with pytest.raises(TooLargeError, match="on the host"):
        capacity.check_capacity([on_gpu(80 * GB)])


def test_on_an_exclusive_device_the_optimizers_run_one_after_another(tmp_path, monkeypatch):
    holders, call = [], Worker.call

    def exclusive(worker, function, *args, **kwargs):
        if function == WorkerSession.build:
            if any(not holder.connection.closed for holder in holders):
                raise WorkerFailure("AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            holders.append(worker)
        return call(worker, function, *args, **kwargs)

    monkeypatch.setattr(Worker, "call", exclusive)
    analysis = analyze(write_config(tmp_path, optimizers=["sgd", "adagrad"]), out=tmp_path / "run")
    assert ([result.status for result in analysis.optimizers], analysis.took_turns) == (["ok", "ok"], False)


def test_refreshes_that_are_redone_are_counted_and_reported(monkeypatch):
    eigh = torch.linalg.eigh

    def failing_in_batches(matrices):
        if len(matrices) > 1:
            raise torch.linalg.LinAlgError("the algorithm failed to converge")
        return eigh(matrices)

    entry, workload = {"preconditioner": "root_inverse_shampoo"}, {"shapes": [{"shape": [4, 4], "count": 3}]}
    assert measured(entry, workload)[0].refresh_retries == 0
    monkeypatch.setattr(torch.linalg, "eigh", failing_in_batches)
    result, _ = measured(entry, workload)
    assert result.refresh_retries == sum(sample.refresh for turn in result.turns for sample in turn.samples)
    assert "was redone" in result.warnings[-1]


def test_tf32_is_a_setting(monkeypatch):
    settings = type("Settings", (), {"allow_tf32": False})()
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    built({"preconditioner": "sgd"}, tf32=True)
    assert settings.allow_tf32


@pytest.mark.parametrize(
    ("kernel", "share"), [("sm90_xmma_gemm_f32f32_tf32f32_f32", 0.1), ("ampere_sgemm_128x64", 0.8)]
)
def test_products_in_tf32_are_held_against_its_ceiling_and_others_are_offered_it(tmp_path, kernel, share):
    events = [scope("Optimizer.step#X.step", 1, 100), op("aten::mm", 5, 20, [1000, 1000], [1000, 1000])]
    events += launch(10, 20, 2000, kernel)
    ceilings = {"matmul_gflops": {"float32": 1250, "tf32": 10_000}, "memory_gbps": 1000}
    trace = inspect_trace(write_trace(tmp_path / "trace.json", events, profsuite={"ceilings": ceilings})).traces[0]
    assert trace.optimizer_steps[0].ops[0].rate.ceiling_share == pytest.approx(share)
    assert any("set_float32_matmul_precision" in finding.remedy for finding in trace.findings) == (share == 0.8)


@pytest.mark.parametrize(("skip", "most_timed", "note"), [(25, 25, "before the window"), (3, 60, "skip 50 steps")])
def test_where_the_profiler_lingers_a_loop_is_timed_before_it_or_says_so(tmp_path, monkeypatch, skip, most_timed, note):
    monkeypatch.setattr(Recorder, "profiler_slows_later_work", True)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(optimizer, skip=skip, steps=3, out=tmp_path / "run") as watched:
        for _ in range(60):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    (trace,) = watched.result.traces
    assert most_timed - 15 < trace.training.steps_timed <= most_timed
    assert note in trace.notes[0]


def test_on_cuda_the_window_is_led_up_to_a_refresh_with_one_session(monkeypatch):
    session, _ = built(scripted(extras=[[20, 0, 10.0, "cos"]]))
    session.warm_up()
    sessions = []
    monkeypatch.setattr(windows, "new_profile", lambda *args, **kwargs: contextlib.nullcontext(sessions.append(1)))
    windows._lead_in(session.stepper, plain_wanted=4, on_cuda=True)
    assert (len(sessions), session.stepper.steps % 20) == (1, 15)


def test_a_convolution_in_tf32_says_nothing_of_the_products(tmp_path):
    events = [scope("Optimizer.step#X.step", 1, 100), op("aten::mm", 5, 20, [1000, 1000], [1000, 1000])]
    events += [op("aten::convolution_backward", 40, 20, *[[64, 64, 32, 32]] * 2, [64, 64, 3, 3])]
    events += [*launch(10, 20, 2000, "ampere_sgemm_128x64"), *launch(45, 2020, 1500, "sm90_xmma_wgrad_tf32f32_f32")]
    ceilings = {"matmul_gflops": {"float32": 1250, "tf32": 10_000}, "memory_gbps": 1000}
    trace = inspect_trace(write_trace(tmp_path / "trace.json", events, profsuite={"ceilings": ceilings})).traces[0]
    assert [row.rate.ceiling_share for row in trace.optimizer_steps[0].ops] == [pytest.approx(0.8), None]
