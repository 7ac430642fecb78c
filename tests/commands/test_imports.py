import subprocess
import sys

import pytest
from helpers import (
    DATA,
)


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
