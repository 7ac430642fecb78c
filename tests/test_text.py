"""Whatever is printed must read back as the value that it stands for."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from profiler_suite import text
from profiler_suite.text import unique_slugs

VALUES = st.floats(1e-3, 1e15) | st.integers(1, 10**6).map(lambda n: n - 0.4)
UNITS = {"µs": 1e-3, "ms": 1, "s": 1e3, "B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}


def read_back(printed):
    digits, _, unit = printed.replace(",", "").removesuffix("×").partition(" ")
    return float(digits) * UNITS.get(unit, 1)


@pytest.mark.parametrize("show", [text.number, text.count, text.duration, text.times])
@given(value=VALUES, sign=st.sampled_from([1, -1]))
@example(value=829.5, sign=1)
@example(value=999.9, sign=1)
def test_a_number_keeps_three_digits(show, value, sign):
    assert read_back(show(sign * value)) == pytest.approx(sign * value, rel=0.005)


@given(st.integers(-(10**18), 10**18))
def test_a_size_keeps_three_digits(n_bytes):
    assert read_back(text.size(n_bytes)) == pytest.approx(n_bytes, rel=0.005)


@given(st.floats(0, 5))
def test_a_percentage_is_right_to_half_a_point(share):
    assert float(text.percent(share).removesuffix("%")) == pytest.approx(100 * share, abs=0.5001)


@given(st.lists(st.text(max_size=5) | st.sampled_from(["A", "a", "a-2", "..", "CON"]), max_size=8))
def test_slugs_are_distinct_plain_file_names(names):
    slugs = unique_slugs(names)
    assert len({slug.lower() for slug in slugs}) == len(names)
    assert all(re.fullmatch(r"\w[\w-]*", slug, re.ASCII) and slug.lower() != "con" for slug in slugs)


@given(st.text(), st.binary(), st.text(st.characters(categories=["Cs"])))
def test_any_name_can_be_stored_and_one_that_the_locale_could_not_read_comes_back(name, raw, broken):
    assert text.encodable(name.encode().decode("ascii", "surrogateescape")) == name
    assert text.encodable(f"a{raw.decode(errors='surrogateescape')}{broken}").encode().startswith(b"a")
