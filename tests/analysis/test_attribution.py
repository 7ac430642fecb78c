import pytest

from profiler_suite.analysis.ops.attribution import parameter_costs
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.common import Breakdown, Op, OpInputs

SQUARE, WIDE = [8, 8], [8, 32]


def times(*calls):
    def called(ms, dims):
        return [OpInputs(dims=dims, types=[], calls=1, self_ms=ms, total_ms=ms, fastest_ms=ms)]

    ops = [Op(name=name, calls=1, self_ms=ms, share=0, inputs=called(ms, dims)) for name, ms, *dims in calls]
    parameters = [Parameter(name="square", shape=(8, 8)), Parameter(name="wide", shape=(8, 32), count=4)]
    state = {name: 0 for parameter in parameters for name in parameter.tensor_names()}
    return [cost.ms for cost in parameter_costs(parameters, state, Breakdown(ops=ops), None)]


def test_elementwise_work_on_a_square_belongs_to_the_square_parameter():
    assert times(("aten::mul_", 1, SQUARE), ("aten::mul_", 16, WIDE)) == [1, 16]


def test_work_on_the_factors_of_oblong_parameters_is_not_all_charged_to_a_square_one():
    assert times(("aten::mm", 6, SQUARE, SQUARE), ("aten::mm", 16, SQUARE, WIDE)) == pytest.approx([2, 20])
