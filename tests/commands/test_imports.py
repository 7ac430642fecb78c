import subprocess
import sys

import pytest
from helpers import DATA


@pytest.mark.parametrize(
    "args",
    [
        ["--help"],
        ["inspect", DATA / "damaged/base.json"],
        ["compare", DATA / "run-v1", DATA / "run-v1"],
        ["report", DATA / "run-v1"],
    ],
    ids=lambda args: args[0],
)
def test_commands_that_need_no_torch_do_not_import_it(args, tmp_path):
    code = "import sys; from profiler_suite.cli import invoke; sys.exit(invoke(sys.argv[1:]) or 'torch' in sys.modules)"
    out = ["--out", tmp_path] if len(args) > 1 else []
    assert subprocess.run([sys.executable, "-c", code, *args, *out], capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("args", "unneeded"),
    [
        (["--help"], ["msgspec", "profiler_suite.results"]),
        (
            ["inspect", DATA / "damaged/base.json"],
            ["tensorboard", "matplotlib", "ruamel.yaml", "profiler_suite.commands.race.report"],
        ),
    ],
    ids=["help", "inspect"],
)
def test_start_up_imports_no_writer_and_no_other_commands_report(args, unneeded):
    code = (
        "import sys; from profiler_suite.cli import invoke; invoke(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, check=True)
    assert not set(unneeded) & set(done.stderr.split())
