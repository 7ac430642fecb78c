from helpers import write_config

from profiler_suite import store
from profiler_suite.config.load import ConfigSource


def test_verify_measures_each_remedy_and_its_lines_can_be_pasted(cli, tmp_path):
    workload, defaults = {"shapes": [{"shape": [8, 8], "count": 60}]}, {"batch_blocks": False}
    config = write_config(tmp_path, workload=workload, defaults=defaults, optimizers=["adagrad"])
    outcome = cli("analyze", "--config", config, "--verify", "--out", "run")
    (result,) = store.load(tmp_path / "run").optimizers
    (trial,) = result.trials
    assert (trial.settings, trial.changes_results, trial.state_bytes_change) == ({"batch_blocks": True}, False, 0)
    assert next(f for f in result.findings if f.id == "dispatch_bound").measured_speedup == trial.speedup
    assert trial.speedup_ci[0] <= trial.speedup <= trial.speedup_ci[1]
    assert trial.outcome in outcome.out
    config.write_text("workload: {shapes: [[4]]}\n" + trial.config_lines)
    assert ConfigSource.open(config).resolve().optimizers[0].options == {"batch_blocks": True}
