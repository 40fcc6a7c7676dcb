"""The batched evaluator identifies each Op by its class, and verifies its own results."""

import importlib
import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor import sparse
from pytensor.graph import Op
from scipy.sparse import csr_matrix

from pymc_stein import SteinError
from pymc_stein.graphs.evaluate import batched, elementwise, numpy_ops
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.op_classes import get_class_key
from tests.support.helpers import USES_DATATREE, make_idata


def list_subclasses(base):
    return {base}.union(*map(list_subclasses, base.__subclasses__()))


def test_op_key_identifies_one_class():
    importlib.import_module("pymc.dims")
    keys = [get_class_key(op_class) for op_class in list_subclasses(Op)]
    assert max(map(keys.count, [*numpy_ops.OP_RULES, *elementwise.SCALAR_OPS])) == 1
    dense_op = pt.dot(pt.matrix(), pt.matrix()).owner.op
    sparse_op = sparse.dot(csr_matrix(np.eye(2)), pt.matrix()).owner.op
    assert get_class_key(type(dense_op)) == "Dot"
    assert get_class_key(type(sparse_op)) in set(numpy_ops.OP_RULES) - {"Dot"}
    assert get_class_key(type("Dot", (type(dense_op),), {"__module__": "user_code"})) == ""


@settings(max_examples=12)
@given(st.sampled_from(["bool", "int8", "uint8"]), st.sampled_from(["never", "always"]))
def test_cumsum_counts_are_preserved_by_later_ops(dtype, rewrite):
    def compute_counts(module, x):
        counts = (x > 0).astype(dtype).cumsum()
        concatenated = module.concatenate([counts, (x > 1).astype(dtype)])
        return [counts, counts.max(), counts * 2, counts + counts[::-1], counts > 3, concatenated]

    x = pt.vector(shape=(600,))
    draws = np.random.default_rng(0).normal(size=(5, 600))
    actual = BatchedFunction([x], compute_counts(pt, x), rewrite=rewrite)(draws)
    expected = zip(*(compute_counts(np, draw) for draw in draws), strict=True)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_variadic_sum_of_booleans_counts_them(rng):
    x = pt.vector(shape=(20,))
    draws = rng.normal(size=(5, 20))
    (actual,) = BatchedFunction([x], [pt.add(x > 0, x > -1, x)], rewrite="never")(draws)
    np.testing.assert_allclose(actual, draws + (draws > 0) + (draws > -1))


def test_wrong_batched_function_falls_back_to_perform(rng, monkeypatch):
    monkeypatch.setitem(numpy_ops.OP_RULES, "CumOp", numpy_ops.make_rule(lambda node, x: x))
    monkeypatch.setitem(elementwise.SCALAR_OPS, "Switch", lambda condition, a, b: a)
    monkeypatch.setattr(batched, "MIN_ELEMENTS_FOR_FUSION", 0)
    x = pt.vector(shape=(20,))
    draws = rng.normal(size=(50, 20))
    function = BatchedFunction([x], [pt.switch(x > 0, x, 2 * x).cumsum()], rewrite="never")
    expected = np.where(draws > 0, draws, 2 * draws).cumsum(axis=1)
    np.testing.assert_allclose(function(draws)[0], expected)
    assert sum(step.is_fallback for step in function.evaluator.steps) == 2


def test_rounding_error_causes_no_fallback(rng, caplog):
    x = pt.vector(shape=(30,))
    distances = np.subtract.outer(np.arange(30), np.arange(30)) / 20
    covariance = pt.exp(x[0] - distances**2) + 1e-8 * np.eye(30)
    solution = pt.linalg.solve_triangular(pt.linalg.cholesky(covariance), x, lower=True)
    outputs = [(1e9 * (x - x.mean())).sum(), solution, pt.linalg.cholesky(-covariance)]
    with caplog.at_level(logging.DEBUG, "pymc_stein"):
        BatchedFunction([x], outputs, rewrite="never")(rng.normal(size=(5, 30)))
    assert "draw by draw" not in caplog.text


@pytest.mark.parametrize("is_column", [True, False])
def test_zvcv_supports_a_sparse_design_matrix(rng, is_column):
    design = csr_matrix(np.eye(3)[np.arange(18) % 3])
    observed = rng.normal(size=18)
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=3)
        fitted = sparse.dot(design, beta[:, None] if is_column else beta)
        pm.Normal("y", fitted.ravel(), observed=observed)
    mean = design.T @ observed / 7
    idata = make_idata({"beta": mean + rng.normal(size=(800, 3)) / np.sqrt(7)})
    fn = {"fitted": lambda beta: sparse.dot(design, beta), "predicted": lambda y: y}
    if not (is_column or USES_DATATREE):
        # PyTensor 2 has no gradient for a vector operand.
        with pytest.raises(SteinError, match="'beta', the density has no gradient"):
            pm.zvcv(idata, model, fn)
        return
    estimate = pm.zvcv(idata, model, fn)
    for name in fn:
        assert estimate.mean[name].values == pytest.approx(design @ mean, abs=1e-8)
