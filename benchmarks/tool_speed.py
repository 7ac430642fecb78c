"""profsuite's own cost, as whole processes, in turns with what it is held against."""

import statistics
import sys
import tempfile
from functools import partial

from common import PROFSUITE, Table, in_turns, median_ratio, run_process

USUAL_SCRIPT = """
import torch
from profiler_suite import build_optimizer
from profiler_suite.config.load import ConfigSource

config = ConfigSource.open("many-small.yaml").resolve({"defaults.batch_blocks": False})
for spec in config.optimizers:
    params = [torch.nn.Parameter(torch.randn(e.shape)) for e in config.workload.shapes for _ in range(e.count)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = build_optimizer(spec.preconditioner, params, **spec.options)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        for _ in range(spec.options["precondition_frequency"]):
            optimizer.step()
    profile.export_chrome_trace(f"{spec.name}.json")
    print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=5))
"""
MANY_SMALL = [*PROFSUITE, "analyze", "--config", "many-small.yaml", "--set", "defaults.batch_blocks=false"]


def main() -> int:
    table = Table("Measure", "Ours", "Against", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as scratch:

        def against(label: str, ours: list[str], theirs: list[str], rounds: int, limit: float) -> None:
            timers = {"ours": ours, "theirs": theirs}
            seconds = in_turns(
                {k: partial(lambda c: run_process(c, scratch).seconds, c) for k, c in timers.items()}, rounds
            )
            ratio = median_ratio(seconds["ours"], seconds["theirs"])
            medians = (f"{statistics.median(seconds[side]):.3g} s" for side in timers)
            table.row(label, *medians, table.judged(f"{ratio:.2f}×", ratio <= limit), f"≤ {limit:.2f}×")

        against(
            "`--help`, against `import click`", [*PROFSUITE, "--help"], [sys.executable, "-c", "import click"], 21, 3
        )
        usual = [sys.executable, "-c", USUAL_SCRIPT]
        against("unbatched `many-small.yaml`, against the usual script", MANY_SMALL, usual, 2, 1 / 3)

        few, many = (
            run_process([*MANY_SMALL, "--set", f"workload.shapes.0.count={n}"], scratch, True) for n in (200, 2000)
        )
        for what, unit in (("seconds", "s"), ("megabytes", "MB")):
            large, small = getattr(many, what), getattr(few, what)
            ratio = table.judged(f"{large / small:.2f}×", large <= 11 * small)
            table.row(
                "the same with 2,000 tensors, against 200", f"{large:.0f} {unit}", f"{small:.0f} {unit}", ratio, "≤ 11×"
            )
        for amount, unit, limit in ((many.seconds, "s", 60), (many.megabytes, "MB", 1500)):
            cell = table.judged(f"{amount:,.0f} {unit}", amount <= limit)
            table.row("the same with 2,000 tensors", cell, "", "", f"≤ {limit:,} {unit}")
        mission = [*PROFSUITE, "analyze", "--config", "shampoo.yaml"]
        against("`shampoo.yaml`, against `import torch`", mission, [sys.executable, "-c", "import torch"], 7, 12 / 2)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
