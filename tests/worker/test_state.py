import torch

from profiler_suite.worker.instruments import state_counter as state


def test_checking_the_parameters_needs_little_memory(monkeypatch):
    monkeypatch.setattr(state, "SUM_ELEMENTS", 100)
    param = torch.ones(100, 100, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert state.fingerprint([param]) == [10_000]
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < param.nbytes / 10
