import re
import shutil
from xml.etree import ElementTree

from helpers import HOSTILE, hostile_trace, op, scope, write_config, write_trace
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from profiler_suite.report.blocks import PHASE_COLOURS, Name, Report, Section, Table
from profiler_suite.report.markdown import render_markdown
from profiler_suite.results import store
from profiler_suite.text import printable

NAMES = st.text("a_*`|<>$[]()\\&#~!:/. \n", min_size=1, max_size=12).filter(str.strip)


@given(NAMES, st.booleans())
def test_any_name_stays_text_in_a_markdown_table(name, as_code):
    table = Table("", ["a", "b"], [[Name(name) if as_code else name.replace("`", "'"), "end"]])
    markdown = render_markdown(Report("t", "a", [], [Section("s", [table])]))
    cells = [
        token.children
        for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
        if token.children
    ]
    assert {token.type for token in cells[-2]} <= {"text", "code_inline"}
    assert "".join(token.content for token in cells[-2]).strip() == printable(table.rows[0][0]).strip()
    assert cells[-1][0].content == "end"


def test_a_hostile_optimizer_name_stays_text_and_cannot_steer_a_path(cli, tmp_path):
    name = f"../../{HOSTILE}"
    config = write_config(tmp_path, name=name, optimizers=[{"name": name, "preconditioner": "sgd"}])
    outcome = cli("analyze", "--config", config)
    assert name in outcome.out
    assert {path.name for path in tmp_path.iterdir()} == {"bench.yaml", "traces"}
    (folder,) = (tmp_path / "traces").iterdir()
    assert "<script>alert" not in (folder / "report.html").read_text()
    assert name[:20] in "".join(ElementTree.parse(folder / "plots/phases.svg").getroot().itertext())


def test_control_characters_never_reach_the_terminal(cli, tmp_path):
    outcome = cli("inspect", hostile_trace(tmp_path))
    assert HOSTILE in outcome.out
    assert "\x1b" not in outcome.out


def test_the_markdown_opens_with_the_answer_and_its_plots_exist(five):
    report = (five[1] / "report.md").read_text()
    assert "**A step takes from" in report.partition("\n## ")[0]
    assert report.count("| outside any op |") == 5
    assert re.findall(r"^## (.*)", report, re.M)[-2:] == ["Environment", "Method"]
    plots = re.findall(r"\]\((plots/.*)\)", report)
    assert len(plots) == 4
    assert all((five[1] / plot).is_file() for plot in plots)
    assert PHASE_COLOURS["refresh"] in (five[1] / "plots/phases.svg").read_text()


def test_a_moved_run_renders_again_the_same(five, cli, tmp_path):
    moved = shutil.copytree(five[1], tmp_path / "moved")
    for name in ("report.md", "report.html"):
        (moved / name).unlink()
    assert cli("report", moved).code == 0
    assert all((moved / name).read_text() == (five[1] / name).read_text() for name in ("report.md", "report.html"))


def test_a_huge_step_is_merged_into_a_small_page_that_says_so(cli, tmp_path):
    events = [op(f"custom::op_{n % 3000}_{'x' * 150}", 10 + 3 * n, 1 + n % 2, [n, 2]) for n in range(30_000)]
    write_trace(tmp_path / "t.json", [scope("Optimizer.step#X.step", 5, 100_000), *events])
    assert cli("inspect", "t.json", "--out", "run").code == 0
    page = (tmp_path / "run/report.html").read_text()
    assert len(page.encode()) < 1_000_000
    assert "are merged" in page
    (timeline,) = store.load_timelines(tmp_path / "run")["t.json"]
    assert sum(span[4] for span in timeline.spans) == 30_001
