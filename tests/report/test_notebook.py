import json
import pickle
import subprocess
import sys

import pandas
import pytest
from helpers import HOSTILE, RELEASED_RUNS, hostile_trace, run_id

from profiler_suite import inspect_trace
from profiler_suite.report.blocks import Code, Paragraph, Report, Section, Table
from profiler_suite.report.html import render_fragment
from profiler_suite.results import store


@pytest.mark.parametrize("run", RELEASED_RUNS, ids=run_id)
def test_every_kind_of_document_displays_and_makes_a_frame(run):
    document = store.load(run)
    assert document.to_dict() == json.loads(store.to_json(document))
    rows = document.to_records()
    assert pandas.DataFrame(rows).shape == (len(rows), len(rows[0]))
    assert {type(value) for row in rows for value in row.values()} <= {str, int, float, bool, type(None)}
    assert len(repr(document)) < 200
    page = document._repr_html_()
    assert ("<table" in page, "<svg" in page, "<script" in page, page.count("<style")) == (True, True, False, 1)


def test_a_document_still_displays_after_being_pickled_into_a_fresh_process():
    document = store.load(RELEASED_RUNS[0])
    code = "import pickle, sys; document = pickle.load(sys.stdin.buffer); "
    code += "print(ascii((document.to_records(), repr(document), '<table' in document._repr_html_())))"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(document), capture_output=True, check=True)
    assert done.stdout.decode().strip() == ascii((document.to_records(), repr(document), True))


def test_a_notebook_leads_with_warnings_unfolds_up_to_the_first_table_and_marks_changed_keys():
    config, table = Code("a: 1\nb: 2", ["x"], ["b"]), Table("", ["c"], [["d"]])
    sections = [Section("", [config]), Section("1", [Paragraph("p")]), Section("2", [table]), Section("3", [table])]
    page = render_fragment(Report("t", "ANSWER", [], sections, subject="MODEL", warnings=["BEWARE"]))
    assert page.index("MODEL") < page.index("BEWARE") < page.index("ANSWER") < page.index("a: 1\n<mark>b: 2</mark>")
    assert (page.count("<details open>"), page.count("<details>")) == (2, 1)


def test_names_stay_text_in_a_notebook(tmp_path):
    page = inspect_trace(hostile_trace(tmp_path))._repr_html_()
    assert "alert(1)" in page
    assert HOSTILE not in page
