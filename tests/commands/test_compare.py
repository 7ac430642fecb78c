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
        (lambda d, r: None, [], "unchanged", 0),
        (lambda d, r: scale_time(r, 2), [], "regressed", 1),
        (lambda d, r: scale_time(r, 2), ["--time-tolerance", "300%"], "unchanged", 0),
        (lambda d, r: scale_time(r, 0.5), [], "improved", 0),
        (lambda d, r: scale_time(r, 1.12), [], "inconclusive", 0),
        (lambda d, r: scale_time(r, 1.12), ["--strict"], "inconclusive", 1),
        (lambda d, r: scale_time(r, 2, probe=2), [], "inconclusive", 0),
        (lambda d, r: r["memory"].update(state_bytes=int(1.08 * r["memory"]["state_bytes"])), [], "regressed", 1),
        (lambda d, r: r["memory"].update(peak_bytes=int(1.08 * r["memory"]["peak_bytes"])), [], "regressed", 1),
        (lambda d, r: r["memory"].update(peak_bytes=int(1.04 * r["memory"]["peak_bytes"])), [], "unchanged", 0),
        (lambda d, r: r.update(status="failed", error="boom", time=None), [], "regressed", 1),
        (lambda d, r: r.update(status="invalid", error="no work"), [], "regressed", 1),
        (lambda d, r: d["optimizers"].remove(r), [], "regressed", 1),
        (lambda d, r: (scale_time(r, 2), d["environment"].update(threads=64)), [], "inconclusive", 0),
        (lambda d, r: (scale_time(r, 2), d["environment"].update(torch="9")), ["--judge-time"], "regressed", 1),
        (lambda d, r: None, ["--max-step-ms", "0.001"], "regressed", 1),
        (lambda d, r: None, ["--max-memory", "1kB"], "regressed", 1),
        (lambda d, r: None, ["--max-memory", "1GiB", "--max-step-ms", "1e6"], "unchanged", 0),
    ],
)
def test_compare_judges_stored_runs(edit, flags, verdict, code, cli, tmp_path):
    outcome = cli("compare", STORED, edited(tmp_path, edit), "--json", *flags)
    assert (json.loads(outcome.out)["verdict"], outcome.code) == (verdict, code)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda d, r: d["parameters"][0].update(shape=[7, 7]), "7×7: 0 against"),
        (lambda d, r: d["config"]["measure"].update(cache="cold"), "measure.cache is warm"),
        (lambda d, r: d.update(schema_version=2), "upgrade profsuite"),
        (lambda d, r: r.update(time="fast"), "damaged"),
        (lambda d, r: r["time"].update(amortized_ms=0), "damaged"),
        (lambda d, r: d.pop("environment"), "damaged"),
    ],
)
def test_incomparable_or_damaged_runs_are_refused(edit, expected, cli, tmp_path):
    assert expected in cli("compare", STORED, edited(tmp_path, edit)).refusal()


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
    changed = next(one for one in comparison.optimizers if one.name == NAME)
    assert (len(changed.ops), changed.phases) == (1, [])
    assert "by their calls alone" in comparison.notes[-1]
