import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.events.statements import SourceFile

SOURCE = """\
for p in (
    first,  # a comment
    second,
):
    p.add_(a, \\
           alpha=-lr)  # the update
    update = (
        p.grad

        .mul("#")
    )
    plain()
"""


@pytest.mark.parametrize(
    ("line", "first", "statement"),
    [
        (2, 1, "for p in (first, second,):"),
        (6, 5, "p.add_(a, alpha=-lr)  # the update"),
        (10, 7, 'update = (p.grad.mul("#"))'),
        (12, 12, "plain()"),
        (99, 99, ""),
    ],
)
def test_a_line_gives_its_whole_statement(tmp_path, line, first, statement):
    (tmp_path / "a.py").write_text(SOURCE)
    source = SourceFile("a.py", tmp_path)
    assert (source.span(line)[0], source.statement(line)) == (first, statement)


@given(st.text("a ()[]\\\n\t#'\":", max_size=40), st.integers(1, 6))
def test_any_text_gives_a_statement_on_one_line(tmp_path_factory, source, line):
    (folder := tmp_path_factory.mktemp("source")).joinpath("a.py").write_text(source)
    file = SourceFile("a.py", folder)
    assert line in file.span(line)
    assert "\n" not in file.statement(line)
