"""The symbolic Stein operator, Stein kernel and KSD against independent references."""

import math

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stein_thinning.kernel import vfk0_imq

from pymc_stein import core, symbolic
from pymc_stein.core.operator.polynomials import evaluate_polynomial_controls, list_terms_up_to


def compile_graph(inputs, output):
    return pytensor.function(inputs, output, mode="FAST_COMPILE", on_unused_input="ignore")


def test_stein_kernel_matches_published_formula(rng):
    x, y, score_x, score_y = rng.normal(size=(4, 6, 3))
    precision = np.cov(rng.normal(size=(3, 9)))
    kernel = symbolic.stein_kernel(x, y, score_x, score_y, precision=precision)
    np.testing.assert_allclose(
        compile_graph([], kernel)(), vfk0_imq(x, y, score_x, score_y, precision)
    )


def test_stein_kernel_with_custom_profile_has_zero_mean():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    x = nodes[:, None]
    y = np.array([0.7])
    kernel = compile_graph(
        [], symbolic.stein_kernel(x, y, -x, -y, kernel=lambda r: pt.exp(-r / 3))
    )()
    assert abs(weights @ kernel) < 1e-12 < kernel.max()


def test_ksd_gradient_matches_finite_difference(rng):
    x = pt.matrix()
    discrepancy = symbolic.ksd(x, -x)
    function = compile_graph([x], [discrepancy, pytensor.grad(discrepancy, x)])
    start, direction = rng.normal(size=(2, 5, 2))
    difference = function(start + 1e-6 * direction)[0] - function(start - 1e-6 * direction)[0]
    assert difference / 2e-6 == pytest.approx((function(start)[1] * direction).sum(), rel=1e-6)


def test_polynomial_controls_match_stein_operator_on_hermite_polynomials(rng):
    x = pt.vector()
    score = pt.vector()
    hermite = [1, x, (x**2 - 1) / np.sqrt(2), (x**3 - 3 * x) / np.sqrt(6)]
    terms = list_terms_up_to(2, 3)
    polynomials = pt.stack(
        [math.prod(hermite[degree][coordinate] for coordinate, degree in term) for term in terms]
    )
    operator = compile_graph([x, score], symbolic.stein_operator(polynomials, x, score))
    positions, scores = rng.normal(size=(2, 1, 2))
    np.testing.assert_allclose(
        evaluate_polynomial_controls(positions, scores, terms)[0], operator(positions[0], scores[0])
    )


def test_stein_operator_on_linear_function_equals_scaled_score():
    x = pt.vector()
    assert compile_graph([x], symbolic.stein_operator(2 * x[1], x, -x))([1.0, 3.0]) == -6


@pytest.fixture(scope="module")
def symbolic_ksd():
    x, score, precision = pt.matrices(3)
    return compile_graph([x, score, precision], symbolic.ksd(x, score, precision=precision))


@given(st.integers(1, 600), st.integers(1, 9), st.booleans())
def test_compiled_ksd_matches_symbolic_graph(symbolic_ksd, sample_count, dim, is_isotropic):
    rng = np.random.default_rng(sample_count)
    x, score = rng.normal(size=(2, sample_count, dim))
    matrix = 4 * np.eye(dim) if is_isotropic else np.atleast_2d(np.cov(rng.normal(size=(dim, 30))))
    compiled = core.ksd(x, score, preconditioner=2.0 if is_isotropic else matrix)
    assert compiled == pytest.approx(symbolic_ksd(x, score, np.linalg.inv(matrix)), rel=1e-10)
