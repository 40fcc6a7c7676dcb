"""The batched evaluator matches SciPy and PyTensor for every chunk size, backend and rewrite."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import Mode
from scipy import linalg, special

from pymc_stein.graphs.evaluate import batched
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.evaluate.linear_algebra import solve_with_blas
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.evaluate.options import EvalOptions


@pytest.mark.parametrize("is_compiled", [False, True])
def test_chunked_evaluation_matches_scipy(rng, monkeypatch, is_compiled):
    monkeypatch.setattr(batched, "CHUNK_BYTES", 1000)
    v = pt.vector(shape=(4,))
    graphs = [pt.logsumexp(v), pt.log1mexp(-v), pt.clip(v, 1, 2), pt.add(v > 1, v > 2, v)]
    graphs += [pt.tri_gamma(v), pt.constant(7), pt.softplus(-9 * v)]
    function = BatchedFunction([v], graphs, EvalOptions(backend="numba" if is_compiled else None))
    x = rng.gamma(2, size=(203, 4))
    expected_values = [special.logsumexp(x, axis=1), np.log(-np.expm1(-x)), x.clip(1, 2)]
    expected_values += [x + (x > 1) + (x > 2), special.polygamma(1, x), np.full(203, 7)]
    expected_values.append(np.logaddexp(0, -9 * x))
    for actual, expected in zip(function(x), expected_values, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12)
    assert function.chunk_size < 203


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.integers(-5, 4), min_size=1, max_size=30), st.booleans())
def test_grouped_sums_and_linear_algebra_match_pytensor(index, lower):
    v = pt.vector(shape=(5,))
    weights = np.arange(len(index)) + 1.0
    cholesky_factor = pt.linalg.cholesky(pt.diag(1 + v**2) + 0.5, lower=lower)
    solution = pt.linalg.solve_triangular(
        cholesky_factor, pt.concatenate([v[1:], [1.0]]), lower=lower
    )
    branches = pt.switch(weights > 3, pt.softplus(v[index]), pt.softplus(-v[index]))
    total = branches @ weights + solution @ solution + (v**5).sum()
    graphs = [total, pt.grad(total, v)]
    x = np.random.default_rng(0).normal(size=(7, 5))
    reference = BatchedFunction([v], graphs, EvalOptions(compile_kwargs={"mode": Mode("py", None)}))
    for rewrite in ("always", "never"):
        function = BatchedFunction([v], graphs, rewrite=rewrite)
        for actual, expected in zip(function(x), reference(x), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 6), st.integers(1, 3), st.booleans(), st.floats(-30, 30))
def test_rewriting_preserves_scaled_sums_and_gradients(
    row_count, column_count, is_grouped, log_scale
):
    rng = np.random.default_rng(row_count)
    v = pt.vector(shape=(4,))
    mean = (
        v[rng.integers(3, size=row_count)]
        if is_grouped
        else rng.normal(size=(row_count, 3)) @ v[:3]
    )
    scale = pt.exp(v[3] + log_scale)
    z = (rng.normal(size=(column_count, row_count)) - mean) / scale
    terms = [2 - z**2 / 2 - pt.log(scale), -z[0] * mean * rng.integers(9, size=row_count) + v[0]]
    terms[0] = pt.switch(v[0] > -0.5, terms[0], -7)
    graphs = [term.sum() for term in terms] + [terms[0].sum(axis=0)]
    graphs += [pt.grad(total, v) for total in graphs[:2]]
    x = rng.normal(size=(5, 4))
    rewritten, reference = (
        BatchedFunction([v], graphs, rewrite=policy) for policy in ("always", "never")
    )
    assert isinstance(rewritten.evaluator, NumpyProgram)
    for actual, expected in zip(rewritten(x), reference(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("offset", [-743.0, -720.0, -36.0, 36.0, 705.0])
def test_unoptimized_gradient_keeps_precision(offset):
    v = pt.vector(shape=(3,))
    shifted = v + offset
    terms = [
        pt.logsumexp(shifted),
        pt.logaddexp(shifted[0], shifted[1]),
        pt.log(pt.special.softmax(v + offset * np.eye(3)[0]))[0],
        pt.log(1 - pt.sigmoid(shifted[0])) + pt.log(pt.sigmoid(shifted[1])),
        pt.log1p(pt.exp(shifted[0])),
        pm.logp(pm.Bernoulli.dist(pm.math.invprobit(v[0] + offset / 20)), 1),
        pm.logcdf(pm.Normal.dist(v[0]), offset / 19.3),
        pm.logp(pm.Categorical.dist(logit_p=v + offset * np.eye(3)[0]), 0),
        pm.logp(pm.Poisson.dist(pt.exp(shifted[0])), 2),
        pm.logp(pm.Binomial.dist(5, logit_p=shifted[0]), 2),
    ]
    x = np.random.default_rng(0).normal(scale=0.3, size=(4, 3))
    for term in rewrite_pregrad(batched.to_plain_tensors(terms)):
        graphs = [term, pt.grad(term, v)]
        actual = BatchedFunction([v], graphs, rewrite="auto")(x)
        expected = BatchedFunction([v], graphs, rewrite="always")(x)
        np.testing.assert_allclose(
            np.column_stack(actual), np.column_stack(expected), rtol=1e-9, atol=1e-12
        )


def test_rewrite_is_deferred_until_input_is_large_or_result_is_nan(monkeypatch):
    monkeypatch.setattr(batched, "MIN_BYTES_FOR_REWRITE", 1e7)
    v = pt.scalar()
    graph = pt.grad(pt.switch(v > 0, pt.sqrt(v), 0), v)
    small, undefined, large = (BatchedFunction([v], [graph], rewrite="auto") for _ in range(3))
    assert list(small(np.array([4.0]))[0]) == [0.25]
    assert list(undefined(np.array([4.0, -1.0]))[0]) == [0.25, 0]
    large(np.ones(5_000_000))
    policies = [function.rewrite_policy for function in (small, undefined, large)]
    assert policies == ["auto", "always", "always"]


@given(st.integers(1, 70), st.integers(0, 3), st.booleans(), st.booleans(), st.booleans())
def test_triangular_solve_matches_scipy_in_any_layout(
    order, column_count, lower, is_unit, is_transposed
):
    rng = np.random.default_rng(order)
    matrices = rng.normal(size=(2, order, order)) / order + 2 * np.eye(order)
    matrices = matrices.mT if is_transposed else matrices
    right_hand_sides = rng.normal(size=(2, column_count, order)).mT
    for matrix, right_hand_side, actual in zip(
        matrices,
        right_hand_sides,
        solve_with_blas(matrices, right_hand_sides, lower, is_unit),
        strict=True,
    ):
        expected = linalg.solve_triangular(
            matrix, right_hand_side, lower=lower, unit_diagonal=is_unit
        )
        np.testing.assert_allclose(actual, expected, atol=1e-12)
