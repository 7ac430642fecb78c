"""Install profsuite in a new environment outside the checkout, and use it there.

python .ci/check_install.py wheel|git
"""

import json
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: object, cwd: Path) -> str:
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        requirement: object = f"git+{ROOT.as_uri()}"
        if source == "wheel":
            run(sys.executable, "-m", "build", "--outdir", scratch, ROOT, cwd=scratch)
            requirement = next(scratch.glob("*.whl"))
        run(sys.executable, "-m", "venv", "env", cwd=scratch)
        run(scratch / "env/bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", requirement, cwd=scratch)

        profsuite = scratch / "env/bin/profsuite"
        analysis = json.loads(run(profsuite, "analyze", "--config", "shampoo.yaml", "--json", cwd=scratch))
        assert [optimizer["status"] for optimizer in analysis["optimizers"]] == ["ok"] * 5

        with subprocess.Popen(
            [profsuite, "view", "--port", "0"], cwd=scratch, stdout=subprocess.PIPE, text=True
        ) as view:
            try:
                plugins = view.stdout.readline().split()[3].partition("#")[0] + "data/plugin"
                address = f"{plugins}/profsuite"
                fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
                (only_run,) = json.load(fetch(f"{address}/runs"))
                assert b"root_inverse_shampoo" in fetch(f"{address}/report?run={only_run}").read()
                assert b"export async function render" in fetch(f"{address}/index.js").read()
                assert b"profsuite/charts.js" in fetch(f"{plugins}/pytorch_profiler/index.html").read()
            finally:
                view.send_signal(signal.SIGTERM)
    print(f"Installed from {source}: analyze and the TensorBoard tab work.")


if __name__ == "__main__":
    main(sys.argv[1])
