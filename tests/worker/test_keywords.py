"""Advice may name only the keywords that building the optimizer would accept and use."""

import pytest
import torch

from profiler_suite import build_optimizer
from profiler_suite.worker.keywords import keywords_of


class Fixed(torch.optim.AdamW):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)


class PassesOn(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class Swallows(torch.optim.Optimizer):
    def __init__(self, params, **ignored):
        super().__init__(params, {"fused": None})


def closed(params):
    return PassesOn(params)


def open_ended(params, **options):
    return PassesOn(params, **options)


@pytest.mark.parametrize(
    ("builder", "expected"),
    [(torch.optim.SGD, True), (Fixed, False), (PassesOn, True), (Swallows, False), (closed, False), (open_ended, True)],
)
def test_a_key_in_the_groups_is_not_always_a_keyword(builder, expected):
    optimizer = builder([torch.zeros(2)])
    assert "fused" in optimizer.param_groups[0]
    assert ("fused" in keywords_of(optimizer, builder)) == expected
    assert ("fused" in keywords_of(optimizer)) == (expected or builder is closed)


def test_a_built_in_takes_its_options():
    assert "batch_blocks" in keywords_of(build_optimizer("sgd", [torch.zeros(2)]))
