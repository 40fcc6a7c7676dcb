"""Batched values and gradients of generated graphs match ``pytensor.function`` at each draw."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from pytensor.compile.mode import Mode
from pytensor.graph import Op

from pymc_stein.graphs.evaluate import verification
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.evaluate.elementwise import SCALAR_OPS
from pymc_stein.graphs.evaluate.numpy_ops import OP_RULES
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_op_name
from tests.support.generated_graphs import (
    COLUMN_COUNT,
    DTYPES,
    ROW_COUNT,
    SUPPORTED_EXPRESSIONS,
    TYPED_EXPRESSIONS,
    UNSUPPORTED_EXPRESSIONS,
    generate_graph,
    generate_typed_values,
)

DRAW_COUNT = 7


@pytest.fixture(autouse=True)
def disable_verification(monkeypatch):
    """Keep the fallback to ``perform`` from hiding a wrong batched function."""
    monkeypatch.setattr(verification, "MAX_VERIFIED_SIZE", -1)


def assert_matches_pytensor(inputs, outputs, values, rewrites=("never", "always")):
    """Assert that the batched outputs match PyTensor's, and return the function of each policy."""
    with pytensor.config.change_flags(cxx=""):
        reference = pytensor.function(
            inputs, outputs, mode=Mode("py", None), on_unused_input="ignore"
        )
    expected_values = zip(*(reference(*row) for row in zip(*values, strict=True)), strict=True)
    expected_values = list(map(np.array, expected_values))
    functions = []
    for rewrite in rewrites:
        functions.append(BatchedFunction(inputs, outputs, rewrite=rewrite))
        for actual, expected in zip(functions[-1](*values), expected_values, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, strict=True)
    return functions


def check_expressions(expressions, rng, **options):
    values = [
        rng.normal(size=(DRAW_COUNT, ROW_COUNT, COLUMN_COUNT)),
        rng.permutation(DRAW_COUNT) % 3,
    ]
    return assert_matches_pytensor(*generate_graph(expressions, rng), values, **options)


def iterate_op_names(function):
    """Yield the names of the Ops in the program of ``function``, including wrapped Ops."""
    for step in function.evaluator.steps:
        op = step.node.op
        yield from map(get_op_name, (op, getattr(op, "core_op", op), getattr(op, "scalar_op", op)))


def collect_subclass_names(base):
    return {base.__name__}.union(*map(collect_subclass_names, base.__subclasses__()))


@pytest.mark.slow
def test_every_supported_op_is_generated_and_matches_pytensor(rng):
    order = rng.permutation(len(SUPPORTED_EXPRESSIONS))
    generated_ops = set()
    for indices in np.array_split(order, len(order) // 2):
        for function in check_expressions([SUPPORTED_EXPRESSIONS[index] for index in indices], rng):
            assert isinstance(function.evaluator, NumpyProgram), indices
            generated_ops.update(iterate_op_names(function))
    # PyTensor 2 and 3 each lack a few of the other version's Ops.
    supported_ops = {*OP_RULES, *SCALAR_OPS} & (
        collect_subclass_names(Op) | collect_subclass_names(ps.ScalarOp)
    )
    assert supported_ops - generated_ops == set()


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(UNSUPPORTED_EXPRESSIONS)))
def test_unsupported_op_matches_pytensor(index):
    rng = np.random.default_rng(index)
    check_expressions([UNSUPPORTED_EXPRESSIONS[index]], rng, rewrites=["auto"])


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["get", "set", "add", "add ignoring duplicates"]))
def test_generated_index_matches_pytensor(data, operation):
    shape = (3, 2, 4)
    rng = np.random.default_rng(0)
    x = pt.tensor(shape=shape)
    k = pt.lscalar()
    entries = st.sampled_from([k, pt.stack([k, 0]), np.array([1, -1]), np.array([[0], [1]]), 1])
    index = tuple(data.draw(st.one_of(entries, st.slices(n))) for n in shape)
    index = data.draw(st.sampled_from([index, data.draw(numpy_strategies.basic_indices(shape))]))
    subtensor = x[index]
    assume(subtensor.owner is not None)
    result = {
        "get": lambda: subtensor,
        "set": lambda: pt.set_subtensor(subtensor, x[0, 0, 0]),
        "add": lambda: pt.inc_subtensor(subtensor, subtensor**2),
        "add ignoring duplicates": lambda: pt.inc_subtensor(subtensor, 1.0, ignore_duplicates=True),
    }[operation]()
    outputs = [result, pt.grad((result**2).sum(), x)]
    values = [rng.normal(size=(DRAW_COUNT, *shape)), rng.integers(-2, 2, DRAW_COUNT)]
    assert_matches_pytensor([x, k], outputs, values, rewrites=["never"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPED_EXPRESSIONS)
@set_graph_flags()
def test_typed_operands_match_pytensor(name):
    rng = np.random.default_rng(list(name.encode()))
    compared_count = 0
    for dtypes in zip(DTYPES, rng.permutation(DTYPES), strict=True):
        inputs = [pt.matrix(dtype=str(dtype), shape=(ROW_COUNT, COLUMN_COUNT)) for dtype in dtypes]
        values = [generate_typed_values(dtype, rng, DRAW_COUNT) for dtype in dtypes]
        try:
            output = TYPED_EXPRESSIONS[name](*inputs)
            reference = pytensor.function(
                inputs, output, mode=Mode("py", None), on_unused_input="ignore"
            )
            expected = np.array([reference(*row) for row in zip(*values, strict=True)])
        except (OverflowError, TypeError, ValueError):
            # PyTensor does not define this operation on these dtypes.
            continue
        function = BatchedFunction(inputs, [output], rewrite="never")
        assert isinstance(function.evaluator, NumpyProgram)
        (actual,) = function(*values)
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), rtol=1e-5, atol=1e-6, err_msg=str(dtypes)
        )
        compared_count += 1
    assert compared_count > 0
