"""What the CUDA path decides, tested with stand-ins for the device."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch
from helpers import by_name, launch, op, scope, write_config, write_trace
from simulated import CLOCK, built, measured, scripted
from torch.profiler import ProfilerActivity

from profiler_suite import analyze, inspect_trace
from profiler_suite.analysis.events.unprofiled import TYPICAL_COST, Observations
from profiler_suite.analysis.optimizer_profile import profile_optimizer
from profiler_suite.commands.race.outcomes import _round_times
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.errors import ConfigError, TooLargeError
from profiler_suite.measure import capacity, pacing
from profiler_suite.measure.measurement import Measurement, RunningJob
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.measure.protocol import RankPlace, WorkerFailure
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.results.common import Ceilings
from profiler_suite.worker import hardware, stepper, windows
from profiler_suite.worker.instruments import ceilings, device, line_probe, profiler
from profiler_suite.worker.instruments.op_counts import counting_ops
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode

GB = 10**9


@pytest.fixture
def second_gpu(monkeypatch):
    """The only one of two GPUs that holds tensors. It is not the current one."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index=0: index)
    return torch.device("cuda", 1)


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


def test_each_session_is_given_more_kernels_to_lose_and_none_is_counted(monkeypatch, second_gpu):
    new_profile, launched = profiler.new_profile, []
    monkeypatch.setattr(profiler, "new_profile", lambda on_cuda, *rest: new_profile(False, *rest))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch, "ones", lambda size, device: launched[-1].append((device, torch.zeros(size))))
    for _ in range(2):
        launched.append([])
        session = profiler.start_profile(on_cuda=True)
        torch.empty(1)
        trace = profiler.stop_and_read(session)
        assert [trace.names[name] for name in trace.host.name] == ["aten::empty"]
    assert profiler.SPARE_KERNELS <= len(launched[0]) < len(launched[1])
    assert {gpu for gpu, _ in launched[0]} == {second_gpu}


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_profile_waits_for_the_gpu_in_use_and_stops_even_if_that_has_failed(monkeypatch, second_gpu, has_failed):
    def synchronize(gpu=None):
        waited.append(gpu)
        if has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

    waited, session = [], profiler.start_profile(on_cuda=False)
    session.activities, session.profiler.use_device = {ProfilerActivity.CPU, ProfilerActivity.CUDA}, "cuda"
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    torch.empty(1)
    assert "aten::empty" in profiler.stop_and_read(session).names
    assert waited == [second_gpu]


class QueueingDevice:
    """The second GPU. A launch takes the host 8 µs, and its kernel starts when the device is free."""

    host_ms = device_ms = 0.0

    def launch(self, ms):
        self.host_ms += 0.008
        self.device_ms = max(self.device_ms, self.host_ms) + ms

    def event(outer, enable_timing):
        class Event:
            def record(self, stream="of cuda:0"):
                self.ms = max(outer.device_ms * (stream == "of cuda:1"), outer.host_ms)

            def elapsed_time(self, later):
                return later.ms - self.ms

        return Event()


def test_a_pass_quicker_than_its_launch_is_timed_by_the_device(monkeypatch):
    gpu = QueueingDevice()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"of {device}")
    ms = device.queued_ms(lambda: gpu.launch(0.003), lambda: gpu.launch(1), torch.device("cuda", 1))
    assert ms == pytest.approx(0.003)


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_the_ceiling_of_products_needs_little_memory(monkeypatch, dtype):
    held = []
    monkeypatch.setitem(ceilings.MATMUL_SIZES, "meta", ceilings.MATMUL_SIZES["cuda"])
    monkeypatch.setattr(ceilings, "_best_ms", lambda work, _: held.append(3 * work.args[0].nbytes) or 1)
    ceilings._matmul_gflops(torch.device("meta"), dtype)
    assert 0.2 * GB < max(held) < 0.5 * GB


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
    holders, call = [], Worker.ask

    def exclusive(worker, function, *args, **kwargs):
        if function == WorkerSession.build:
            if any(not holder.connection.closed for holder in holders):
                raise WorkerFailure("AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            holders.append(worker)
        return call(worker, function, *args, **kwargs)

    monkeypatch.setattr(Worker, "ask", exclusive)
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


@pytest.mark.parametrize(
    ("kernels", "name", "passes"), [("fused", "aten::_fused_adamw_", 7), ("foreach", "aten::_foreach_lerp_", 3)]
)
@pytest.mark.parametrize("lists_change", [False, True])
def test_ops_on_long_lists_get_their_rates_from_a_traced_step(monkeypatch, kernels, name, passes, lists_change):
    monkeypatch.setattr(line_probe, "start_profile", lambda *_, **__: None)
    monkeypatch.setattr(line_probe, "compiled_graphs", lambda: 0)
    groups = [[torch.ones(1000, dtype=torch.bfloat16) for _ in range(count)] for count in (40, 35, 2)]
    for param in (param for group in groups for param in group):
        param.grad = torch.ones_like(param)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], **{kernels: True})
    optimizer.step()
    session = profiler.start_profile(on_cuda=False)
    optimizer.step()
    trace, probe, readings = profiler.stop_and_read(session), line_probe.LineProbe(True, on_cuda=True), []
    for round_ in range(2):
        probe.run(OptimizerCode(optimizer, Path.cwd()), optimizer.step)
        readings.append(probe.reading(round_, ()))
        if lists_change:
            groups[0][0].grad = None
    observed = Observations(None, {}, TYPICAL_COST, lines=readings)
    profile = profile_optimizer(trace, "Optimizer.step#AdamW.step", lambda *known: (known[-1], observed), Ceilings())
    row = by_name(profile.step.ops)[name]
    moved = row.rate and row.rate.gbps * 1e6 * sum(inputs.total_ms for inputs in row.inputs)
    assert (moved == pytest.approx(passes * 77 * 2000, rel=0.01)) != lists_change


class QueuedDevice:
    """Marks times as CUDA events do: each when the device has done all that was launched before it."""

    done_ms = 0.0

    def __init__(self, *_):
        self.marks = []

    @classmethod
    def launch(cls, host_ms, device_ms):
        CLOCK.spend(host_ms)
        cls.done_ms = max(cls.done_ms, 1000 * CLOCK() - host_ms) + device_ms

    @classmethod
    def synchronize(cls, _):
        CLOCK.seconds = max(CLOCK(), cls.done_ms / 1000)

    def mark(self):
        self.marks.append(max(self.done_ms, 1000 * CLOCK()))

    def lengths_ms(self):
        return [end - start for start, end in itertools.pairwise(self.marks)]


class LaunchBound(torch.optim.SGD):
    def step(self):
        QueuedDevice.launch(host_ms=10, device_ms=2)
        super().step()


class InThisProcess:
    def __init__(self, session):
        self.session = session

    def call(self, function, *args):
        return [getattr(self.session, function.rpartition(".")[2])(*args)]


def running_as_on_cuda(optimizer, workload=None, **measuring):
    session, job = built(optimizer, workload)
    environment = msgspec.structs.replace(job.workload_info.environment, device="cuda:0")
    job = replace(job, workload_info=replace(job.workload_info, environment=environment), looks_ahead=False)
    return session, RunningJob(Measurement(job, **measuring), InThisProcess(session))


def test_launches_that_the_backward_pass_hides_are_in_the_step_alone_and_not_in_an_iteration(monkeypatch):
    monkeypatch.setattr(stepper, "LapTimer", QueuedDevice)
    monkeypatch.setattr(device, "synchronize", QueuedDevice.synchronize)
    session, job = running_as_on_cuda({"target": LaunchBound}, {"model": "mlp", "options": {"width": 4}})
    passes = session.built.workload.forward_backward
    session.built.workload.forward_backward = lambda: (passes(), QueuedDevice.launch(host_ms=5, device_ms=38))
    job.warm_up()
    for _ in range(3):
        job.take_turn()
    result = timed_result(job.measurement)
    assert (result.time.amortized_ms, result.added_ms, result.training_step_share) == pytest.approx((10, 2, 0.05))
    assert _round_times(result, job.measurement).step_ms == pytest.approx([2] * 3)


def test_on_cuda_a_step_of_very_many_calls_is_profiled_without_shapes_or_lines(monkeypatch, tmp_path):
    monkeypatch.setattr(pacing, "MANY_EVENTS", 0)
    monkeypatch.setattr(pacing, "MAX_MARKED_EVENTS", 0)
    monkeypatch.setattr(pacing, "TINY_EVENT_MS", 1000)
    _, job = running_as_on_cuda(scripted(ms=100.0), trace_path=tmp_path / "trace.json", with_windows=True)
    job.warm_up()
    job.take_turn()
    job.profile()
    trace = (tmp_path / "trace.json").read_text()
    assert ("aten::add_" in trace, "Input Dims" in trace, job.measurement.line_readings) == (True, False, [])


def test_each_rank_touches_only_its_own_gpu_and_more_ranks_than_gpus_are_refused(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    config = ConfigSource.open({"workload": {"shapes": [[2]]}}).resolve()
    assert (hardware.set_up(config, RankPlace(3, 4, 1, 2)), chosen) == (torch.device("cuda", 1), [1])
    with pytest.raises(ConfigError, match="3 ranks need as many GPUs, and this machine has 2"):
        hardware.set_up(config, RankPlace(0, 3, 0, 3))
