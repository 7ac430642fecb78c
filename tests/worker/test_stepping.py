import torch
from helpers import by_name

from profiler_suite import inspect_trace
from profiler_suite.config.load import ConfigSource
from profiler_suite.instruments.device import describe_environment
from profiler_suite.protocol import Job, Machine
from profiler_suite.results.common import Ceilings
from profiler_suite.worker.profiling import record_trace
from profiler_suite.worker.subject import Subject
from profiler_suite.workloads.sources import describe

CPU = torch.device("cpu")


def resolve(workload, **rest):
    return ConfigSource.open({"workload": workload, **rest}).resolve()


def test_a_cold_cache_is_flushed_outside_the_step_with_twice_its_size():
    config, environment = resolve({"shapes": [[4]]}, measure={"cache": "cold"}), describe_environment(CPU)
    machine = Machine(environment, describe(config, CPU), Ceilings(), None)
    subject = Subject(Job(config, config.optimizers[0], machine), CPU, lambda limit: None)
    with torch.profiler.profile(record_shapes=True) as profile:
        subject.step()
    flush = next(event for event in profile.events() if event.name == "aten::sum")
    step = next(event for event in profile.events() if event.name.startswith("Optimizer.step"))
    assert 4 * flush.input_shapes[0][0] == 2 * environment.cache_bytes
    assert flush.time_range.end < step.time_range.start


def test_the_timers_waits_for_the_device_stay_out_of_a_wrappers_step(tmp_path, monkeypatch):
    monkeypatch.setattr("profiler_suite.instruments.device.synchronize", lambda device: torch.eye(1))
    config = ConfigSource.open({"workload": {"shapes": [[4]]}, "optimizers": [{"target": "planted.Wrapper"}]}).resolve()
    machine = Machine(describe_environment(CPU), describe(config, CPU), Ceilings(), None)
    record_trace(Subject(Job(config, config.optimizers[0], machine), CPU, lambda _: None), tmp_path / "t.json", 1e6)
    (trace,) = inspect_trace(tmp_path / "t.json").traces
    assert "aten::eye" in by_name(trace.ops)
    assert {"aten::eye", "aten::mul_"} & set(by_name(trace.optimizer_steps[0].ops)) == {"aten::mul_"}
