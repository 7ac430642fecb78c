import csv

from helpers import write_config

from profiler_suite import store
from profiler_suite.experiments import variants


def test_a_sweep_survives_a_failed_point_and_resumes_after_an_interruption(cli, tmp_path, monkeypatch):
    config, measured, real = write_config(tmp_path, optimizers=["adagrad"]), [], variants.measure_config

    def interrupt_once(config, *rest, **options):
        measured.append(config.workload.shapes[0].shape[0])
        if measured == [8, 32]:
            raise KeyboardInterrupt
        return real(config, *rest, **options)

    monkeypatch.setattr(variants, "measure_config", interrupt_once)
    command = "sweep", "--config", config, "--vary", "workload.shapes.0.size=8,0,32,9999999"
    assert cli(*command).code == 130
    assert cli(*command).code == 3
    assert measured == [8, 32, 32, 9999999]
    (folder,) = (tmp_path / "traces").iterdir()
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [(row["status"], row["state_bytes"]) for row in rows] == [
        ("ok", "512"),
        ("failed", ""),
        ("ok", "8192"),
        ("failed", ""),
    ]
    assert store.load(folder).trends[0].exponent is not None
    assert {path.name for path in (folder / "plots").iterdir()} == {"cost-1.svg", "pareto.svg"}
    assert "--force" in cli("sweep", "--config", config, "--vary", "seed=1,2", "--out", folder).refusal()


def test_a_misspelt_key_is_refused_before_any_point(cli, tmp_path):
    outcome = cli("sweep", "--config", write_config(tmp_path), "--vary", "defaults.epsilom=1,2")
    assert "did you mean 'epsilon'" in outcome.refusal()
