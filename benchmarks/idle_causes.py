"""Our causes of idle time against HolisticTraceAnalysis's, on the same traces."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from common import Table

from profiler_suite import inspect_trace

MAX_UNEXPLAINED = 0.05
HTA = """
import json, os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: os.path.basename(sys.argv[1])}, trace_dir=os.path.dirname(sys.argv[1]))
rows = analysis.get_idle_time_breakdown(ranks=[0], visualize=False)[0]
print(json.dumps({"streams": rows.stream.nunique(), **rows.groupby("idle_category").idle_time.sum().to_dict()}))
"""


def theirs(python: str, path: Path) -> tuple[str, str]:
    outcome = subprocess.run([python, "-c", HTA, path.resolve()], capture_output=True, text=True, check=False)
    if outcome.returncode:
        return "fails", outcome.stderr.strip().splitlines()[-1].partition(":")[0]
    found = Counter(json.loads(outcome.stdout.splitlines()[-1]))
    streams = found.pop("streams")
    return f"{found.total() / 1000:,.1f} ms on {streams}", shares(found)


def shares(us: Counter[str]) -> str:
    return ", ".join(f"{name} {part / us.total():.0%}" for name, part in us.most_common() if part > 0.02 * us.total())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--hta-python", required=True, help="a Python that has HolisticTraceAnalysis")
    arguments = parser.parse_args()
    table = Table("Trace", "Device idle", "Our causes", "HTA's idle, and streams", "HTA's causes")
    for path in arguments.traces:
        (trace,) = inspect_trace(path).traces
        if causes := Counter({idle.cause: idle.us for idle in trace.idle_causes}):
            ours = table.judged(shares(causes), causes["unknown"] <= MAX_UNEXPLAINED * causes.total())
            idle = f"{trace.device_idle_us / 1000:,.1f} ms"
            table.row(path.name.partition(".")[0], idle, ours, *theirs(arguments.hta_python, path))
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
