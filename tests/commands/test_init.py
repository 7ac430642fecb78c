from profiler_suite.config.load import ConfigSource


def test_init_writes_a_config_once(cli):
    assert cli("init", "mine").code == 0
    assert ConfigSource.open("mine.yaml").resolve().name == "mine"
    assert "--force" in cli("init", "mine").refusal()
