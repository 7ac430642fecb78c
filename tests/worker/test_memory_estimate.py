import pytest
import torch
from simulated import built

from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.jobs import job_for
from profiler_suite.preconditioners.threads import unshared_refreshes
from profiler_suite.worker.calls import WorkerSession
from profiler_suite.worker.memory import optimizer_memory

SHAPES = {"shapes": [{"shape": [40, 24], "count": 9}, [24, 50], {"shape": [24], "count": 3}]}
TRANSFORMER = {"model": "transformer", "options": {"width": 24, "layers": 2, "vocab": 50, "context": 4, "batch": 2}}
HUGE = 10**5  # a matrix with sides so long takes 40 GB


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("profiler_suite.worker.memory.small_scale_run.WATCHED_STEPS", 50)
    monkeypatch.setattr("profiler_suite.worker.memory.small_scale_run.MIN_WATCHED_STEPS", 50)
    monkeypatch.setattr("profiler_suite.worker.memory.small_scale_run.MAX_SHORTENABLE_WATCH_S", 0.5)
    monkeypatch.setattr(
        "profiler_suite.worker.memory.dry_run.live_tensors", list
    )  # slow in a process as full as this one


def estimates(entry, workload=SHAPES, device="cpu", limit_bytes=10**8):
    config = ConfigSource.open({"device": "cpu", "workload": workload, "optimizers": [entry]}).resolve()
    job = job_for(config, config.optimizers[0], WorkerSession().describe_workload(config, with_ceilings=False))
    return WorkerSession().estimate_memory(job, device, limit_bytes)


def real_state_bytes(entry, workload, steps=45):
    session, _ = built(entry, workload)
    for _ in range(steps):
        session.stepper.step()
    return sum(session.final_state().by_part)


@pytest.mark.parametrize("whole_ops", [0, 10**9], ids=["added up", "whole"])
@pytest.mark.parametrize(
    "target",
    [
        "torch.optim.Adafactor",
        "pytorch_optimizer.SOAP",
        "pytorch_optimizer.Prodigy",
        *(f"hard_to_estimate.{name}" for name in ("Late", "Window", "NeedsValues", "SharesByShape", "Pairwise")),
    ],
)
def test_state_is_exactly_that_of_a_real_run(target, whole_ops, monkeypatch):
    monkeypatch.setattr(optimizer_memory, "MAX_WHOLE_OPS", whole_ops)
    (memory,) = estimates({"target": target})
    assert memory.state_bytes == real_state_bytes({"target": target}, SHAPES) > 0
    assert memory.state_adds_up == memory.work_adds_up == (target != "hard_to_estimate.Pairwise")


@pytest.mark.parametrize(
    "entry",
    [
        {"target": "hard_to_estimate.by_layer", "receives": "named_parameters"},
        {"target": "hard_to_estimate.by_attribute", "receives": "model"},
        {"target": "pytorch_optimizer.AdamMini", "receives": "model", "options": {"num_embeds": 24, "num_heads": 4}},
        {"name": "soap", "rest": {"target": "torch.optim.Adafactor"}},
    ],
)
def test_targets_that_go_by_names_or_modules_and_splits_are_exact(entry):
    assert sum(memory.state_bytes for memory in estimates(entry, TRANSFORMER)) == real_state_bytes(
        entry, TRANSFORMER, 3
    )


@pytest.mark.parametrize(
    ("target", "state_elements", "is_whole"),
    [
        ("torch.optim.Adafactor", 2 * HUGE + 1, False),  # it calls .item()
        ("hard_to_estimate.Late", HUGE**2, True),
        ("hard_to_estimate.Rare", HUGE**2, False),
    ],
)
def test_nothing_of_the_models_size_is_allocated(target, state_elements, is_whole):
    (memory,) = estimates({"target": target}, {"shapes": [[HUGE, HUGE]]})
    assert (memory.state_bytes, memory.tensors["shapes.0"].is_whole) == (4 * state_elements, is_whole)


def test_late_snapshots_are_counted_up_to_their_limit():
    (memory,) = estimates({"target": "hard_to_estimate.Snapshots", "options": {"kept": 10}}, {"shapes": [[HUGE, HUGE]]})
    assert memory.state_bytes == 10 * 4 * HUGE**2


@pytest.mark.parametrize(("options", "copies"), [({}, 1), ({"switch": 2_500_000}, 2)])
def test_state_that_appears_thousands_of_steps_later_is_counted(options, copies):
    (memory,) = estimates({"target": "hard_to_estimate.VeryLate", "options": options}, {"shapes": [[HUGE, HUGE]]})
    assert memory.state_bytes == copies * 4 * HUGE**2 + 4


@pytest.mark.parametrize(
    ("entry", "workload", "reason"),
    [
        ({"target": "hard_to_estimate.NeedsValues"}, {"shapes": [[HUGE, HUGE]]}, "needs real tensors"),
        ({"target": "planted.Leaks"}, SHAPES, "still grows"),
        ({"target": "hard_to_estimate.Snapshots"}, SHAPES, "still grows"),
        ({"target": "hard_to_estimate.Hooks", "receives": "model"}, TRANSFORMER, "hooks into"),
    ],
)
def test_memory_that_cannot_be_counted_is_not_guessed(entry, workload, reason):
    assert reason in estimates(entry, workload)[0]


@pytest.mark.parametrize("whole_ops", [0, 10**9], ids=["added up", "whole"])
@pytest.mark.parametrize(
    ("device", "options", "tensors"), [("cpu", {}, 3), ("cuda", {}, 20), ("cuda", {"fused": True}, 0)]
)
def test_temporaries_are_those_of_the_path_that_the_device_takes(device, options, tensors, whole_ops, monkeypatch):
    monkeypatch.setattr(optimizer_memory, "MAX_WHOLE_OPS", whole_ops)
    (memory,) = estimates(
        {"name": "adamw", "options": options}, {"shapes": [{"shape": [1000, 250], "count": 20}]}, device
    )
    assert memory.transient_bytes == pytest.approx(tensors * 10**6, abs=10**5)


@pytest.mark.parametrize("name", ["adagrad", "root_inverse_shampoo", "soap"])
def test_a_built_ins_temporaries_are_close_to_a_real_steps(name):
    entry = {"name": name, "options": {"max_preconditioner_dim": 32, "precondition_frequency": 2}}
    workload = {"shapes": [{"shape": [64, 100], "count": 6}]}
    session, _ = built(entry, workload)
    for _ in range(3):
        session.stepper.step()
    with unshared_refreshes(), torch.profiler.profile(profile_memory=True) as profile:  # it sees one thread's memory
        session.stepper.parts[0].step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    rise = torch.tensor([0] + [event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    (memory,) = estimates(entry, workload)
    assert memory.scratch_bytes + memory.transient_bytes == pytest.approx(
        session.final_state().scratch_bytes + int(rise), rel=0.1
    )
