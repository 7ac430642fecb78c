import numpy as np
import pytest
import torch
from helpers import TESTS
from planted import Healthy
from simulated import measured

from profiler_suite.measure.same_results import Replays, compare_results

MATRICES = {"shapes": [{"shape": [12, 20], "count": 2}, [20]]}
MLP = {"model": "mlp", "options": {"width": 8, "layers": 1, "inputs": 4, "batch": 2}}


class Noisy(Healthy):
    def update(self, param, lr):
        draw = np.random.default_rng().normal() if self.settings.get("unseeded") else np.random.normal()
        param.add_(param.grad + (draw + torch.randn_like(param)) * self.settings.get("noise", 1), alpha=-lr)


class CountsInItsClass(Healthy):
    total = 0

    def update(self, param, lr):
        type(self).total += 1
        param.add_(param.grad, alpha=-lr / self.total)


class InBfloat16(Healthy):
    def update(self, param, lr):
        grad = param.grad.to(getattr(torch, self.settings.get("dtype", "bfloat16")))
        param.add_(grad * 0.3 + grad * 0.4 if self.settings.get("split") else grad * 0.7, alpha=-lr)


class Offset(Healthy):
    def update(self, param, lr):
        param.add_(param.grad + self.settings["offset"], alpha=-lr)


class MissesTheLast(Healthy):
    def update(self, param, lr):
        param.view(-1)[:-1].add_(param.grad.view(-1)[:-1], alpha=-lr)


def entry(target, **options):
    return {"target": target if "." in target else f"{__name__}.{target}", "options": options}


def ours(name, **options):
    return {"name": name, "options": {"precondition_frequency": 5, "max_preconditioner_dim": 20} | options}


def compared(base, new, workload=MATRICES, limit_s=90, **config):
    sides = [measured(optimizer, workload, clock=_ticks(), **config)[1] for optimizer in (base, new)]
    return compare_results(*map(Replays, sides), limit_s)


def _ticks():
    """A clock on which each reading takes a hundredth of a second, so that warming up is soon over."""
    ticks = iter(range(10**9))
    return lambda: next(ticks) / 100


ADAMW, SPARSE = "torch.optim.AdamW", {"target": "planted.sparse_model"}
SPARSE_SPLIT = entry("torch.optim.SparseAdam") | {"parameters": "0.weight"}


@pytest.mark.training
@pytest.mark.parametrize(
    ("base", "new", "workload"),
    [
        (entry(ADAMW), entry(ADAMW, fused=True), MLP),
        (ours("root_inverse_shampoo"), ours("eigendecomposed_shampoo"), MATRICES),
        (entry("torch.optim.SGD", momentum=0.9), entry("torch.optim.SGD", momentum=0.9, fused=True), MLP),
        (entry("InBfloat16"), entry("InBfloat16", split=True), MATRICES),
        (entry("Noisy"), entry("Noisy"), MATRICES),
        (entry("CountsInItsClass"), entry("CountsInItsClass"), MATRICES),
        (SPARSE_SPLIT, SPARSE_SPLIT, SPARSE),
        (*[entry("hard_to_estimate.Hooks") | {"receives": "model"}] * 2, MLP),
    ],
)
def test_harmless_rewrites_are_the_same(base, new, workload):
    sameness = compared(base, new, workload)
    assert (sameness.same_results, sameness.first_difference, sameness.update_error < 0.02) == (True, None, True)
    assert sameness.steps_compared >= 1100


def test_a_gap_that_only_small_gradients_show_is_not_called_identical():
    sameness = compared(entry("Offset", lr=100, offset=0), entry("Offset", lr=100, offset=1e-11))
    assert (sameness.same_results, 0 < sameness.update_error < 1e-5) == (True, True)


@pytest.mark.parametrize(
    ("base", "new", "step", "error"),
    [
        (entry(ADAMW), entry(ADAMW, maximize=True), 1, 2),
        (entry(ADAMW), entry(ADAMW, eps=1e-7), 1, None),
        (entry("InBfloat16", dtype="float32"), entry("InBfloat16"), 1, None),
        (entry("Noisy"), entry("Noisy", noise=1.1), 1, None),
        (entry("planted.Healthy"), entry("MissesTheLast"), 1, None),
        (ours("root_inverse_shampoo"), ours("root_inverse_shampoo", precondition_frequency=6), 5, None),
        (ours("soap", precondition_frequency=900), ours("soap", precondition_frequency=901), 900, None),
    ],
)
def test_small_bugs_are_found_at_their_first_step(base, new, step, error):
    sameness = compared(base, new)
    assert (sameness.same_results, sameness.first_difference.step, sameness.first_difference.tensor) == (
        False,
        step,
        "shapes.0.0",
    )
    assert sameness.update_error > 3 * sameness.rounding_error
    assert error is None or sameness.update_error == pytest.approx(error, rel=0.01)


def test_weights_too_coarse_to_show_a_bug_are_widened():
    sameness = compared(entry(ADAMW, lr=1e-6), entry(ADAMW, lr=1.01e-6), dtype="bfloat16")
    assert (sameness.same_results, sameness.results_note) == (False, "it shows in float64")


@pytest.mark.training
def test_an_optimizer_that_differs_from_itself_cannot_be_told():
    sameness = compared(entry("Noisy", unseeded=True), entry("Noisy", unseeded=True))
    assert (sameness.same_results, "seed any generator" in sameness.results_note) == (None, True)


def test_steps_that_stop_short_of_the_second_refresh_do_not_show_sameness():
    sameness = compared(entry(ADAMW), entry(ADAMW), limit_s=0.05)
    assert (sameness.same_results, "second refresh" in sameness.results_note) == (None, True)


@pytest.fixture
def signed(monkeypatch):
    """The benchmark's optimizer, with a fault that only training shows."""
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    return lambda **options: entry("rewrites.Signed", **options)


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("stops at a missing gradient", 1),
        ("leaves weights of 0 alone", 1),
        ("keeps the gradient without a copy", 2),
        ("drops a decay of 1e-7 a step", 2),
        ("ignores the schedule", 4),
        ("keeps the first gradient tensor", 5),
        ("keeps its first betas", 8),
        pytest.param("skips a gradient of 0", 23, marks=pytest.mark.training),
        pytest.param("skips a step at a rate of 0", 35, marks=pytest.mark.training),
        pytest.param("does not clip a spike", 51, marks=pytest.mark.training),
        pytest.param("its warm-up never ends", 301, marks=pytest.mark.training),
        pytest.param("stops decaying late", 601, marks=pytest.mark.training),
        pytest.param("forgets its mean at step 1,000", 1000, marks=pytest.mark.training),
    ],
)
def test_faults_that_only_training_shows_are_found_where_they_begin(signed, fault, step):
    sameness = compared(signed(), signed(fault=fault))
    assert sameness.same_results is False
    assert sameness.first_difference.step - step in (0, 1)  # a sign may need a step to flip


class SkipsOnes(Healthy):
    def update(self, param, lr):
        if not (param == 1).all():
            super().update(param, lr)


class SkipsMissing(Healthy):
    def update(self, param, lr):
        if param.grad is not None:
            super().update(param, lr)


class Normalized(Healthy):
    def update(self, param, lr):
        param.add_(param.grad / param.grad.norm(), alpha=-lr)


@pytest.mark.training
def test_an_optimizer_that_a_zero_gradient_ruins_is_compared_without_one():
    assert compared(entry("Normalized"), entry("Normalized")).same_results


def with_a_norm():
    return torch.nn.LayerNorm(4)


def with_unseeded_weights():
    layer = torch.nn.Linear(4, 4)
    layer.weight.data = torch.from_numpy(np.random.default_rng().random((4, 4), np.float32))
    return layer


def test_the_replay_starts_from_the_workloads_own_weights():
    sameness = compared(entry("planted.Healthy"), entry("SkipsOnes"), {"target": f"{__name__}.with_a_norm"})
    assert (sameness.same_results, sameness.first_difference.tensor) == (False, "weight")


@pytest.mark.training
def test_weights_that_differ_between_the_sides_are_no_change():
    assert compared(entry(ADAMW), entry(ADAMW), {"target": f"{__name__}.with_unseeded_weights"}).same_results


def test_failing_on_a_missing_gradient_that_the_base_takes_is_a_change():
    sameness = compared(entry("SkipsMissing"), entry("planted.Healthy"))
    assert (sameness.same_results, "fails where the base does not" in sameness.results_note) == (False, True)
