"""How work is divided among ranks, and what is found in that, on synthetic figures and traces."""

from collections import Counter

import pytest
import torch
from helpers import event, op, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import inspect_trace
from profiler_suite.analysis.findings.rank_work import MatrixWork, RankCost, uneven_ranks
from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.measure.protocol import BadInput, Exited, Hung, OptimizerAssignment, Sharding, WorkerFailure
from profiler_suite.measure.sharding import owners, rows_of, share_of
from profiler_suite.measure.worker_group import first_cause
from profiler_suite.results.analysis import Parameter, ParameterCost
from profiler_suite.results.common import Timing

KINDS = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.booleans()), min_size=1)


@given(st.integers(1, 60), st.integers(1, 12))
def test_rows_are_cut_as_torch_chunks_them(length, ranks):
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(ranks)]
    assert [list(rows_of(length, rank, ranks)) for rank in range(ranks)] == chunks + [[]] * (ranks - len(chunks))


@given(KINDS, st.integers(2, 9))
def test_the_shares_hold_every_element_once_and_owners_differ_by_at_most_a_tensor(kinds, ranks):
    parameters = [Parameter(name=f"p{n}", shape=kind[:2], count=kind[2]) for n, kind in enumerate(kinds)]
    whole = frozenset(parameter.name for parameter, kind in zip(parameters, kinds, strict=True) if kind[3])
    assignment = OptimizerAssignment(OptimizerSpec("x"), parameters, Sharding(whole, cuts_rows=True))
    shares = [share_of(assignment, rank, ranks).parameters for rank in range(ranks)]
    assert sum(each.elements for share in shares for each in share) == sum(each.elements for each in parameters)
    owned = [sum(each.elements for each in share if each.name in owners(assignment, ranks)) for share in shares]
    assert max(owned) - min(owned) <= max(each.elements // each.count for each in parameters)


def hung(*progress):
    failure = Hung("timed out")
    failure.progress = progress
    return failure


@pytest.mark.parametrize(
    ("failures", "cause"),
    [
        ({0: WorkerFailure("connection closed"), 2: Exited("killed")}, "rank 2: killed"),
        ({1: WorkerFailure("NaN"), 0: WorkerFailure("connection closed")}, "rank 1: NaN"),
        ({0: hung(7, 3), 1: hung(7, 2), 2: hung(8, 3)}, "rank 1: timed out"),
        ({0: hung(7, 3), 1: hung(), 2: hung()}, "ranks 1 and 2: timed out"),
        ({rank: WorkerFailure("no such option") for rank in range(3)}, "every rank: no such option"),
    ],
)
def test_the_rank_that_caused_the_others_failures_is_named(failures, cause):
    assert str(first_cause(failures, 3)) == cause


def test_only_what_every_rank_refuses_is_bad_input():
    kinds = [type(first_cause(dict.fromkeys(range(count), BadInput("no")), 3)) for count in (1, 3)]
    assert kinds == [WorkerFailure, BadInput]


def rank_with(slowdown=1, **times):
    """A tensor's name gives its side, as in a256."""
    costs = [ParameterCost(name=name, shape=(int(name[1:]),) * 2, ms=ms) for name, ms in times.items()]
    return RankCost(slowdown * sum(times.values()), costs, MatrixWork(0, 1, {}, Counter(), False))


def straggler(*ranks, noise_ms=1):
    ms = max(rank.compute_ms for rank in ranks)
    step = Timing(plain_ms=ms, refresh_ms=None, amortized_ms=ms, amortized_ci_ms=(ms, ms + 2 * noise_ms), total_s=1)
    return uneven_ranks(ranks, step, has_whole_tensors=True)


def test_a_straggler_has_its_tensors_and_the_time_of_a_balanced_assignment():
    finding = straggler(rank_with(c16=5, d16=5), rank_with(a256=40, b256=40))
    assert (finding.evidence["rank"], finding.evidence["balanced_ms"], finding.saving_ms) == (1, 45, 35)
    assert "`a256` and `b256` (256×256)" in finding.message


def test_a_tensor_that_no_assignment_balances_must_be_cut():
    finding = straggler(rank_with(a512=90), rank_with(b16=10))
    assert (finding.evidence["balanced_ms"], finding.changes_results) == (50, None)
    assert finding.remedy.startswith("No assignment")


def test_noise_makes_no_straggler():
    assert straggler(rank_with(1.3, a64=10), rank_with(b64=10)) is None
    assert straggler(rank_with(a64=14), rank_with(b32=10), noise_ms=5) is None
    assert "its device" in straggler(rank_with(3, a64=10), rank_with(b64=10)).remedy


def findings_on_two_ranks(folder, before, first, last, sides=(64, 64)):
    """The collective `before` precedes each optimizer step, which begins with `first` and ends with `last`."""

    def collective(kind, ts):
        inputs = {"Input Dims": [[4096]], "Input type": ["float"]}
        return [op(f"c10d::{kind}_", ts, 5), event(f"gloo:{kind}", ts + 1, 20, "user_annotation", 2, **inputs)]

    for rank, side in enumerate(sides):
        events = []
        for start in (0, 10_000, 20_000):
            events += [
                scope(f"ProfilerStep#{start}", start + 1, 9000),
                scope("Optimizer.step#X.step", start + 500, 8000),
            ]
            events.append(op("aten::mm", start + 1000, 100 * side, [side, side], [side, side]))
            for kind, ts in ((before, 100), (first, 600), (last, 8000)):
                events += collective(kind, start + ts) if kind else []
        write_trace(folder / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 2})
    return [finding for trace in inspect_trace(folder).traces for finding in trace.findings]


@pytest.mark.parametrize(
    ("before", "first", "last", "is_repeated"),
    [
        ("all_reduce", None, None, True),  # DDP
        ("reduce_scatter", "all_gather", None, True),  # FSDP, and every rank gathers every gradient
        ("reduce_scatter", None, None, False),  # FSDP, on its own rows
        ("all_reduce", None, "broadcast", False),  # ZeRO-1
        ("all_reduce", None, "all_gather", False),  # Distributed Shampoo
        ("reduce_scatter", "all_to_all", "all_to_all", False),  # dion
        (None, None, None, False),  # nothing shows that the gradients are the same
    ],
)
def test_equal_work_is_repeated_only_if_the_collectives_show_it(tmp_path, before, first, last, is_repeated):
    findings = findings_on_two_ranks(tmp_path, before, first, last)
    repeated = [finding for finding in findings if finding.id == "redundant_work"]
    assert [finding.saving_ms for finding in repeated] == pytest.approx([3.2] * is_repeated)
    assert any("less arithmetic" in finding.remedy for finding in findings) != is_repeated


def test_unequal_work_is_not_repeated(tmp_path):
    findings = findings_on_two_ranks(tmp_path, "all_reduce", None, None, sides=(64, 32))
    assert "redundant_work" not in {finding.id for finding in findings}
