"""A Gram matrix on a tensor's long side is told from the same products elsewhere, in the ops that torch records."""

import pytest
import torch
from helpers import inspect_events, op, scope
from pytorch_optimizer import SOAP, GaLore, Kron, ScalableShampoo, Shampoo
from torch.profiler import profile, record_function

from profiler_suite import build_optimizer
from profiler_suite.analysis.findings.diagnose import diagnose_optimizer
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.settings import CurrentSettings
from profiler_suite.analysis.ops.gram import long_grams
from profiler_suite.analysis.trace_result import TraceOptions, analyze_trace
from profiler_suite.trace.reader import read_trace

LONG, SHORT = 48, 12
SHAPES = [(LONG, SHORT), (LONG, SHORT), (SHORT, LONG), (SHORT, SHORT)]


def grams_in(tmp_path, step):
    for _ in range(2):
        step()
    with profile(record_shapes=True) as profiler, record_function("Optimizer.step#X.step"):
        step()
    profiler.export_chrome_trace(str(path := tmp_path / "t.json"))
    steps = analyze_trace(read_trace(path), str(path), TraceOptions()).result.optimizer_steps
    return [(gram.long, gram.short) for step in steps for gram in long_grams(step.ops)]


def quintic(x):
    gram = x @ x.mT
    return 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x


def fused_quintic(x):
    gram = x @ x.mT
    return torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)


def cubic(x):
    return 1.5 * x - 0.5 * x @ x.mT @ x


def cubic_from_the_right(x):
    return 1.5 * x - 0.5 * x @ (x.mT @ x)


def orthogonalizing(iteration, shapes, iterations, transposes=False):
    params = [torch.randn(shape) for shape in shapes]

    def step():
        for param in params:
            x = param.mT if transposes and param.shape[-2] > param.shape[-1] else param
            update = x / x.norm()
            for _ in range(iterations):
                update = iteration(update)
            x.add_(update, alpha=-0.01)

    return step


@pytest.mark.parametrize("iterations", [3, 5])
@pytest.mark.parametrize("iteration", [quintic, fused_quintic, cubic, cubic_from_the_right])
def test_newton_schulz_on_the_long_side_is_found(tmp_path, iteration, iterations):
    assert grams_in(tmp_path, orthogonalizing(iteration, SHAPES, iterations)) == [(LONG, SHORT)]


@pytest.mark.parametrize(
    ("shapes", "iteration", "iterations"),
    [
        ([(4, LONG, SHORT)], quintic, 5),
        ([(LONG, SHORT), (LONG, LONG), (LONG, 4 * LONG)], quintic, 5),
        ([(LONG, SHORT)], cubic, 1),
    ],
)
def test_it_is_found_in_a_batch_beside_other_shapes_and_in_few_iterations(tmp_path, shapes, iteration, iterations):
    assert grams_in(tmp_path, orthogonalizing(iteration, shapes, iterations)) == [(LONG, SHORT)]


@pytest.mark.parametrize("iteration", [quintic, fused_quintic, cubic])
def test_newton_schulz_on_the_short_side_is_left_alone(tmp_path, iteration):
    assert not grams_in(tmp_path, orthogonalizing(iteration, [*SHAPES, (LONG, LONG)], 5, transposes=True))


OPTIMIZERS = {
    "muon": torch.optim.Muon,
    "soap": SOAP,
    "shampoo": Shampoo,
    "shampoo between refreshes": lambda params: Shampoo(params, preconditioning_compute_steps=50),
    "shampoo with Newton's roots": lambda params: ScalableShampoo(
        params, start_preconditioning_step=1, preconditioning_compute_steps=1, shape_interpretation=False
    ),
    "psgd": lambda params: Kron(params, pre_conditioner_update_probability=1.0),
    "galore": lambda params: GaLore(
        [{"params": params, "rank": 4, "update_proj_gap": 9, "scale": 1, "projection_type": "std"}]
    ),
    **{
        name: lambda params, name=name: build_optimizer(
            name, params, precondition_frequency=2, max_preconditioner_dim=LONG
        )
        for name in ("root_inverse_shampoo", "eigendecomposed_shampoo", "eigenvalue_corrected_shampoo")
    },
}


@pytest.mark.parametrize("shapes", [SHAPES, [(LONG, SHORT), (LONG, LONG)]])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_factors_and_projections_are_left_alone(tmp_path, name, shapes):
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    assert not grams_in(tmp_path, OPTIMIZERS[name](params).step)


@pytest.mark.parametrize("between", [lambda scores: scores.softmax(-1), torch.relu, lambda scores: scores.tril()])
def test_attention_inside_a_learned_optimizer_is_left_alone(tmp_path, between):
    tokens = torch.randn(LONG, SHORT)

    def step():
        x = tokens * 2
        for _ in range(4):
            x = between(x @ x.mT) @ x

    assert not grams_in(tmp_path, step)


def test_the_exact_fix_is_advised_and_not_fewer_iterations(tmp_path):
    tall, wide, square = [1000, 100], [100, 1000], [1000, 1000]
    calls = [(0, 2000, tall, wide), (2000, 20_000, square, square), (22_000, 2000, square, tall)]
    events = [op("aten::mm", 10 + 24_000 * n + start, *call) for n in range(5) for start, *call in calls]
    step = inspect_events(tmp_path, [scope("Optimizer.step#X.step", 1, 120_100), *events]).optimizer_steps[0]
    settings = CurrentSettings({"ns_steps": 5})
    (finding,) = diagnose_optimizer(Evidence(step, optimizer="X", settings_for_cause=lambda cause: settings))
    assert "1000×1000 Gram matrix" in finding.message
    assert (finding.changes_results, "transpose" in finding.remedy, "ns_steps" in finding.remedy) == (
        False,
        True,
        False,
    )
    assert 120 - (2 + 0.1) <= finding.saving_ms < 119  # the short side's products remain
