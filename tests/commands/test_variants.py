import pytest

from profiler_suite.commands.variants import ineffective_key_notes, make_variants
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import combinations


@pytest.mark.parametrize(("optimizer", "idle"), [("muon", ["`defaults.epsilon`"]), ("soap", [])])
def test_a_varied_key_that_changes_nothing_is_named(optimizer, idle):
    source = ConfigSource.open({"workload": {"model": "mlp"}, "optimizers": [optimizer]})
    grid = combinations({"defaults.epsilon": [1e-6, 1e-8], "defaults.lr": [0.1, 0.2], "seed": [1]})
    assert [note.split()[0] for note in ineffective_key_notes(make_variants(source, grid))] == idle
