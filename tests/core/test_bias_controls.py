"""The control variates that the bias check uses."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pymc_stein.core.checks import bias_controls


@given(st.integers(2, 9), st.integers(1, 40))
def test_matrix_product_sums_match_explicit_controls(dim, sample_count):
    rng = np.random.default_rng(sample_count)
    arguments = (*rng.normal(size=(2, dim, sample_count)), slice(None))
    for family in (
        bias_controls.build_quadratic_controls(dim),
        bias_controls.build_fourier_controls(dim, has_cross_terms=True)[-1],
    ):
        controls = family.evaluate(*arguments)
        coefficients = rng.normal(size=family.control_count)
        expected = [controls.sum(axis=1), (controls**2).sum(axis=1)]
        np.testing.assert_allclose(family.compute_sums(*arguments), expected, atol=1e-10)
        np.testing.assert_allclose(
            family.evaluate_combination(coefficients, *arguments),
            coefficients @ controls,
            atol=1e-10,
        )
