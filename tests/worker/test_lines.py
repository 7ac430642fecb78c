"""Source lines, on the simulated clock: a line's time is exactly what it spends."""

import importlib
import sys
import types
from pathlib import Path

import pytest
import torch
from helpers import HOSTILE
from simulated import CLOCK, built

from profiler_suite.analysis.events.line_times import add_lines
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.unprofiled import TYPICAL_COST, Observations
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.report.blocks import Report, Section
from profiler_suite.report.html import render_html
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.sections.source_lines import lines_blocks, short_place
from profiler_suite.results.common import Breakdown, Op
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode

OPTIMIZER = f"""
import sys, torch
from simulated import CLOCK
import helper, library

class Mine(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {{}})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        CLOCK.spend(1)  # {HOSTILE}
        library.work(2)
        helper.work(3)
        if self.calls % 5 == 0:
            CLOCK.spend(50), torch.sort(torch.ones(2))
        sum(CLOCK.spend(0.25) or 0 for _ in range(2))
        for param in self.param_groups[0]["params"]:
            param.mul_(0.9)
            param.mul_(0.9).add_(1)
"""
WORK = "from simulated import CLOCK\n\ndef work(ms):\n    CLOCK.spend(ms)\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An optimizer, a module beside it, and a library in the project's own environment."""
    (installed := tmp_path / ".venv/site-packages").mkdir(parents=True)
    for path, source in {"mine.py": OPTIMIZER, "helper.py": WORK, installed / "library.py": WORK}.items():
        (tmp_path / path).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(installed), *sys.path])
    clock = types.SimpleNamespace(perf_counter_ns=lambda: round(CLOCK.seconds * 1e9))
    monkeypatch.setattr("profiler_suite.worker.instruments.line_probe.time", clock)
    yield
    for name in ("mine", "helper", "library"):
        sys.modules.pop(name, None)


def traced(target, folder, ops=(), speed=1):
    session, _ = built({"target": target})
    session.warm_up()
    taken = session.turn()
    times = StepTimes([taken.turn], taken.schedules)
    readings = session.line_window(0, 1, with_ops=bool(ops))
    step_ms = times.timing().amortized_ms * speed
    step = Breakdown(ranked_ms=step_ms, outside_ops_ms=step_ms - sum(op.self_ms for op in ops), ops=list(ops))
    observations = Observations(step_ms, times.by_kind(), TYPICAL_COST, lines=readings, folder=folder)
    add_lines(step, StepKinds(None, [], taken.schedules, None, ""), observations)
    assert sys.gettrace() is None
    return step


def test_each_millisecond_belongs_to_one_line_of_own_code_amortized(tmp_path):
    step = traced("mine.Mine", tmp_path)
    assert [(line.location, line.code[:15], line.ms, line.refresh_ms) for line in step.lines] == [
        ("mine.py:18", "CLOCK.spend(50)", pytest.approx(10), pytest.approx(10)),
        ("helper.py:4", "CLOCK.spend(ms)", pytest.approx(3), pytest.approx(0, abs=1e-6)),
        ("mine.py:15", "library.work(2)", pytest.approx(2), pytest.approx(0, abs=1e-6)),
        ("mine.py:14", "CLOCK.spend(1) ", pytest.approx(1), pytest.approx(0, abs=1e-6)),
        ("mine.py:19", "sum(CLOCK.spend", pytest.approx(0.5), pytest.approx(0, abs=1e-6)),
    ]
    assert (sum(line.share for line in step.lines), step.lines_note) == (pytest.approx(1), None)
    assert [(function.name, function.ms) for function in step.functions] == [
        ("Mine.step", pytest.approx(13.5)),
        ("work", pytest.approx(3)),
    ]


def test_an_op_is_found_at_the_line_that_calls_it(tmp_path):
    step = traced("mine.Mine", tmp_path, [Op(name="aten::sort", calls=0.2, self_ms=7, share=1)])
    assert [(line.line, line.ops) for line in step.lines if line.ops] == [(18, {"aten::sort": pytest.approx(7)})]


@pytest.mark.parametrize("speed", [0.6, 1.7])
def test_lines_add_up_to_the_step_however_fast_the_machine_was_while_they_were_traced(tmp_path, speed):
    step = traced("mine.Mine", tmp_path, [Op(name="aten::sort", calls=0.2, self_ms=7, share=0)], speed)
    assert sum(line.ms for line in step.lines) == pytest.approx(step.ranked_ms)
    assert sum(line.ops.get("aten::sort", 0) for line in step.lines) == pytest.approx(7)
    assert all(sum(line.ops.values()) <= line.ms + 1e-9 for line in step.lines)


def test_a_statement_over_several_lines_is_one_row_and_is_shown_whole(tmp_path):
    spread = (
        "library.work(  # why\n            2 + 0 * len([\n                CLOCK.spend(4),\n            ])\n        )"
    )
    (tmp_path / "mine.py").write_text(OPTIMIZER.replace("library.work(2)", spread))
    line = traced("mine.Mine", tmp_path).lines[1]
    assert (line.line, line.code, line.ms) == (15, "library.work(2 + 0 * len([CLOCK.spend(4),]))", pytest.approx(6))


def test_source_stays_text_in_the_page_and_in_markdown(tmp_path):
    report = Report("t", "a", [], [Section("s", lines_blocks(traced("mine.Mine", tmp_path), 5))])
    page, markdown = render_html(report, {}), render_markdown(report)
    assert (page.count("&lt;script&gt;alert(1)"), "<script>alert" in page + markdown) == (2, False)
    assert "self.calls += 1" in page


def test_code_with_no_source_is_ranked_by_number_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "generated", module := types.ModuleType("generated"))
    exec(OPTIMIZER, vars(module))
    step = traced("generated.Mine", tmp_path)
    assert (step.lines[0].location, step.lines[0].code) == ("<string>:18", None)
    assert "no source for `<string>`" in step.lines_note


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_code_says_so_and_is_not_compiled_again(tmp_path, monkeypatch, whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: CLOCK.spend(90) or graph(*args)

    def build(params):
        optimizer, halve = torch.optim.SGD(params), torch.compile(lambda ms: torch.ones(1) / 2, backend=backend)
        if whole:
            optimizer.step = torch.compile(optimizer.step, backend=backend)
            return optimizer
        monkeypatch.setattr("library.work", halve)
        return importlib.import_module("mine").Mine(params)

    monkeypatch.setattr(importlib.import_module("helper"), "build", build, raising=False)
    frames = torch._dynamo.utils.counters["frames"]
    session, _ = built({"target": "helper.build"})
    session.warm_up()
    compiled = frames["total"]
    session.line_window(0, 1, with_ops=True)
    assert frames["total"] == compiled
    step = traced("helper.build", tmp_path)
    assert "compiled" in step.lines_note
    assert [(line.line, line.compiled) for line in step.lines[:1]] == ([] if whole else [(15, True)])


def test_torchs_optimizers_are_own_code_only_while_their_step_is_not_overridden():
    class Keeps(torch.optim.AdamW):
        def describe(self):
            return "same step"

    class Overrides(torch.optim.AdamW):
        def step(self):
            super().step()

    adam, wrappers = (importlib.import_module(f"torch.optim.{name}").__file__ for name in ("adam", "optimizer"))
    for cls, contains_adam in ((torch.optim.AdamW, True), (Keeps, True), (Overrides, False)):
        own_code = OptimizerCode(cls([torch.zeros(1)]), Path.cwd())
        assert [own_code.contains(file) for file in (adam, wrappers, torch.__file__)] == [contains_adam, False, False]


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("/opt/env/lib/python3.11/site-packages/torch/optim/adam.py:412", "torch/optim/adam.py:412"),
        (r"C:\env\Lib\site-packages\heavyball\utils.py:7", r"heavyball\utils.py:7"),
        ("/" + "long/" * 30 + "optim.py:3", "…/" + "long/" * 7 + "optim.py:3"),
        ("x" * 99 + ".py:3", "…" + "x" * 44 + ".py:3"),
    ],
)
def test_a_long_place_keeps_its_file_and_line(location, shown):
    assert short_place(location) == shown
