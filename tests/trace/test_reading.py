"""One trace file in every form, whole and damaged."""

import gzip
import json
import random
from unittest import mock

import msgspec
import numpy as np
import pytest
from helpers import DATA, by_name, event, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import TraceError, inspect_trace
from profiler_suite.analysis.events.totals import total_figures
from profiler_suite.trace import scanner, source
from profiler_suite.trace.event_arrays import nest
from profiler_suite.trace.intervals import IntervalSet
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.reader import read_trace

DAMAGED = DATA / "damaged"
EXPECTED = json.loads((DAMAGED / "expected.json").read_text())
BASE = json.loads((DAMAGED / "base.json").read_text())
TRICKY = ['"}, {"ph": "X", "name": "', "], [", "\\", '\\"', "é漢", '{"traceEvents": [']


def figures(path, **options):
    return total_figures(read_trace(path, **options), "trace")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "trace.json"


@pytest.mark.parametrize(("name", "answer"), EXPECTED["files"].items())
def test_damaged_files_give_their_known_answer(name, answer, cli):
    outcome = cli("inspect", DAMAGED / name, "--json")
    if answer == "error":
        assert {"no_e": "no events", "zero": "is empty", "not_": "not a profiler trace"}[name[:4]] in outcome.refusal()
        return
    trace, expected = json.loads(outcome.out)["traces"][0], EXPECTED["answers"][answer]
    assert {k["name"]: k["total_us"] for k in trace["kernels"]} == {
        name: kernel["total_us"] for name, kernel in expected["kernels"].items()
    }
    assert {
        op["name"]: {"calls": op["calls"], "total_us": op["total_cpu_us"], "self_us": op["self_cpu_us"]}
        for op in trace["ops"]
    } == expected["cpu_ops"]
    assert {op["name"]: op["self_device_us"] for op in trace["ops"] if op["self_device_us"]} == (
        expected["ops_by_device_time"]
    )
    assert (trace["device_busy_us"], trace["span_us"]) == (expected["device_busy_us"], 1000)
    assert trace["partial"] == (answer == "cut")
    assert bool(trace["warnings"]) == (name not in ("base.json", "bare_array.json", "bom.json"))


def numbers_as_strings(value):
    if isinstance(value, dict):
        return {key: numbers_as_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(numbers_as_strings, value))
    return str(value) if isinstance(value, int | float) else value


FORMS = {
    "minified": lambda: json.dumps(BASE, separators=(",", ":")).encode(),
    "sorted keys, CRLF": lambda: json.dumps(BASE, sort_keys=True, indent="\t").replace("\n", "\r\n").encode(),
    "utf-8 with a BOM": lambda: json.dumps(BASE).encode("utf-8-sig"),
    "utf-16": lambda: json.dumps(BASE).encode("utf-16"),
    "utf-16 without a BOM": lambda: json.dumps(BASE).encode("utf-16-be"),
    "gzip under a plain name": lambda: gzip.compress(json.dumps(BASE).encode()),
    "two gzip members": lambda: b"".join(gzip.compress(part.encode()) for part in json.dumps(BASE).partition("relu")),
    "numbers as strings": lambda: json.dumps(numbers_as_strings(BASE)).encode(),
    "reversed events": lambda: json.dumps(BASE | {"traceEvents": BASE["traceEvents"][::-1]}).encode(),
    "a decoy in the header": lambda: json.dumps({"a": {"traceEvents": [1]}, "b": TRICKY} | BASE).encode(),
    "null arguments": lambda: json.dumps(BASE).replace('{"name": "python"}', "null").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_does_not_change_the_answer(form, scratch):
    scratch.write_bytes(FORMS[form]())
    assert figures(scratch) == figures(DAMAGED / "base.json")


@pytest.mark.parametrize("ending", ["]", "", ",\n"])
def test_a_bare_list_need_not_be_closed(ending, scratch):
    scratch.write_text(json.dumps(BASE["traceEvents"])[:-1] + ending)
    assert figures(scratch) == msgspec.structs.replace(figures(DAMAGED / "base.json"), rank=None, world_size=None)


SPANS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20), st.integers(0, 12)), min_size=1, max_size=40)


@given(SPANS)
def test_nesting_matches_a_naive_oracle(spans):
    spans = sorted(((thread, start, start + length) for thread, start, length in spans), key=lambda s: (*s[:2], -s[2]))
    expected = [
        max((j for j, (t, _, e) in enumerate(spans[:i]) if t == thread and e > start and e >= end), default=-1)
        for i, (thread, start, end) in enumerate(spans)
    ]
    assert nest(*np.array(spans).T).tolist() == expected


@given(SPANS)
def test_a_union_counts_each_moment_once(spans):
    _, start, length = np.array(spans).T
    assert IntervalSet.of(start, start + length).length == len({t for _, s, n in spans for t in range(s, s + n)})


@given(SPANS, st.integers(1, 3000), st.randoms(use_true_random=False))
def test_chunk_size_and_event_order_do_not_change_the_answer(scratch, spans, chunk_bytes, rng):
    events = [
        event(rng.choice(TRICKY), start, length, tid=thread, nested=[{"ph": 1}, {"ph": 2}])
        for thread, start, length in spans
    ]
    expected = figures(write_trace(scratch, events))
    assert expected.warnings == []
    assert {op.name for op in expected.ops} == {written["name"] for written in events}
    rng.shuffle(events)
    with mock.patch.object(scanner, "CHUNK_BYTES", chunk_bytes):
        assert figures(write_trace(scratch, events)) == expected


@pytest.mark.parametrize("nested", [[], [{"ph": n} for n in range(200)]], ids=["true starts", "false starts"])
def test_reading_in_parts_gives_the_same_answer(scratch, nested):
    events = [event(f"op{n % 7}", 10 * n + 1, n % 25, nested=nested) for n in range(300)]
    write_trace(scratch, events, distributedInfo={"rank": 3})
    assert figures(scratch, parts=3) == figures(scratch, parts=1)
    assert figures(scratch).rank == 3


@pytest.mark.parametrize("packed", [False, True])
def test_a_file_cut_at_any_byte_is_partial_or_refused(scratch, packed):
    whole = json.dumps(BASE, separators=(",", ":")).encode()
    whole = gzip.compress(whole) if packed else whole
    busy = 0
    for length in range(0, len(whole), 1 if packed else 3):
        scratch.write_bytes(whole[:length])
        try:
            trace = inspect_trace(scratch).traces[0]
        except TraceError:
            assert busy == 0
            continue
        assert trace.partial
        assert trace.device_busy_us >= busy
        busy = trace.device_busy_us
    assert busy == 400


def test_random_damage_never_escapes_as_another_error(scratch):
    rng, whole, read = random.Random(0), (DAMAGED / "base.json").read_bytes(), 0
    for _ in range(400):
        at = rng.randrange(len(whole))
        scratch.write_bytes(
            whole[:at] + bytes(rng.choices(b'"\\{}[],:\xff\x00e9- ', k=2)) + whole[at + rng.randrange(3) :]
        )
        try:
            trace = inspect_trace(scratch).traces[0]
        except TraceError:
            continue
        read += 1
        # Of 5 calls, one fault costs one; or two, with a warning, where it joins two events.
        assert trace.partial or sum(op.calls for op in trace.ops) >= (3 if trace.warnings else 4)
    assert read > 300


@pytest.mark.parametrize("name", ["C:\\dir\\", 'say "a", "b"', 'd["k"]', "a\tb"])
def test_a_damaged_name_is_read_as_it_was_written(scratch, name):
    scratch.write_text(json.dumps([event("NAME", 1, 5), event("next", 9, 1)]).replace("NAME", name))
    assert by_name(figures(scratch).ops).keys() == {name, "next"}


def test_one_damaged_event_leaves_the_rest_on_the_fast_path(scratch, monkeypatch):
    events = [event("BAD" if n == 5000 else "op", n + 1, 1) for n in range(10_000)]
    scratch.write_text(json.dumps(events).replace("BAD", 'a"b'))
    singly, original = [], scanner.Scanner._single_event
    monkeypatch.setattr(scanner.Scanner, "_single_event", lambda *args: singly.append(1) or original(*args))
    assert sum(op.calls for op in figures(scratch).ops) == 10_000
    assert len(singly) < 30


def test_epoch_times_keep_their_nanoseconds(scratch):
    text = json.dumps([event("parent", "1712195495519689.047", 10.001), event("child", "1712195495519698.960", 0.088)])
    scratch.write_text(text.replace('"17', "17").replace('", "dur', ', "dur'))
    assert by_name(figures(scratch).ops)["parent"].self_cpu_us == pytest.approx(9.913)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: b'[{"ph": "X", "name": "' + b"a" * (33 << 20) + b'"}]', "larger than the limit"),
        (lambda: b'[{"args": {"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}}]", "nests deeper"),
        (lambda: gzip.compress(b"[" + b" " * (40 << 20)), "white space"),
        (lambda: gzip.compress(b"[" + b'{"ph": "M"},' * 500_000), "unpacks past"),
        (lambda: b"[1, 2, 3]", "not a profiler trace"),
        (lambda: b'[{"city": "Oslo"}]', "not a PyTorch profiler trace"),
        (lambda: b"\x89PNG\r\n", "not a profiler trace"),
    ],
)
def test_files_past_the_limits_are_refused(scratch, content, expected, monkeypatch):
    if expected == "unpacks past":
        monkeypatch.setattr(source, "RATIO_EXEMPT_BYTES", 1 << 20)
    scratch.write_bytes(content())
    with pytest.raises(TraceError, match=expected):
        read_trace(scratch, parts=1)


def test_our_own_note_is_read_with_its_numbers_as_strings(tmp_path):
    note = numbers_as_strings({"schedules": [{"period": 10, "refresh_share": 0.1}], "costliest": 0})
    (tmp_path / "t.json").write_text(json.dumps(BASE | {"profsuite": note}))
    assert [schedule.period for schedule in recorded_in(read_trace(tmp_path / "t.json")).schedules] == [10]
