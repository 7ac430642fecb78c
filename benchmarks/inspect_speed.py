"""`profsuite inspect` against other readers, as whole processes, on a real trace of about 150 MB."""

import argparse
import compileall
import gzip
import os
import re
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import PROFSUITE, Table, in_turns, median_ratio, run_process

import profiler_suite

TRACE_BYTES = 150_000_000
RECORD = """
import sys, torch
layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
model, inputs = torch.nn.TransformerEncoder(layer, 6), torch.randn(2, 8, 32)
optimizer, steps = torch.optim.AdamW(model.parameters()), int(sys.argv[2])
with torch.profiler.profile(record_shapes=True) as profile:
    for step in range(steps):
        with torch.profiler.record_function(f"ProfilerStep#{step}"):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
    profile.add_metadata_json("distributedInfo", '{"rank": 0}')
profile.export_chrome_trace(sys.argv[1])
"""
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
# It is given the raw trace, as its users give it. This is the parsing and analysis behind its views.
TB_PROFILER = (
    "import sys; from torch_tb_profiler.profiler.data import RunProfileData; "
    "RunProfileData.parse('worker', '1', sys.argv[1], None)"
)
HTA = "import sys; from hta.trace_analysis import TraceAnalysis; TraceAnalysis(trace_dir=sys.argv[1])"
TRACELENS = "import sys; from TraceLens import TreePerfAnalyzer; TreePerfAnalyzer.from_file(sys.argv[1])"


def record(path: Path) -> None:
    run_process([sys.executable, "-c", RECORD, path, 4])
    run_process([sys.executable, "-c", RECORD, path, round(4 * TRACE_BYTES / path.stat().st_size)])


def repeat(source: Path, destination: Path, times: int) -> None:
    """The same events again and again, each copy later than the last."""
    text = source.read_bytes()
    start, end = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")

    def shifted(match: re.Match[bytes], copy: int) -> bytes:
        return b'"ts": %d' % (int(match[1]) + copy * 10**8)

    with destination.open("wb") as file:
        file.write(text[:start])
        for copy in range(times):
            file.write(b"," * bool(copy) + re.sub(rb'"ts": (\d+)', partial(shifted, copy=copy), text[start:end]))
        file.write(text[end:])


def write_forms(trace: Path, scratch: Path) -> dict[str, Path]:
    forms = {name: scratch / f"{name}.json" for name in ("minified", "gzipped", "one damaged event", "ten times")}
    text = trace.read_bytes()
    forms["minified"].write_bytes(re.sub(rb"\n\s*", b"", text).replace(b'": ', b'":').replace(b', "', b',"'))
    middle = text.index(b"aten::", len(text) // 3)
    forms["one damaged event"].write_bytes(text[:middle] + b'C:\\users\\"x"' + text[middle:])
    with trace.open("rb") as source, gzip.open(forms["gzipped"], "wb", compresslevel=6) as packed:
        shutil.copyfileobj(source, packed)
    repeat(trace, forms["ten times"], 10)
    getattr(os, "sync", lambda: None)()  # or the first reader would compete with the writing of these
    return forms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hta-python", help="a Python that has HolisticTraceAnalysis; without it, that row is left out"
    )
    parser.add_argument("--tracelens-python", help="likewise, for TraceLens")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(profiler_suite.__file__).parent, quiet=1)  # as installing it would
    with tempfile.TemporaryDirectory() as name:
        (trace := Path(name, "rank0", "trace.json")).parent.mkdir()
        record(trace)
        forms = write_forms(trace, Path(name))
        ours = {"profsuite inspect": trace} | forms
        peers = {
            "json.load": ([sys.executable, "-c", JSON_LOAD, trace], 5),
            "torch-tb-profiler": ([sys.executable, "-c", TB_PROFILER, trace], 10),
        }
        if arguments.hta_python:
            peers["HolisticTraceAnalysis"] = ([arguments.hta_python, "-c", HTA, trace.parent], 10)
        if arguments.tracelens_python:
            peers["TraceLens"] = ([arguments.tracelens_python, "-c", TRACELENS, trace], 20)
        commands = {label: [*PROFSUITE, "inspect", path] for label, path in ours.items()}
        commands |= {label: command for label, (command, _) in peers.items()}
        timers = {label: partial(lambda c: run_process(c).seconds, command) for label, command in commands.items()}
        seconds = in_turns(timers, arguments.rounds)

        print(f"The trace has {trace.stat().st_size / 1e6:.0f} MB.\n")
        table = Table("Reader or file", "Time", "Against `profsuite inspect`", "Peak memory")
        for label, command in commands.items():
            ratio, memory = median_ratio(seconds[label], seconds["profsuite inspect"]), "not taken"
            met = ratio >= peers[label][1] if label in peers else ratio <= {"ten times": 11}.get(label, 2.5)
            if label in ours:
                megabytes = run_process(command, watch_memory=True).megabytes
                memory = table.judged(f"{megabytes:.0f} MB", megabytes <= (1000 if label == "ten times" else 150))
            table.row(label, f"{statistics.median(seconds[label]):.1f} s", table.judged(f"{ratio:.1f}×", met), memory)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
