"""TensorBoard through its HTTP API and in a real browser."""

import gzip
import json
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from helpers import (
    DATA,
    HOSTILE,
    PROFSUITE,
    RELEASED,
    SHARED_TRACES,
    by_name,
    hostile_trace,
    needs_shared,
    write_config,
)
from playwright.sync_api import expect
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from profiler_suite import analyze, inspect_trace
from profiler_suite.cli import invoke
from profiler_suite.commands.analyze.tensorboard_runs import tensorboard_runs
from profiler_suite.commands.view import server as view_command
from profiler_suite.files import write_file
from profiler_suite.report.tensorboard_files import summary_scalars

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
    for name in ("replaced", "released"):
        shutil.copytree(five[1] if name == "replaced" else RELEASED / "inspect", folder / name)
    (folder / "released/report.html").write_text("<script>/* of another release */</script>")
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
    runs = [run for run in get(address, "plugin/text/tags") if run.startswith("five/")]
    texts = [get(address, "plugin/text/text", run=run, tag="report")[0]["text"] for run in runs]
    assert sum("<h2>Comparison" in text for text in texts) == 1
    assert [text.count("Top ops") for text in texts] == [1] * 5
    assert len(get(address, "plugin/scalars/scalars", run=f"{SHAMPOO_RUN}.steps", tag="step_ms")) > 3
    experiment = get(address, "plugin/hparams/experiment", request="{}")
    assert {"optimizer", "precondition_frequency"} <= {info["name"] for info in experiment["hparamInfos"]}
    assert all(info["name"]["tag"].startswith("summary/") for info in experiment["metricInfos"])


def test_trials_have_distinct_names_the_same_figures_and_only_settings_that_apply(five, tmp_path):
    trials = {}
    for point, varied in enumerate([None, {"workload.options.width": 32}, {"workload.options.width": 64}]):
        for path, content in tensorboard_runs(five[0], {}, {}, varied):
            write_file(tmp_path / str(point) / path, content)
    for folder in tmp_path.glob("*/tensorboard/*"):
        events = EventAccumulator(str(folder)).Reload()
        if folder.suffix != ".steps":
            start = parse_session_start_info_plugin_data(*events.PluginTagToContent("hparams").values())
            trials[start.group_name] = set(start.hparams), frozenset(events.Tags()["scalars"])
    assert len(trials) == 15
    assert len({figures for _, figures in trials.values()}) == 1
    assert sum("workload.options.width=64" in name for name in trials) == 5
    for name, (settings, _) in trials.items():
        optimizer = name.split()[0]
        assert ({"method", "precondition_frequency"} & settings != set()) == optimizer.endswith("_shampoo")
        assert ("epsilon" in settings) == (optimizer != "sgd")


@pytest.mark.parametrize("n_runs", [1, 2, 5, 15])
def test_a_summary_figure_is_no_outlier_even_in_plain_tensorboard(n_runs):
    values = [value for run in range(n_runs) for *_, value in summary_scalars(SimpleNamespace(ms=10.0**run), "ms")]
    assert list(np.quantile(values, [0.05, 0.95])) == [min(values), max(values)]


def test_scalars_show_outliers_until_the_user_says_otherwise(page, address):
    page.goto(f"{address}#timeseries")
    expect(page.get_by_role("checkbox", name="Ignore outliers")).not_to_be_checked(timeout=30_000)
    page.goto(f"{address}#scalars")
    box = page.locator("tf-scalar-dashboard paper-checkbox", has_text="Ignore outliers")
    expect(box).not_to_be_checked()
    box.click()
    page.reload()
    expect(box).to_be_checked(timeout=30_000)


def test_hparams_shows_whole_names_and_a_line_for_every_trial(page, address):
    page.goto(f"{address}#hparams")
    expect(page.locator("tf-hparams-table-view small", has_text=SHAMPOO_RUN)).to_be_visible(timeout=30_000)
    page.locator("tf-hparams-query-pane paper-checkbox", has_text="precondition_frequency").click()
    page.get_by_text("Parallel coordinates view").click()
    expect(page.locator("#omitted-axes")).to_contain_text("precondition_frequency")
    n_trials = page.locator("tf-hparams-table-view").evaluate("table => table.sessionGroups.length")
    assert n_trials >= 5
    plot = page.locator("tf-hparams-parallel-coords-plot")
    expect(plot.locator(".background path")).to_have_count(n_trials)
    expect(plot).to_contain_text("summary/amortized_ms")
    assert page.problems == []


def test_scalars_follow_a_run_that_is_replaced(address, logs, tmp_path):
    def shown_ms():
        run = "replaced/tensorboard/sgd"
        is_there = "summary/amortized_ms" in get(address, "plugin/scalars/tags").get(run, ())
        points = get(address, "plugin/scalars/scalars", run=run, tag="summary/amortized_ms") if is_there else []
        return list({point[2] for point in points})

    while not shown_ms():
        time.sleep(0.3)
    (result,) = analyze(write_config(tmp_path, optimizers=["sgd"]), out=logs / "replaced", force=True).optimizers
    deadline = time.monotonic() + 40
    while shown_ms() != [pytest.approx(result.time.amortized_ms)]:
        assert time.monotonic() < deadline, shown_ms()
        time.sleep(0.5)


@pytest.mark.parametrize("run", ["../outside", "link", "link/..", "five/chrome", ""])
def test_our_tab_serves_only_runs_under_the_log_folder(address, run):
    assert "five" in get(address, "plugin/profsuite/runs")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(address, "plugin/profsuite/report", run=run)


def test_view_explains_a_busy_port_and_an_empty_folder(cli, logs, tmp_path):
    assert "holds no runs" in cli("view", tmp_path).refusal()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is busy" in cli("view", logs, "--port", taken.getsockname()[1]).refusal()


def test_our_tab_shows_a_working_report_in_which_names_stay_text(page, address):
    page.goto(f"{address}#profsuite")
    tab = page.frame_locator("iframe[src*='profsuite']")
    tab.locator("select").select_option("hostile")
    report = tab.frame_locator("iframe")
    expect(report.locator("td code").first).to_have_text(HOSTILE)
    expect(report.locator("canvas")).to_have_attribute("data-visible-us", "100")
    assert page.problems == []


def test_our_tab_draws_an_earlier_releases_run_and_follows_the_back_button(page, address, logs):
    page.goto(f"{address}#profsuite")
    tab = page.frame_locator("iframe[src*='profsuite']")
    report = tab.frame_locator("iframe")
    for run in ("released", "five"):
        tab.locator("select").select_option(run)
        expect(report.locator(".origin")).to_contain_text(f"{logs / run}, 20", timeout=30_000)
        expect(report.locator("canvas").first).to_have_attribute("data-visible-us", re.compile(r"\d"))
    page.evaluate("history.back()")
    expect(report.locator(".origin")).to_contain_text("released")
    expect(tab.locator("select")).to_have_value("released")
    page.reload()
    expect(report.locator(".origin")).to_contain_text("released", timeout=30_000)


@pytest.mark.parametrize(("system", "switch", "is_dark"), [("light", "Dark", True), ("dark", "Light", False)])
def test_our_tab_follows_tensorboards_theme_and_not_the_systems(page, address, system, switch, is_dark):
    def shows_dark():
        colour = report.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme=system)
    page.goto(f"{address}#profsuite&p.profsuite.run=toy")
    report = page.frame_locator("iframe[src*='profsuite']").frame_locator("iframe")
    expect(report.locator(".origin")).to_be_visible(timeout=30_000)
    assert shows_dark() != is_dark
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name=switch).click()
    expect(report.locator("html")).to_have_css("color-scheme", switch.lower())
    assert shows_dark() == is_dark


def test_our_tab_says_that_it_is_loading_notices_runs_and_explains_a_damaged_one(page, address, logs):
    held = []
    page.route("**/report?run=toy", lambda route: held.append(route))
    page.goto(f"{address}#profsuite&p.profsuite.run=toy")
    tab = page.frame_locator("iframe[src*='profsuite']")
    expect(tab.locator("#message")).to_have_text("Loading toy…", timeout=30_000)
    run = shutil.copytree(logs / "toy", logs / "new & <b>", ignore=shutil.ignore_patterns("tensorboard"))
    whole = (run / "results.json").read_bytes()
    (run / "results.json").write_bytes(whole[:100])
    tab.get_by_role("button", name=run.name).click()
    held.pop().abort()
    expect(tab.locator("#message")).to_contain_text(re.compile(f"{run.name} cannot be read: .* is damaged"))
    (run / "results.json").write_bytes(whole)
    expect(tab.frame_locator("iframe").locator(".origin")).to_contain_text(run.name, timeout=30_000)
    expect(tab.locator("#message")).to_be_hidden()


LOADER = "https://www.gstatic.com/charts/loader.js"


def profiler_tab(page, address):
    profiler_view(address, "overview", SHAMPOO_RUN)
    page.goto(f"{address}#pytorch_profiler")
    tab = page.frame_locator("iframe[src*='pytorch_profiler']")
    expect(tab.get_by_text("Execution Summary")).to_be_visible(timeout=60_000)
    return tab


def test_the_profiler_tab_works_offline(page, address):
    def choose(position, option):
        tab.locator("[aria-haspopup=listbox]").nth(position).click()
        tab.get_by_role("option", name=option, exact=True).click()

    tab = profiler_tab(page, address)
    expect(tab.get_by_role("cell", name="Average Step Time")).to_be_visible()
    choose(0, SHAMPOO_RUN)
    choose(1, "Operator")
    expect(tab.get_by_role("cell", name="aten::_linalg_eigh", exact=True)).to_be_visible(timeout=60_000)
    expect(tab.get_by_text("Google Charts cannot be reached").first).to_be_visible()
    choose(1, "Memory")
    expect(tab.locator("polyline").first).to_have_attribute("points", re.compile(r"^[-\d.,e]+$"), timeout=60_000)
    choose(1, "Trace")
    viewer = tab.frame_locator("iframe")
    expect(viewer.locator("tr-ui-timeline-view")).to_contain_text("thread", timeout=60_000)
    viewer.locator("tr-ui-find-control input").fill("aten::_linalg_eigh")
    page.keyboard.press("Enter")
    expect(viewer.locator("tr-ui-find-control")).to_contain_text(re.compile(r"of [1-9]"))
    page.keyboard.press("Enter")
    expect(viewer.locator("tr-ui-a-analysis-view")).to_contain_text(re.compile(r"Wall Duration\s*[\d.]+ ms"))
    assert page.problems == [LOADER]


def test_the_profiler_tab_does_not_wait_for_a_network_that_hangs(page, address):
    held = []
    page.route(LOADER, lambda route: held.append(route))
    expect(profiler_tab(page, address).get_by_text("Google Charts cannot be reached").first).to_be_visible()
    held.pop().abort()


def test_the_profiler_tab_prefers_google_charts(page, address):
    mock = """
    class Anything {
      constructor(place) { place?.append("drawn by the mock"); return new Proxy({}, { get: () => () => {} }); }
    }
    const visualization = new Proxy({}, { get: (_, name) => (name === "events" ? new Anything() : Anything) });
    window.google = { charts: { load: async () => { google.visualization = visualization; } } };
    """
    page.route(LOADER, lambda route: route.fulfill(body=mock, content_type="text/javascript"))
    tab = profiler_tab(page, address)
    expect(tab.get_by_text("drawn by the mock").first).to_be_visible()
    expect(tab.get_by_text("Google Charts cannot be reached")).to_have_count(0)


@pytest.mark.parametrize("name", ["a.pt.trace.json", "a.1.pt.trace.json.gz"])
def test_view_warns_of_a_trace_that_is_too_large_once_unpacked(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(gzip.compress(b" " * 5000) if name.endswith(".gz") else b" " * 5000)
    assert view_command.oversized_traces(tmp_path) == []
    monkeypatch.setattr(view_command, "MAX_VIEWED_BYTES", 4000)
    assert "holds 5.00 kB" in view_command.oversized_traces(tmp_path)[0]
