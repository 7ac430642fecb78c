"""`estimate`'s verdict covers a whole training iteration."""

import itertools
import json
import shlex

import pytest
import torch
from helpers import DATA, write_config

from profiler_suite import estimate

EIGHT_BILLION = {"shapes": [{"shape": [10_000, 10_000], "count": 80}]}
TRANSFORMER = {"model": "transformer", "options": {"width": 512, "layers": 4, "vocab": 32_000, "context": 512}}


def frozen_backbone():
    with torch.device("meta"):
        model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, bias=False) for _ in range(100)])
        return model.requires_grad_(False).append(torch.nn.Linear(8192, 8))


def large_tables():
    with torch.device("meta"):
        model = torch.nn.Linear(8, 8)
        model.register_buffer("queue", torch.empty(5 * 10**9))
        model.cache = torch.empty(10**9, dtype=torch.int8)
        return model


def wide_batch(branches=False):
    """Its hidden layer's output takes 4 GB, which the ReLU keeps, and so does the gradient on each side of it."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 1000), torch.nn.ReLU(), torch.nn.Linear(1000, 1))

    def loss():
        value = model(torch.randn(10**6, 4)).mean()
        print(value.item())
        return -value if branches and value > 0 else value

    return model, loss


def unusual(kind):
    student = torch.nn.Linear(1000, 8)
    sizes = itertools.cycle([64, 8192])
    with torch.device("meta"):
        teacher = torch.nn.Linear(1000, 10**6).requires_grad_(False)
    recurrent = torch.nn.LSTM(8, 8)

    def under_cuda_autocast():
        with torch.autocast("cuda"):
            return student(torch.randn(10**5, 1000)).sum()

    return torch.nn.ModuleDict({"student": student, "recurrent": recurrent}), {
        "teacher": lambda: student(inputs := torch.randn(1, 1000)).sum() * teacher(inputs).sum(),
        "sizes": lambda: student(torch.randn(next(sizes), 1000)).sum(),
        "recurrent": lambda: recurrent(torch.randn(4, 2, 8))[0].sum(),
        "autocast": under_cuda_autocast,
    }[kind]


@pytest.fixture
def estimated(tmp_path):
    def run(workload, optimizer="adamw", config=None, **options):
        document = {"workload": workload, "optimizers": [optimizer], **(config or {})}
        return estimate(document, memory_only=True, out=tmp_path / "run", force=True, **options).optimizers[0]

    return run


def test_frozen_weights_count_and_only_fsdp_divides_them(estimated):
    result = estimated({"target": f"{__name__}.frozen_backbone"}, device_memory="8GB")
    assert (result.fits, result.per_rank.frozen_bytes) == (False, 100 * 4 * 8192**2)
    assert result.fewest_ranks == {"none": None, "state": None, "all": 5}


def test_buffers_count_whole_on_every_rank(estimated):
    result = estimated({"target": f"{__name__}.large_tables"}, device_memory="16GB", ranks=8, shard="all")
    assert (result.fits, result.per_rank.frozen_bytes) == (False, 21 * 10**9)


def test_ddps_buckets_count_and_a_gpu_is_meant_unless_the_cpu_is_named(estimated):
    gpu, cpu = (
        estimated(EIGHT_BILLION, config={"device": name}, device_memory="80GB", ranks=8) for name in ("auto", "cpu")
    )
    assert (gpu.fits, gpu.per_rank.communication_bytes) == (False, 32 * 10**9)
    assert (gpu.per_rank.temporary_bytes // 10**9, cpu.per_rank.temporary_bytes // 10**9) == (4, 1)
    assert (gpu.per_rank.reserve_bytes > 10**9, cpu.per_rank.reserve_bytes) == (True, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_master_weights_take_sixteen_bytes_a_parameter_and_without_a_batch_nothing_fits(estimated, dtype):
    result = estimated(EIGHT_BILLION, config={"mixed_precision": "master_weights", "dtype": dtype}, device_memory="1TB")
    held = result.per_rank
    sizes = held.parameter_bytes, held.gradient_bytes, held.master_bytes, held.state_bytes
    assert [round(n_bytes / 1e9) for n_bytes in sizes] == [16, 16, 32, 64]
    assert (result.fits, held.activation_bytes, result.largest_batch) == (None, None, None)


def test_a_targets_own_loss_gives_its_activations_unless_it_branches_on_values(estimated):
    result = estimated({"target": f"{__name__}.wide_batch"}, device_memory="16GB")
    assert (result.fits, result.per_rank.activation_bytes) == (True, pytest.approx(12e9, rel=0.01))
    result = estimated({"target": f"{__name__}.wide_batch", "options": {"branches": True}}, device_memory="16GB")
    assert (result.fits, result.per_rank.activation_bytes) == (None, None)


@pytest.mark.parametrize(
    ("kind", "fits", "gigabytes"),
    [("teacher", False, 4), ("autocast", True, 0.6), ("sizes", None, 0), ("recurrent", None, 0)],
)
def test_all_that_a_loss_uses_counts_or_the_answer_is_unknown(estimated, kind, fits, gigabytes):
    result = estimated({"target": f"{__name__}.unusual", "options": {"kind": kind}}, device_memory="3GB")
    assert (result.fits, round((result.per_rank.activation_bytes or 0) / 1e9, 1)) == (fits, gigabytes)


def test_the_largest_batch_fits_and_one_more_does_not(estimated):
    def at(batch):
        return estimated(TRANSFORMER | {"options": TRANSFORMER["options"] | {"batch": batch}}, device_memory="8GB")

    largest = at(1).largest_batch
    assert [(result.fits, result.largest_batch) for result in map(at, (largest, largest + 1))] == [
        (True, largest),
        (False, largest),
    ]


@pytest.mark.parametrize(("device_memory", "changed"), [("3GB", {"batch"}), ("1.5GB", {"batch", "ranks", "shard"})])
def test_the_smallest_change_works_as_it_is_printed(cli, tmp_path, device_memory, changed):
    config = write_config(tmp_path, device="auto", workload=TRANSFORMER, optimizers=["adamw"])
    command = "estimate", "--config", config, "--memory-only", "--device-memory", device_memory, "--json"
    (missed,) = json.loads(cli(*command, "--out", "run").out)["optimizers"]
    assert (missed["fits"], set(missed["smallest_change"])) == (False, changed)
    flags = (tmp_path / "run/report.md").read_text().partition("would fit is ")[2].partition(".\n")[0].replace("`", "")
    assert json.loads(cli(*command, *shlex.split(flags)).out)["optimizers"][0]["fits"]


@pytest.mark.parametrize(
    ("optimizer", "gathered", "temporary"),
    [("muon", 0, 5_242_880), ({"target": "hard_to_estimate.Flattens"}, 4 * 4 * 8 * 512 * 1024, None)],
)
def test_fused_experts_are_gathered_only_if_the_step_mixes_them(estimated, optimizer, gathered, temporary):
    result = estimated({"shapes": [{"shape": [8, 512, 1024], "count": 4}]}, optimizer, ranks=4, shard="all")
    assert result.whole_matrix_bytes == gathered
    assert temporary is None or result.per_rank.temporary_bytes == pytest.approx(temporary, rel=0.01)


def test_an_estimate_of_nothing_fails_and_says_why(cli, tmp_path):
    outcome = cli("estimate", "--config", write_config(tmp_path, optimizers=[{"target": "planted.Leaks"}]))
    assert (outcome.code, "still grows" in outcome.out.splitlines()[1], "still grows" in outcome.err) == (3, True, True)


def test_a_stored_fit_that_left_out_activations_is_kept_but_not_repeated(cli):
    path = DATA / "released-214135e/estimate/results.json"
    outcome = cli("report", path.parent, "--out", "copy")
    assert json.loads(path.read_text())["optimizers"][0]["fits"] is True
    assert ("is unknown" in outcome.out, " fits" in outcome.out) == (True, False)
