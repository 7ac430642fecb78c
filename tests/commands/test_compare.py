import gzip
import json

import pytest
from helpers import DATA, op, write_trace

from profiler_suite import compare

STORED = DATA / "run-v1"

NAME = "root_inverse_shampoo"


def edited(tmp_path, edit):
    document = json.loads((STORED / "results.json").read_text())
    edit(document, next(result for result in document["optimizers"] if result["name"] == NAME))
    (tmp_path / "new.json").write_text(json.dumps(document))
    return tmp_path / "new.json"


def scale_time(result, factor, probe=1):
    timing = result["time"]
    timing |= {
        "amortized_ms": factor * timing["amortized_ms"],
        "amortized_ci_ms": [factor * ms for ms in timing["amortized_ci_ms"]],
    }
    for turn in result["turns"]:
        turn["probe_ms"] *= probe


@pytest.mark.parametrize(
    ("edit", "flags", "verdict", "code"),
    [
        (lambda document, result: None, [], "unchanged", 0),
        (lambda document, result: scale_time(result, 2), [], "regressed", 1),
        (lambda document, result: scale_time(result, 2), ["--time-tolerance", "300%"], "unchanged", 0),
        (lambda document, result: scale_time(result, 0.5), [], "improved", 0),
        (lambda document, result: scale_time(result, 1.12), [], "inconclusive", 0),
        (lambda document, result: scale_time(result, 1.12), ["--strict"], "inconclusive", 1),
        (lambda document, result: scale_time(result, 2, probe=2), [], "inconclusive", 0),
        (
            lambda document, result: result["memory"].update(state_bytes=int(1.08 * result["memory"]["state_bytes"])),
            [],
            "regressed",
            1,
        ),
        (
            lambda document, result: result["memory"].update(peak_bytes=int(1.08 * result["memory"]["peak_bytes"])),
            [],
            "regressed",
            1,
        ),
        (
            lambda document, result: result["memory"].update(peak_bytes=int(1.04 * result["memory"]["peak_bytes"])),
            [],
            "unchanged",
            0,
        ),
        (lambda document, result: result.update(status="failed", error="boom", time=None), [], "regressed", 1),
        (lambda document, result: result.update(status="invalid", error="no work"), [], "regressed", 1),
        (lambda document, result: document["optimizers"].remove(result), [], "regressed", 1),
        (
            lambda document, result: (scale_time(result, 2), document["environment"].update(threads=64)),
            [],
            "inconclusive",
            0,
        ),
        (
            lambda document, result: (scale_time(result, 2), document["environment"].update(torch="9")),
            ["--judge-time"],
            "regressed",
            1,
        ),
        (lambda document, result: None, ["--max-step-ms", "0.001"], "regressed", 1),
        (lambda document, result: None, ["--max-memory", "1kB"], "regressed", 1),
        (lambda document, result: None, ["--max-memory", "1GiB", "--max-step-ms", "1e6"], "unchanged", 0),
    ],
)
def test_compare_judges_stored_runs(edit, flags, verdict, code, cli, tmp_path):
    outcome = cli("compare", STORED, edited(tmp_path, edit), "--json", *flags)
    assert (json.loads(outcome.out)["verdict"], outcome.code) == (verdict, code)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda document, result: document["parameters"][0].update(shape=[7, 7]), "7×7: 0 against"),
        (lambda document, result: document["config"]["measure"].update(cache="cold"), "measure.cache is warm"),
        (lambda document, result: document.update(schema_version=2), "upgrade profsuite"),
        (lambda document, result: result.update(time="fast"), "damaged"),
        (lambda document, result: result["time"].update(amortized_ms=0), "damaged"),
        (lambda document, result: document.pop("environment"), "damaged"),
    ],
)
def test_incomparable_or_damaged_runs_are_refused(edit, expected, cli, tmp_path):
    assert expected in cli("compare", STORED, edited(tmp_path, edit)).refusal()


@pytest.mark.parametrize(
    "encode",
    [
        lambda document: json.dumps(document).encode("utf-16"),
        lambda document: gzip.compress(json.dumps(document, sort_keys=True).encode()),
        lambda document: json.dumps({"remark": " " * 100_000} | document).encode(),
    ],
    ids=["UTF-16", "sorted and compressed", "known keys come late"],
)
def test_a_stored_result_is_recognised_under_any_name(encode, tmp_path):
    (tmp_path / "artifact").write_bytes(encode(json.loads((STORED / "results.json").read_text())))
    assert compare(STORED, tmp_path / "artifact").verdict == "unchanged"


def test_two_traces_give_an_op_diff_by_name_and_shape_without_a_verdict(tmp_path):
    base = [op("aten::mm", 1, 100, [8, 8]), op("aten::mm", 200, 50, [4, 4]), op("aten::add", 300, 30, [8])]
    new = [op("aten::mm", 1, 400, [8, 8]), op("aten::mm", 500, 50, [4, 4]), op("aten::copy_", 600, 90, [8])]
    result = compare(write_trace(tmp_path / "a.json", base), write_trace(tmp_path / "b.json", new))
    assert result.verdict is None
    assert [(change.name, change.shapes, change.change) for change in result.ops] == [
        ("aten::mm", "8×8", "grew"),
        ("aten::copy_", "8", "appeared"),
        ("aten::add", "8", "vanished"),
    ]


def test_op_times_with_and_without_the_profilers_cost_are_not_compared(tmp_path):
    def edit(document, result):
        result["remainder_ms"] = 0
        for row in result["ops"]:
            for inputs in row["inputs"]:
                inputs["self_ms"] /= 2
        result["ops"][0]["inputs"][0]["calls"] += 1

    comparison = compare(STORED, edited(tmp_path, edit))
    changed = next(optimizer for optimizer in comparison.optimizers if optimizer.name == NAME)
    assert (len(changed.ops), changed.phases) == (1, [])
    assert "by their calls alone" in comparison.notes[-1]
