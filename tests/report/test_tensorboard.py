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

import psutil
import pytest
from helpers import (
    DATA,
    HOSTILE,
    PROFSUITE,
    RELEASED,
    SHARED_TRACES,
    TESTS,
    by_name,
    hostile_trace,
    needs_shared,
    write_config,
)
from playwright.sync_api import expect

from profiler_suite import analyze, inspect_trace
from profiler_suite.cli import invoke
from profiler_suite.commands.view import server as view_command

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
            assert "offline it spins" in view.stdout.readline()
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
    assert [sum(piece in text for text in texts) for piece in ("<h2>Comparison", "Top ops")] == [1, 5]
    assert sum(text.count("Top ops") for text in texts) == 5
    assert len(get(address, "plugin/scalars/scalars", run=f"{SHAMPOO_RUN}.steps", tag="step_ms")) > 3
    experiment = get(address, "plugin/hparams/experiment", request="{}")
    assert {"optimizer", "precondition_frequency"} <= {info["name"] for info in experiment["hparamInfos"]}
    assert all(info["name"]["tag"].startswith("summary/") for info in experiment["metricInfos"])


def test_scalars_follow_a_run_that_is_replaced(address, logs, tmp_path):
    def shown_ms():
        run = "replaced/tensorboard/sgd"
        is_there = "summary/amortized_ms" in get(address, "plugin/scalars/tags").get(run, ())
        return is_there and [
            point[2] for point in get(address, "plugin/scalars/scalars", run=run, tag="summary/amortized_ms")
        ]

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


POLYFILL = TESTS.parent / ".venv/browser/package/webcomponents.min.js"
# Google Charts is in no package, since its terms forbid copies. This stand-in takes the data and draws nothing.
CHARTS = """
const anything = () => new Proxy(function () {}, {
  get: (_, key) => (key === Symbol.toPrimitive ? () => 0 : key === "then" ? undefined : anything()),
  apply: anything,
  construct: anything,
});
window.google = { charts: { load: async () => {} }, visualization: anything() };
"""


@pytest.mark.skipif(not POLYFILL.exists(), reason="make test-heavy fetches the web-components script")
def test_the_profiler_tab_shows_our_ops_and_our_trace_once_it_has_its_two_scripts(page, address):
    profiler_view(address, "overview", SHAMPOO_RUN)
    page.route("**/charts/loader.js", lambda route: route.fulfill(body=CHARTS, content_type="text/javascript"))
    page.route("**/webcomponents.min.js", lambda route: route.fulfill(path=POLYFILL))
    page.goto(f"{address}#pytorch_profiler")
    tab = page.frame_locator("iframe[src*='pytorch_profiler']")
    expect(tab.get_by_text("Execution Summary")).to_be_visible(timeout=60_000)

    def choose(position, option):
        tab.locator("[aria-haspopup=listbox]").nth(position).click()
        tab.get_by_role("option", name=option, exact=True).click()

    choose(0, SHAMPOO_RUN)
    choose(1, "Operator")
    expect(tab.get_by_role("cell", name="aten::_linalg_eigh", exact=True)).to_be_visible(timeout=60_000)
    choose(1, "Trace")
    expect(tab.frame_locator("iframe").locator("tr-ui-timeline-view")).to_contain_text("thread", timeout=60_000)


@pytest.mark.parametrize("name", ["a.pt.trace.json", "a.1.pt.trace.json.gz"])
def test_view_warns_of_a_trace_that_is_too_large_once_unpacked(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(gzip.compress(b" " * 5000) if name.endswith(".gz") else b" " * 5000)
    assert view_command.oversized_traces(tmp_path) == []
    monkeypatch.setattr(view_command, "MAX_VIEWED_BYTES", 4000)
    assert "holds 5.00 kB" in view_command.oversized_traces(tmp_path)[0]
