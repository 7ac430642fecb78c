"""TensorBoard through its HTTP API, and both it and the HTML report in a real browser."""

import gzip
import json
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import psutil
import pytest
from helpers import DATA, HOSTILE, PROFSUITE, SHARED_TRACES, by_name, hostile_trace, needs_shared
from playwright.sync_api import expect, sync_playwright

from profiler_suite import inspect_trace
from profiler_suite.cli import invoke

pytestmark = pytest.mark.heavy

GPU_TRACES = {
    "toy": DATA / "damaged/windows_backslashes.json",
    "alexnet": SHARED_TRACES / "public/a100_2023_alexnet.json.gz",
    "rocm": SHARED_TRACES / "public/mi250_rocm_train.json.gz",
}
SHAMPOO_RUN = "five/tensorboard/root_inverse_shampoo"
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture(scope="module")
def logs(five, tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewed") / "logs"
    shutil.copytree(five[1], folder / "five")
    shutil.copytree(five[1], folder.parent / "outside")
    (folder / "link").symlink_to(folder.parent / "outside/chrome")
    for name, trace in (GPU_TRACES | {"hostile": hostile_trace(folder.parent)}).items():
        if trace.exists():
            assert invoke(["inspect", str(trace), "--out", str(folder / name)]) == 0
    return folder


@pytest.fixture(scope="module")
def address(logs):
    with psutil.Popen([*PROFSUITE, "view", logs, "--port", "0"], stdout=subprocess.PIPE, text=True) as view:
        try:
            yield view.stdout.readline().split()[3].partition("#")[0]
            children = view.children(recursive=True)
        finally:
            view.send_signal(signal.SIGTERM)
    assert view.returncode == 0
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


def get(address, route, **query):
    body = fetch(f"{address}data/{route}?{urllib.parse.urlencode(query)}").read()
    return json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)


def profiler_view(address, route, run, **query):
    deadline = time.monotonic() + 120
    while run not in get(address, "plugin/pytorch_profiler/runs")["runs"]:
        assert time.monotonic() < deadline, f"torch-tb-profiler never loaded {run}"
        time.sleep(0.3)
    (worker,) = get(address, "plugin/pytorch_profiler/workers", run=run, view="Operator")
    return get(address, f"plugin/pytorch_profiler/{route}", run=run, worker=worker, span=1, **query)


def test_the_operator_view_agrees_with_our_figures_and_shows_our_phases(address, logs):
    trace = inspect_trace(logs / "five/chrome/root_inverse_shampoo.trace.json").traces[0]
    theirs = {
        row["name"]: row for row in profiler_view(address, "operation/table", SHAMPOO_RUN, group_by="Operation")["data"]
    }
    assert {"statistics", "refresh", "precondition", "update"} <= theirs.keys()
    for row in trace.ops + [scope for scope in trace.scopes if not scope.name.startswith(("Prof", "Optim"))]:
        assert (theirs[row.name]["calls"], theirs[row.name]["host_self_duration"]) == pytest.approx(
            (row.calls, row.self_cpu_us), abs=1
        )
    step_us = profiler_view(address, "overview", SHAMPOO_RUN)["performance"][0]["value"]
    assert step_us == pytest.approx(sum(step.total_cpu_us for step in trace.steps) / len(trace.steps), abs=1)
    memory = profiler_view(address, "memory_curve", SHAMPOO_RUN, memory_metric="B")
    assert max(point[1] for point in memory["rows"]["CPU"]) == trace.memory[0].peak_bytes


@pytest.mark.parametrize("name", ["toy", *(pytest.param(name, marks=needs_shared) for name in ("alexnet", "rocm"))])
def test_a_gpu_trace_keeps_its_device_time_and_counts_a_step_once(address, logs, name):
    trace = inspect_trace(GPU_TRACES[name]).traces[0]
    run = next((logs / name / "tensorboard").iterdir()).relative_to(logs).as_posix()
    theirs = {row["name"]: row for row in profiler_view(address, "operation/table", run, group_by="Operation")["data"]}
    for row in trace.ops:
        assert theirs[row.name]["device_self_duration"] == pytest.approx(row.self_device_us, abs=1)
    kernels = profiler_view(address, "kernel/table", run, group_by="Kernel")["data"]["rows"]
    assert {row[0]: row[2] for row in kernels} == {kernel.name: kernel.calls for kernel in trace.kernels}
    steps = [row[0] for row in profiler_view(address, "overview", run)["steps"]["rows"]]
    assert len(steps) == len(set(steps))


def test_scalars_hparams_and_text_are_there(address, five):
    while "summary/amortized_ms" not in get(address, "plugin/scalars/tags").get(SHAMPOO_RUN, ()):
        time.sleep(0.3)
    amortized_ms = by_name(five[0].optimizers)["root_inverse_shampoo"].time.amortized_ms
    assert get(address, "plugin/scalars/scalars", run=SHAMPOO_RUN, tag="summary/amortized_ms")[0][2] == pytest.approx(
        amortized_ms
    )
    assert "the cheapest" in get(address, "plugin/text/text", run=SHAMPOO_RUN, tag="report")[0]["text"]
    experiment = get(address, "plugin/hparams/experiment", request="{}")
    assert {"optimizer", "precondition_frequency"} <= {info["name"] for info in experiment["hparamInfos"]}


@pytest.mark.parametrize("run", ["../outside", "link", "link/..", "five/chrome", ""])
def test_our_tab_serves_only_runs_under_the_log_folder(address, run):
    assert "five" in get(address, "plugin/profsuite/runs")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(address, "plugin/profsuite/report", run=run)


def test_view_explains_a_busy_port_and_an_empty_folder(cli, logs, tmp_path):
    assert "holds no runs" in cli("view", tmp_path).refusal()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is busy" in cli("view", logs, "--port", taken.getsockname()[1]).refusal()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser):
    """Nothing leaves this machine: a request for anything else is noted and dropped."""
    page = browser.new_page()
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("dialog", lambda dialog: (page.problems.append(dialog.message), dialog.dismiss()))
    page.route(
        lambda url: not url.startswith(("http://127.0.0.1:", "file:")),
        lambda route: (page.problems.append(route.request.url), route.abort()),
    )
    yield page
    page.close()


def test_the_report_sorts_filters_zooms_and_shows_shapes(page, logs):
    page.goto((logs / "five/report.html").as_uri())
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
        page.goto((logs / "five/report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_our_tab_shows_a_working_report_in_which_names_stay_text(page, address):
    page.goto(f"{address}#profsuite")
    tab = page.frame_locator("iframe[src*='profsuite']")
    tab.locator("select").select_option("hostile")
    report = tab.frame_locator("iframe")
    expect(report.locator("td code").first).to_have_text(HOSTILE)
    expect(report.locator("canvas")).to_have_attribute("data-visible-us", "100")
    assert page.problems == []
