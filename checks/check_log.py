"""Running the check's commands, and keeping what they print and what was found."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from profiler_suite.processes import kill_tree

ROOT = Path(__file__).resolve().parent.parent


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str
    is_timing: bool = False  # a busy machine can fail it


class CheckLog:
    def __init__(self, folder: Path, limit_s: float) -> None:
        self.folder, self.results = folder, list[Result]()
        self._began, self._limit_s = time.monotonic(), limit_s
        (folder / "logs").mkdir(parents=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def python(
        self, log: str, *args: object, cwd: Path | None = None, allowed: tuple[int, ...] = (0,), **variables: str
    ) -> int:
        """No command may take more than half of the time that is left, so that one which hangs spares the rest."""
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        limit_s, log_file = (self._limit_s - self.seconds) / 2, self.folder / "logs" / f"{log}.txt"
        with log_file.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, *map(str, args)],
                cwd=cwd or self.folder,
                env=os.environ | {"PYTHONPATH": path} | variables,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
            try:
                code = process.wait(limit_s)
            except subprocess.TimeoutExpired:
                raise CommandFailed(f"stopped after {limit_s:.0f} s; see logs/{log}.txt") from None
            finally:
                if process.poll() is None:
                    kill_tree(process.pid)
        if code not in allowed:
            raise CommandFailed(f"exit code {code}; see logs/{log}.txt")
        return code

    def profsuite(self, command: str, *args: object, cwd: Path | None = None, name: str = "") -> dict:
        """The exit code must be 1 if the verdict is a regression, and else 0. `name` is that of its folder and log."""
        out = self.folder / (name := name or command)
        allowed = (0, 1) if command == "gate" else (0,)
        code = self.python(name, "-m", "profiler_suite", command, "--out", out, *args, cwd=cwd, allowed=allowed)
        results = json.loads((out / "results.json").read_bytes())
        if code != (results.get("verdict") == "regressed"):
            raise CommandFailed(f"exit code {code} does not fit the verdict; see logs/{name}.txt")
        return results

    def holds(self, name: str, passed: bool, detail: object, is_timing: bool = False) -> None:
        self.results.append(result := Result(name, bool(passed), str(detail), is_timing))
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {result.detail}", flush=True)

    def agrees(self, name: str, ours: float | None, reference: float, tolerance: float, unit: str) -> None:
        if ours is None:
            self.holds(name, False, "profsuite gave no figure")
            return
        ratio, digits = ours / reference, 3 if unit == "ms" else 0
        detail = f"{ours:,.{digits}f} against {reference:,.{digits}f} {unit}, {ratio:.3f}× (limit {1 + tolerance:g}×)"
        self.holds(name, 1 / (1 + tolerance) <= ratio <= 1 + tolerance, detail, is_timing=unit == "ms")

    def write(self, machine: str) -> bool:
        """Returns whether every check passed."""
        passed = sum(result.passed for result in self.results)
        rows = [
            f"| {result.name} | {'ok' if result.passed else '**failed**'} | {result.detail} |"
            for result in self.results
        ]
        summary = f"{passed} of {len(self.results)} checks passed in {self.seconds:.0f} s, on {machine}."
        lines = ["# profsuite's device check", "", summary, "", "| Check | Outcome | Detail |", "|---|---|---|", *rows]
        (self.folder / "summary.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        document = {"machine": machine, "seconds": self.seconds, "checks": list(map(asdict, self.results))}
        (self.folder / "summary.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
        print(f"\n{summary}\nAttach the folder {self.folder} to a bug report; it holds this machine's paths and setup.")
        return passed == len(self.results)
