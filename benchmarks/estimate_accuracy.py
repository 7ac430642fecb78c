"""`estimate` against a real run of the same workload, measured in turns; and its cost on a 7B model.

python benchmarks/estimate_accuracy.py [PART OF AN OPTIMIZER'S NAME]
"""

import sys
import tempfile
from dataclasses import replace

import msgspec
from common import PROFSUITE, Table, run_process

from profiler_suite.commands.estimate.extrapolation import add_time, memory_result
from profiler_suite.commands.estimate.fit import Cluster
from profiler_suite.commands.estimate.sampling import choose_sample, sample_job
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.schema import Workload
from profiler_suite.measure.capacity import estimate_memory
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.measure.rounds import describe_workload, measure

TOLERANCE, FOREIGN_TOLERANCE = 0.15, 0.2
TRANSFORMER = {"model": "transformer", "options": {"width": 384, "layers": 6, "heads": 6, "vocab": 4000}}
LARGE = {"model": "transformer", "options": {"width": 768, "layers": 12, "heads": 12, "vocab": 32000}}
DEEP = {"model": "transformer", "options": {"width": 192, "layers": 32, "heads": 6, "vocab": 1000}}
FOREIGN = {
    "torch.optim.Adafactor": {},
    "torch.optim.RMSprop": {"options": {"foreach": True}},
    "pytorch_optimizer.Lion": {},
    "pytorch_optimizer.Lamb": {},
    "pytorch_optimizer.Prodigy": {},
    "pytorch_optimizer.CAME": {},
    "pytorch_optimizer.SOAP": {},
}
CASES = [
    ("transformer, 12M", TRANSFORMER, 256, "root_inverse_shampoo"),
    ("transformer, 12M", TRANSFORMER, 128, "eigenvalue_corrected_shampoo"),
    ("mlp, 12M", {"model": "mlp", "options": {"width": 1024, "layers": 12}}, 256, "eigendecomposed_shampoo"),
    ("convnet, 12M", {"model": "convnet", "options": {"width": 64, "layers": 8}}, 128, "root_inverse_shampoo"),
    ("2,000 of 64×64", {"shapes": [{"shape": [64, 64], "count": 2000}]}, 512, "root_inverse_shampoo"),
    ("24 of 2048×2048", {"shapes": [{"shape": [2048, 2048], "count": 24}]}, 1024, "adagrad"),
    ("24 of 2048×2048", {"shapes": [{"shape": [2048, 2048], "count": 24}]}, 1024, "sgd"),
    ("transformer, 12M", TRANSFORMER, 256, "adamw"),
    ("transformer, 12M", TRANSFORMER, 256, "soap"),
    ("mlp, 0.4M", {"model": "mlp", "options": {"width": 128, "layers": 24}}, 256, "muon"),
    *(("transformer, 110M", LARGE, 256, name) for name in FOREIGN if "SOAP" not in name),
    ("transformer, 14M", DEEP, 256, "pytorch_optimizer.SOAP"),
]


def main(wanted: str) -> int:
    table = Table("Workload", "Optimizer", "Pieces measured", "Real", "Estimate", "Error", "State bytes")
    for label, workload, max_dim, name in (case for case in CASES if wanted in case[3]):
        defaults = {"max_preconditioner_dim": max_dim, "precondition_frequency": 10}
        entry = {"target": name, **FOREIGN[name]} if name in FOREIGN else name
        document = {"workload": workload, "defaults": defaults, "optimizers": [entry]}
        config = ConfigSource.open(document | {"measure": {"rounds": 12, "seconds": 30}}).resolve()
        job = job_for(config, config.optimizers[0], describe_workload(config))
        job = replace(job, memory=estimate_memory(job, "cpu"))
        # The real run has every tensor, with seeded gradients in place of the model's own.
        without_passes = replace(job, config=msgspec.structs.replace(job.config, workload=Workload(shapes=[])))
        sample, estimate = choose_sample(job), memory_result(job)
        whole, sampled = measure([without_passes, sample_job(job, sample)]).measurements
        real = timed_result(whole)
        add_time(estimate, job, sample, sampled, Cluster())
        error = estimate.time.amortized_ms / real.time.amortized_ms - 1
        is_exact = estimate.memory.state_bytes == real.memory.state_bytes
        table.row(
            label,
            name.removesuffix("_shampoo"),
            f"{sum(b.measured for b in estimate.blocks)} of {sum(b.count for b in estimate.blocks):,}",
            f"{real.time.amortized_ms:.0f} ms",
            f"{estimate.time.amortized_ms:.0f} ms",
            table.judged(f"{error:+.0%}", abs(error) <= (FOREIGN_TOLERANCE if name in FOREIGN else TOLERANCE)),
            table.judged("exact" if is_exact else "wrong", is_exact),
        )
    if wanted:
        return table.missed
    with tempfile.TemporaryDirectory() as scratch:
        usage = run_process([*PROFSUITE, "estimate", "--config", "7b.yaml"], cwd=scratch, watch_memory=True)
    cost = f"{usage.seconds:.0f} s and {usage.megabytes / 1000:.1f} GB"
    print(f"\n`estimate --config 7b.yaml` took {table.judged(cost, usage.seconds <= 120 and usage.megabytes <= 4000)}.")
    return table.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else ""))
