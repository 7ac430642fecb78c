"""Configs as people write them, with overrides, and what a wrong one is told."""

import pytest
from helpers import write_config
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import ConfigError
from profiler_suite.config.load import BUNDLED, ConfigSource, find_config
from profiler_suite.config.overrides import parse_assignment
from profiler_suite.config.written import as_written
from profiler_suite.config.yaml_text import parse_yaml

WORKLOAD = "workload: {shapes: [[4, 4]]}\n"


def load(tmp_path, text, overrides=None):
    path = tmp_path / "c.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ConfigSource.open(path).resolve(overrides)


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.name)
def test_bundled_configs_are_valid_and_named_by_their_stem(path):
    assert ConfigSource.open(path.name).resolve().name == path.stem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encoding_line_ends_and_letter_case_do_not_matter(tmp_path, encoding):
    text = "# é\r\nWorkload:\r\n  Model: MLP\r\nDEVICE: CPU\r\n"
    text += "defaults: {Epsilon: 1e-8, lr:\xa0'0.5', batch_blocks: off}\r\n"
    config = load(tmp_path, (text + "optimizers: [Root-Inverse-Shampoo]\r\n").encode(encoding))
    options = config.optimizers[0].built_in_options()
    assert (config.workload.model, config.device, options.epsilon, options.batch_blocks) == ("mlp", "cpu", 1e-8, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WORKLOAD + "defaults:\n  precondition_frequncy: 3", r"c.yaml:3: defaults.*did you mean 'precondition_freq"),
        (WORKLOAD + "optimizers:\n  - sgd\n  - adagard", r"c.yaml:4: optimizers.1.*did you mean 'adagrad'"),
        (WORKLOAD + "seed: 1\nseed: 2", r"c.yaml:3: duplicate key 'seed', first set on line 2"),
        (WORKLOAD + "seed: 1\nSeed: 2", "duplicate key"),
        (WORKLOAD + "optimizers: [sgd, SGD]", "duplicate name"),
        (WORKLOAD + "defaults: {precondition_frequency: 0}", "defaults.precondition_frequency: must be a whole"),
        (WORKLOAD + "defaults: {lr: .nan}", "finite"),
        (WORKLOAD + "defaults: {precondition_frequency: 5, start_preconditioning_step: 2}", "at least"),
        (WORKLOAD + "optimizers: [{name: root_inverse_shampoo, options: {method: qr}}]", "options.method"),
        (WORKLOAD + "optimizers: [{target: 'os; rm'}]", "must be an import path"),
        (WORKLOAD + "optimizers: [moun]", "did you mean 'muon'"),
        (
            WORKLOAD + "optimizers:\n  - name: sgd\n    rest: adamw",
            r"c.yaml:4: optimizers.0.rest: .*parameters: hidden",
        ),
        (WORKLOAD + "optimizers:\n  - name: soap\n    rest:\n      nme: x", r"c.yaml:5: optimizers.0.rest.nme.*'name'"),
        (WORKLOAD + "optimizers: [{name: sgd, parameters: [3]}]", "must be hidden, or quoted patterns"),
        (WORKLOAD + "optimizers: [{name: soap, receives: model}]", "is for targets"),
        (WORKLOAD + "optimizers: [{target: a.b, receives: modle}]", "did you mean 'model'"),
        (WORKLOAD + "top_k: true", "whole number"),
        ("workload: {shapes: [4, 4]}", r"shapes: \[\[512, 512\]"),
        ("workload: {shapes: [[0]]}", "from 1 up"),
        ("workload: {shapes: [[4]], model: mlp}", "exactly one"),
        ("workload:\n\tmodel: mlp", "not tabs"),
        ("workload: !!python/object/apply:os.getcwd []", "invalid YAML"),
        ("a: &a [*a]", "refers to itself"),
        ("", "is empty"),
        ((WORKLOAD + "name: café").encode("cp1252"), "c.yaml:2: this is not UTF-8"),
        ((WORKLOAD + "a: [*.weight]").encode("utf-16"), "c.yaml:2: .*in quotes"),
        ("seed: 1", "workload: is missing"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", id="large"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
            "expands past 1 MB",
            id="aliases",
        ),
    ],
)
def test_a_bad_config_is_refused_with_its_place_and_a_remedy(tmp_path, text, expected):
    with pytest.raises(ConfigError, match=expected):
        load(tmp_path, text)


def test_a_default_method_reaches_only_the_variants_that_have_it(tmp_path):
    config = load(tmp_path, WORKLOAD + "defaults: {method: qr}")
    assert [spec.built_in_options().method for spec in config.optimizers] == [None, None, "eigh", "eigh", "qr"]


def test_a_presets_options_give_way_to_the_defaults_and_those_to_its_own(tmp_path):
    text = "defaults: {lr: 0.5, epsilon: 0.25}\n"
    text += "optimizers: [{name: SOAP, options: {lr: 2}}, {name: m, preconditioner: muon}]"
    soap, muon = load(tmp_path, WORKLOAD + text, {"optimizers.m.rest.options.lr": 3}).optimizers
    options = soap.built_in_options()
    assert (options.lr, options.epsilon, options.method, soap.parameters) == (2, 0.25, "qr", "hidden")
    assert (muon.target, muon.options["lr"], muon.rest.target, muon.rest.options) == (
        "torch.optim.Muon",
        0.5,
        "torch.optim.AdamW",
        {"lr": 3, "weight_decay": 0.01},
    )


@pytest.mark.parametrize("entry", ["{name: soap, preconditioner: sgd}", "{name: muon, target: torch.optim.SGD}"])
def test_an_entry_that_only_bears_a_presets_name_is_not_one(tmp_path, entry):
    (spec,) = load(tmp_path, WORKLOAD + f"optimizers: [{entry}]").optimizers
    assert (spec.parameters, spec.rest, spec.options) == (None, None, {})


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.name)
def test_a_resolved_config_written_out_resolves_to_itself(path):
    config = ConfigSource.open(path).resolve()
    assert ConfigSource.open(as_written(config)).resolve() == config


def test_overrides_reach_shapes_and_named_optimizers(tmp_path):
    assignments = ["workload.shapes.0.size=8", "workload.shapes.0.count=3", "optimizers.adagrad.options.lr=1e-3"]
    config = load(tmp_path, WORKLOAD, dict(parse_assignment(text, "--set") for text in assignments))
    assert (config.workload.shapes[0].shape, config.workload.shapes[0].count) == ((8, 8), 3)
    assert [spec.options.get("lr") for spec in config.optimizers[:2]] == [None, 1e-3]
    assert parse_assignment("k=[2,2],[4,4]", "--vary", many=True) == ("k", [[2, 2], [4, 4]])


def test_a_config_is_looked_up_as_given_then_in_configs_then_bundled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_config("shampoo.yaml").parent == BUNDLED
    for folder in (tmp_path / "configs", tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "shampoo.yaml").touch()
        assert find_config("shampoo.yaml").resolve().parent == folder


KEYS = st.sampled_from(
    [
        "workload",
        "shapes",
        "shape",
        "count",
        "model",
        "options",
        "optimizers",
        "name",
        "defaults",
        "grafting",
        "measure",
        "rest",
        "parameters",
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.floats()
    | st.sampled_from(["sgd", "mlp", "", "muon", "soap", "hidden"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES), st.lists(KEYS | st.just("0"), min_size=1, max_size=4), VALUES)
def test_any_document_gives_a_config_or_a_one_line_error(document, key, value):
    try:
        config = ConfigSource.open({"workload": {"shapes": [[2]]}} | document).resolve({".".join(key): value})
    except ConfigError as error:
        assert "\n" not in str(error)
    else:
        assert config.optimizers


@given(st.text("ab:-[]{},&*!|>'\"#%? \n\t1e.", max_size=30))
def test_any_text_parses_or_gives_a_one_line_error(text):
    try:
        assert isinstance(parse_yaml(text, "c.yaml")[1], dict)
    except ConfigError as error:
        assert "\n" not in str(error)


def test_only_can_name_a_set_up_where_the_config_lists_no_optimizers():
    config = ConfigSource.open({"workload": {"model": "mlp"}}).resolve(only=["Muon", "sgd"])
    assert [spec.name for spec in config.optimizers] == ["sgd", "muon"]


def test_an_override_reaches_a_set_up_that_only_the_command_line_names():
    source = ConfigSource.open({"workload": {"model": "mlp"}})
    assert source.resolve({"optimizers.muon.options.lr": 0.5}, only=["muon"]).optimizers[0].options["lr"] == 0.5


def test_an_override_finds_a_target_that_is_written_with_a_colon():
    source = ConfigSource.open({"workload": {"model": "mlp"}, "optimizers": [{"target": "torch.optim:AdamW"}]})
    assert source.resolve({"optimizers.adamw.options.lr": 0.5}).optimizers[0].options == {"lr": 0.5}


def test_the_default_learning_rate_reaches_every_part_of_a_named_set_up_and_no_other_target():
    document = {"workload": {"model": "mlp"}, "optimizers": ["muon", {"target": "torch.optim.AdamW"}]}
    muon, target = ConfigSource.open(document | {"defaults": {"lr": "5e-2", "epsilon": 1}}).resolve().optimizers
    assert (muon.options["lr"], muon.rest.options, target.options) == (0.05, {"lr": 0.05, "weight_decay": 0.01}, {})


@pytest.mark.parametrize("value", ["*.up.weight", "[hidden,!*.up.weight]"])
def test_a_bare_pattern_is_told_to_be_quoted(value):
    with pytest.raises(ConfigError, match="in quotes"):
        parse_assignment(f"optimizers.muon.parameters={value}", "--set")


@given(st.sampled_from(["no", "off", "false", "yes", "on", "true"]), st.sampled_from([str.lower, str.upper, str.title]))
def test_a_bare_word_among_options_is_a_flag_and_a_quoted_one_is_text(word, case):
    written = case(word)
    key, entry = parse_assignment(
        f"optimizers.0={{name: {written}, options: {{a: [{written}], b: '{written}'}}}}", "--set"
    )
    assert entry == {"name": entry["name"], "options": {"a": [word in ("yes", "on", "true")], "b": written}}
    assert entry["name"] == written or word in ("true", "false")
    assert parse_assignment(f"{key}.options.a={written}", "--set")[1] is entry["options"]["a"][0]


def test_a_tuple_among_options_is_refused():
    with pytest.raises(ConfigError, match="no tuples"):
        parse_assignment("workload.options={betas: (0.9, 0.99)}", "--set")


def test_none_among_options_is_null_only_as_python_spells_it():
    assert parse_assignment("workload.options={a: None, b: none}", "--set")[1] == {"a": None, "b": "none"}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"name": "adamw", "options": {"amsgrad": "no"}}, "amsgrad must be true or false"),
        ({"name": "adamw", "options": {"foreach": "none"}}, "foreach must be true or false"),
        ({"name": "muon", "options": {"adjust_lr_fn": False}}, "put the word in quotes"),
    ],
)
def test_text_for_a_flag_and_a_flag_for_text_are_refused(cli, tmp_path, entry, cause):
    assert cause in cli("estimate", "--config", write_config(tmp_path, optimizers=[entry]), "--memory-only").refusal()


@pytest.mark.parametrize(
    "entry", ["muon", {"name": "muon", "rest": "adamw"}, {"name": "muon", "rest": {"preconditioner": "sgd"}}]
)
def test_an_override_of_a_target_replaces_the_name_that_stood_there(entry):
    source = ConfigSource.open({"workload": {"model": "mlp"}, "optimizers": [entry]})
    (muon,) = source.resolve({"optimizers.muon.rest.target": "torch.optim.SGD"}).optimizers
    assert (muon.target, muon.rest.name, muon.rest.options) == ("torch.optim.Muon", "SGD", {})
    assert (
        source.resolve({"optimizers.muon.target": "torch.optim.SGD", "optimizers.muon.rest": None}).optimizers[0].target
        == "torch.optim.SGD"
    )


def test_every_part_of_every_named_set_up_has_the_same_rate_and_decay():
    config = ConfigSource.open(
        {"workload": {"model": "mlp"}, "optimizers": ["adamw", "muon", "shampoo", "soap"]}
    ).resolve()
    parts = [part for spec in config.optimizers for part in spec.chain()]
    assert {(part.options["lr"], part.options["weight_decay"]) for part in parts} == {(0.001, 0.01)}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"workload": {"huggingface": "x", "batch": 2}}, "needs workload.sequence too"),
        ({"workload": {"model": "mlp", "batch": 2}}, "set workload.options.batch instead"),
        ({"workload": {"shapes": [[2]], "lora": {"rank": 2}}}, "is for a huggingface workload"),
        ({"workload": {"huggingface": "x", "lora": {"rank": 2, "modules": []}}}, "a list of names"),
        ({"workload": {"model": "mlp"}, "mixed_precision": "bf16"}, "autocast, master_weights"),
        ({"workload": {"model": "mlp"}, "mixed_precision": "autocast", "dtype": "float64"}, "does not go with"),
    ],
)
def test_keys_of_a_training_set_up_that_do_not_go_together_are_refused(config, cause):
    with pytest.raises(ConfigError, match=cause):
        ConfigSource.open(config).resolve()
