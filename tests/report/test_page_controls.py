"""What a page does with each kind of block, on reports that are made for the purpose."""

import random

import pytest
from page_checks import COLLISIONS, CUT_OFF
from playwright.sync_api import expect

from profiler_suite.report.blocks import (
    PHASE_COLOURS,
    Bar,
    BarChart,
    Cell,
    Chart,
    Code,
    FindingItem,
    Findings,
    Listing,
    Name,
    Report,
    Section,
    Series,
    SourceRow,
    Table,
)
from profiler_suite.report.html import render_html
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.results.common import Finding
from profiler_suite.text import code

pytestmark = pytest.mark.heavy

PHONE = {"width": 390, "height": 664}
FILE = "/home/ann/" + "deep/" * 12 + "<optimizer>.py"
KERNEL = f"void kernel<{'Tile<128, 64>, ' * 200}last>"
CONFIG = 'optimizers:\n  - name: "a"\n    options: {"lr": 0.1, "max_lr": "<b>"}'


def finding(owner, line, shares_cause=False):
    found = Finding(id="matmul_bound", message="It is slow.", remedy="" if shares_cause else "Make it fast.")
    return FindingItem(owner, found, place=short_place(f"{FILE}:{line}"), shares_cause=shares_cause)


def optimizer(name):
    lines = [[short_place(f"{FILE}:{n}", 34), Cell(f"{n} ms", n), Name("x = y + " * n)] for n in range(1, 121)]
    source = [SourceRow(n, f"{name} {n}") for n in range(1, 120)]
    return Section(Name(name), [Table("Lines", ["Line", "Time", "Code"], lines, 3), Listing("f", source, False, FILE)])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    idle = [
        [Cell(name, is_nested=len(name) > 4), Cell(f"{ms} ms", ms)]
        for name, ms in {"host": 5, "python": 4, "launch": 1, "sync": 9, "item()": 2, "copy_()": 7}.items()
    ]
    sections = [
        Section("", [BarChart("c", "c", "ms", [Bar(f"{n}", [n], ["1"]) for n in range(12)], is_linear=True)]),
        Section("Findings", [Findings([finding("b", 7), finding("a", 7, True), finding("c", 7), finding("a", 500)])]),
        Section("Idle", [Table("Idle", ["Cause", "Time"], idle, footer=[["total"]]), Code(CONFIG, ["a"], ["lr"])]),
        optimizer("a"),
        optimizer("b"),
        Section("Kernels", [Table("Kernels", ["Kernel"], [[Name(f"{n}{KERNEL}")] for n in range(102)], 1)]),
    ]
    points = [f"See {code(short_place(FILE + ':9'))} in `b`.", f"{code('0' + KERNEL)} leads."]
    path = tmp_path_factory.mktemp("controls") / "report.html"
    path.write_text(render_html(Report("title", "answer", points, sections)), encoding="utf-8")
    return path.as_uri()


@pytest.mark.parametrize("size", [PHONE, {"width": 1280, "height": 720}])
def test_a_place_opens_its_owners_listing_from_a_click_a_pasted_address_and_back(page, url, size):
    def expect_marked(source):
        expect(page.locator(":target code")).to_have_text(source)
        expect(page.locator(":target")).to_be_in_viewport()

    page.set_viewport_size(size)
    page.goto(url)
    for link, source in (("header a", "b 9"), (".shared a", "a 7"), ("article a", "b 7"), ("#a td.n", "a 1")):
        page.locator(link).first.dispatch_event("click")
        expect_marked(source)
    page.go_back()
    expect_marked("b 7")
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    expect_marked("b 7")
    assert page.problems == []


def test_only_a_place_with_a_listing_of_its_own_is_a_link(page, url):
    page.goto(url)
    assert [card.locator("a").count() for card in page.locator("article").all()] == [2, 0, 0]
    page.locator("#a").get_by_text("Show 120 rows").click()
    expect(page.locator("#a tbody a")).to_have_count(119)
    page.locator("#a tbody a").last.click()
    expect(page.locator(":target code")).to_have_text("a 119")


def test_a_phone_has_the_remedy_first_the_details_folded_and_the_sections_within_reach(page, url):
    page.set_viewport_size(PHONE)
    page.goto(url)
    expect(page.locator(".remedy").first).to_be_in_viewport(ratio=1)
    expect(page.locator("article:visible")).to_have_count(1)
    expect(page.locator("#b table")).to_be_hidden()
    page.locator("nav").get_by_text("b", exact=True).tap()
    expect(page.locator("#b table")).to_be_in_viewport()
    expect(page.locator("nav")).to_be_in_viewport(ratio=1)


def test_sorting_keeps_a_table_a_table_and_nested_rows_under_their_own(page, url):
    page.goto(url)
    page.locator("#a").get_by_text("Time").click()
    assert page.locator("#a table").evaluate("(table) => getComputedStyle(table).display") == "table"
    causes = page.locator("#idle tbody tr:visible td:first-child")
    page.locator("#idle").get_by_text("Time").press("Enter")
    expect(causes).to_have_text(["sync", "copy_()", "item()", "host", "python", "launch"])
    for typed, shown in (("item", ["sync", "item()"]), ("host", ["host", "python", "launch"])):
        page.locator("#idle input").fill(typed)
        expect(causes).to_have_text(shown)


def test_a_filter_says_when_nothing_matches_and_survives_a_reload_and_back(page, url):
    page.goto(url)
    page.locator("#idle input").fill("<nothing>")
    for leave in (lambda: None, page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        expect(page.locator("#idle input")).to_have_value("<nothing>")
        expect(page.locator("#idle").get_by_role("status")).to_have_text("No row matches “<nothing>”.")
        expect(page.locator("#idle td:visible")).to_have_count(0)


def pasted(page):
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("Control+V")
    return page.locator("textarea").last.input_value()


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_config_lines_and_cut_names_are_copied_whole(page, url, has_clipboard_api):
    if not has_clipboard_api:
        page.add_init_script("delete Navigator.prototype.clipboard")
    page.goto(url)
    expect(page.locator(".config mark")).to_have_text('"lr": 0.1')
    expect(page.locator(".config")).to_contain_text("replace the entry a")
    page.locator(".config button").click()
    expect(page.locator(".config button")).to_have_text("Copied")
    assert pasted(page) == CONFIG.removeprefix("optimizers:\n")
    page.locator("#kernels input").fill("101void")
    for place, whole, key in (("header", f"0{KERNEL}", None), ("#kernels tbody tr:visible", f"101{KERNEL}", "Enter")):
        name = page.locator(f"{place} code[role=button]")
        name.press(key) if key else name.tap()
        expect(name).to_have_text(whole)
        page.locator(place).get_by_text("Copy").click()
        expect(page.locator(place).get_by_text("Copied")).to_be_visible()
        assert pasted(page) == whole


def awkward_chart(rng, name):
    def words():
        return rng.choice(["", "a", "sgd", "W" * 30, "shampoo_" * rng.randint(1, 20), "long words " * 9, "最適化" * 9])

    def values(count):
        low, decades = rng.choice([1e-9, 1e-3, 1, 1e6]), rng.choice([0, 1e-4, 0.3, 1, 2, 9])
        return [low * 10 ** rng.uniform(0, decades) for _ in range(count)]

    count = rng.choice([1, 2, 7, 35])
    if rng.random() < 0.5:
        groups, is_linear = rng.randint(1, 2), rng.random() < 0.5
        phases = {phase: rng.random() for phase in PHASE_COLOURS if groups == 1}
        bars = [Bar(words(), [value, 0][:groups], [words()] * groups, phases) for value in values(count)]
        limit = rng.choice([None, (bars[0].values[0] * rng.choice([0.01, 1, 50]), words())])
        return BarChart(name, words(), words(), bars, [words()] * groups, is_linear, limit)
    xs = sorted(values(count))
    series = [Series(words(), xs, values(count), "marked", notes=[words() for _ in xs]) for _ in range(min(count, 16))]
    ticks = rng.choice([{}, {x: words() for x in xs}])
    linear_y = rng.choice([None, (0.999 * min(series[0].y), 1.001 * max(series[0].y))])
    return Chart(name, words(), words(), words(), series, rng.random() < 0.5, ticks, linear_y)


def test_no_label_of_a_chart_touches_another_or_is_cut_off(page):
    rng = random.Random(0)
    charts = [awkward_chart(rng, f"chart-{n}") for n in range(16)]
    page.set_content(render_html(Report("title", "answer", [], [Section("", charts)])))
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert (page.evaluate(COLLISIONS), page.evaluate(CUT_OFF)) == ([], [])
