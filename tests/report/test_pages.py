"""The HTML reports in a real browser."""

import itertools
import json
import re
import shutil

import pytest
from helpers import RELEASED, RELEASED_RUNS, op, run_id, scope, write_trace
from page_checks import COLLISIONS, CUT_OFF
from playwright.sync_api import expect

from profiler_suite.cli import invoke

pytestmark = pytest.mark.heavy

PHONE = {"width": 390, "height": 800}
LONG_NAME = f"custom::{'long_' * 100}needle"


@pytest.fixture(scope="module")
def logs(five, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    shutil.copytree(five[1], folder / "five")
    for run in RELEASED_RUNS:
        assert invoke(["report", str(run), "--out", str(folder / run_id(run))]) == 0
    events = [op(f"custom::op_{n}", 1000 + 300 * n, 290 - n, [n + 1, n + 1]) for n in range(280)]
    events += [op("aten::mm", 10, 400, [256, 256], [256, 256]), op(LONG_NAME, 420, 500), op(f"{LONG_NAME}2", 930, 1)]
    events += [
        op(name, 90_000 + 1000 * n, 300 + 100 * n, [9000], [9000])
        for n, name in enumerate(["aten::add_", "aten::mul_"])
    ]
    trace = write_trace(folder / "many.json", [scope("Optimizer.step#X.step", 5, 100_000), *events])
    assert invoke(["inspect", str(trace), "--out", str(folder / "many")]) == 0
    return folder


def opened(page, folder):
    page.goto((folder / "report.html").as_uri())
    return page


def unfolded(page, folder):
    opened(page, folder).locator("details").evaluate_all("all => all.forEach((fold) => (fold.open = true))")
    return page


def test_the_report_sorts_filters_zooms_and_shows_shapes(page, logs):
    opened(page, logs / "five")
    table = page.locator(".table", has_text="Top ops").first
    rows = table.locator("tbody tr:visible")
    expect(rows).to_have_count(5)
    table.get_by_text("Calls").click()
    calls = [float(text) for text in rows.locator("td:nth-child(2)").all_inner_texts()]
    assert len(calls) > 5
    assert calls == sorted(calls, reverse=True)
    table.locator("input").fill("aten::_linalg_eigh")
    expect(rows).to_have_count(1)

    timeline = page.locator(".timeline").first
    canvas = timeline.locator("canvas")
    data = json.loads(timeline.locator("script").text_content())
    row, start, length, label, _ = max((s for s in data["spans"] if "×" in data["labels"][s[3]][1]), key=lambda s: s[2])
    whole = float(canvas.get_attribute("data-visible-us"))
    canvas.hover(position={"x": canvas.bounding_box()["width"] * (start + length / 2) / whole, "y": 28 + 19 * row})
    expect(page.locator("#tip")).to_contain_text(data["labels"][label][1])
    timeline.get_by_label("Zoom in").click()
    assert float(canvas.get_attribute("data-visible-us")) == pytest.approx(whole / 2)
    assert page.problems == []


def test_the_report_fits_a_phone_and_follows_the_colour_scheme(page, logs):
    page.set_viewport_size({"width": 375, "height": 700})
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        opened(page, logs / "five")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.parametrize("width", [390, 800])
@pytest.mark.parametrize("name", ["five", "many", *map(run_id, RELEASED_RUNS)])
def test_no_table_or_chart_is_cut_off(page, logs, name, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert unfolded(page, logs / name).evaluate(CUT_OFF) == []
    assert page.evaluate(COLLISIONS) == []
    heights = page.locator("svg:visible text").evaluate_all("all => all.map((t) => t.getBoundingClientRect().height)")
    assert min(heights, default=8) >= 8


def test_a_tapped_tooltip_goes_away(page, logs):
    page.set_viewport_size(PHONE)
    canvas, tip = unfolded(page, logs / "many").locator("canvas"), page.locator("#tip")
    canvas.scroll_into_view_if_needed()
    page.wait_for_timeout(200)
    for dismiss, timeout_ms in ((lambda: page.touchscreen.tap(3, 3), 500), (lambda: None, 5000)):
        canvas.tap(position={"x": 100, "y": 28})
        expect(tip).to_be_visible()
        dismiss()
        expect(tip).to_be_hidden(timeout=timeout_ms)


def test_two_fingers_zoom_the_timeline(page, logs):
    page.set_viewport_size(PHONE)
    canvas = unfolded(page, logs / "many").locator("canvas")
    canvas.scroll_into_view_if_needed()
    whole, y = float(canvas.get_attribute("data-visible-us")), canvas.bounding_box()["y"] + 30
    touch = page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchMove", 120), ("touchEnd", None)):
        points = [{"x": 195 + side * apart, "y": y, "id": side + 1} for side in (-1, 1) if apart]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert float(canvas.get_attribute("data-visible-us")) == pytest.approx(whole / 4, rel=0.05)


@pytest.mark.parametrize("width", [390, 1200])
def test_timeline_labels_are_cut_only_between_words(page, logs, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.add_init_script("window.drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(text)")
    unfolded(page, logs / "five").wait_for_function("() => drawn.length")
    names = {
        name
        for data in page.locator(".timeline script").all()
        for name, *_ in json.loads(data.text_content())["labels"]
    }
    labels = {text for text in page.evaluate("drawn") if text and not re.fullmatch(r"[\d.]+ (µs|ms|s)|thread .*", text)}
    assert labels
    for label in labels:
        pattern = r"(^|::)" + (re.escape(label[:-1]) + r"[\W_]" if label.endswith("…") else re.escape(label) + "$")
        assert any(re.search(pattern, name) for name in names), label


@pytest.mark.parametrize("name", ["five", "many"])
def test_sorting_by_rate_orders_each_unit_and_leaves_unknown_last(page, logs, name):
    table = opened(page, logs / name).locator(".table", has_text="Top ops").first
    for descending in (True, False):
        table.get_by_text("Rate (of ceiling)").click()
        cells = [
            re.search(r"([\d,.]+) (\S+/s)", text) for text in table.locator("tbody td:last-child").all_inner_texts()
        ]
        known = list(itertools.takewhile(bool, cells))
        rates = [(rate[2], float(rate[1].replace(",", ""))) for rate in known]
        assert (len(known) > 2, any(cells[len(known) :])) == (True, False)
        assert rates == sorted(rates, reverse=descending)


@pytest.mark.parametrize(
    ("typed", "rows"), [("op_279", 1), ("needle", 2), ("256x256", 2), ("256 X 256", 2), ("nowhere", 0)]
)
def test_the_filter_finds_late_rows_hidden_parts_of_names_and_shapes_typed_with_an_x(page, logs, typed, rows):
    table = opened(page, logs / "many").locator(".table", has_text="Top ops").first
    table.locator("input").fill(typed)
    expect(table.locator("tbody tr:visible")).to_have_count(rows)
    assert page.problems == []


def test_an_inconclusive_comparison_says_why_and_what_to_do_and_draws_its_intervals(page, tmp_path):
    document = json.loads((RELEASED / "analyze/results.json").read_text())
    for result in document["optimizers"]:
        result["time"]["amortized_ms"] *= 1.05
    (tmp_path / "new.json").write_text(json.dumps(document))
    assert (
        invoke(["compare", str(RELEASED / "analyze"), str(tmp_path / "new.json"), "--out", str(tmp_path / "out")]) == 0
    )
    header = opened(page, tmp_path / "out").locator("header")
    for piece in ("Inconclusive", "tolerance of 10%", "profsuite gate"):
        expect(header).to_contain_text(piece)
    assert page.locator("svg:visible [id=interval]").count() == 3 * len(document["optimizers"])


def test_a_sweep_keeps_its_noise_explains_its_bottlenecks_and_draws_a_front_for_each_workload(page, tmp_path):
    document = json.loads((RELEASED / "sweep/results.json").read_text())
    document["vary"], template = {"workload.shapes.0.count": [1, 9], "defaults.lr": [1, 2]}, document["points"][0]
    document["trends"], document["points"] = (
        [],
        [
            template
            | {"values": dict(zip(document["vary"], (count, lr), strict=True)), "bottleneck": "dispatch_bound"}
            | {"time": template["time"] | {"amortized_ms": count * lr, "amortized_ci_ms": [count * lr, count**2 * lr]}}
            | {"pareto": lr == 1}
            | {"memory": {"state_bytes": 1000 * count}, "warnings": ["its steps drift"] * (count == lr)}
            for count, lr in itertools.product(*document["vary"].values())
        ],
    )
    (tmp_path / "results.json").write_text(json.dumps(document))
    assert invoke(["report", str(tmp_path)]) == 0
    text = opened(page, tmp_path).locator("main").inner_text()
    assert all(piece in text for piece in ("2 of 4", "Its steps drift", "Python and dispatch"))
    assert "dispatch_bound" not in text
    assert page.locator("tbody td:last-child").all_inner_texts() == ["yes", "", "yes", ""]
    expect(page.locator("svg:visible").last).to_contain_text("count=9")
