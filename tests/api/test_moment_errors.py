"""Means, standard deviations and correlations at extreme scales, and of rare events."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_stein
from pymc_stein import core
from pymc_stein.core.control_variates.estimate import ControlVariates
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.draws import Draws
from pymc_stein.core.marginals.moments import estimate_correlations, estimate_means_and_sds
from pymc_stein.core.marginals.quantity_samples import ColumnEstimate, QuantitySamples
from pymc_stein.core.stats.mcse import propagate_mcse
from pymc_stein.core.stats.plain_mean import PlainMean, QuantityMetadata
from tests.support.helpers import make_idata


def build_quantity_samples(values, x):
    """Build QuantitySamples for (chain, draw, quantity) ``values`` at standard normal ``x``."""
    draws = Draws.from_arrays(x, -x)
    control_variates = ControlVariates(
        draws, ZvcvOptions.from_arguments(), np.ones(draws.dim, bool)
    )

    def estimate_means(column_values, metadata):
        fit = control_variates(column_values, metadata)
        return ColumnEstimate(
            fit.mean, fit.mcse, lambda: PlainMean.from_values(column_values, metadata, draws)
        )

    metadata = QuantityMetadata.from_events(np.zeros(values.shape[2], bool))
    return QuantitySamples(
        values, metadata, [None] * values.shape[2], np.arange(draws.sample_count), estimate_means
    )


@settings(max_examples=5)
@given(st.integers(0, 999), st.lists(st.floats(-250, 250), min_size=4, max_size=4))
@example(0, [-250, -90, 250, -200])
def test_moments_are_scale_equivariant(seed, exponents):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, 250, 2))
    a, b = np.moveaxis(x, -1, 0)
    values = np.dstack([np.sin(a + b), np.exp(a / 2), rng.poisson(2, a.shape), np.tan(3 * b)])
    scales = 10.0 ** np.array(exponents)
    original = build_quantity_samples(values, x)
    scaled = build_quantity_samples(values * scales, x)
    np.testing.assert_allclose(
        estimate_means_and_sds(scaled) / scales, estimate_means_and_sds(original), 1e-4
    )
    np.testing.assert_allclose(estimate_correlations(scaled), estimate_correlations(original), 1e-4)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_summary_sd_is_exact_at_extreme_scales(rng, scale):
    with pm.Model() as model:
        pm.Normal("x")
    idata = make_idata({"x": rng.normal(size=1000)})
    row = pymc_stein.summary(idata, model, lambda x: scale * x).loc["fn"]
    assert 0 < row["mcse_sd"] < 1e-6 * scale
    assert abs(row["sd"] - scale) < 4 * row["mcse_sd"]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_propagated_mcse_is_scale_equivariant(rng, scale):
    jacobian = rng.normal(size=(2, 3))
    batches = rng.normal(size=(3, 64))
    mcse = np.array([8.0, 12.0, 50.0])
    expected = scale * propagate_mcse(jacobian, mcse, batches)
    np.testing.assert_allclose(propagate_mcse(jacobian, scale * mcse, scale * batches), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("rho", "threshold"), [(0.45, 2.6), (-0.2, 1.9), (0.999, 2.6)])
def test_correlation_interval_covers_for_rare_events(rho, threshold):
    covariance = np.array([[1, rho], [rho, 1]])
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(2), covariance)
    probability = stats.norm.sf(threshold)
    joint = stats.multivariate_normal(cov=covariance).cdf([-threshold, -threshold])
    expected = (joint - probability**2) / (probability - probability**2)
    for seed in range(5):
        x = np.random.default_rng(seed).multivariate_normal(np.zeros(2), covariance, 4000)
        estimate = pymc_stein.correlation(make_idata({"x": x}), model, lambda x: x > threshold)
        mcse = estimate.mcse["correlation"][0, 1]
        assert abs(estimate.mean["correlation"][0, 1] - expected) < 4 * mcse < 1.5


def test_correlation_interval_covers_for_rare_excesses():
    covariance = np.array([[1, 0.45], [0.45, 1]])
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(2), covariance)
    reference_draws = np.random.default_rng(99).multivariate_normal(
        np.zeros(2), covariance, 2_000_000
    )
    expected = np.corrcoef(np.maximum(reference_draws - 2.5, 0).T)[0, 1]
    for x in np.split(reference_draws[:20_000], 5):
        estimate = pymc_stein.correlation(
            make_idata({"x": x}), model, lambda x: pm.math.maximum(x - 2.5, 0)
        )
        error = abs(estimate.mean["correlation"][0, 1] - expected)
        assert error < 4 * estimate.mcse["correlation"][0, 1]


def test_correlation_of_constants_is_nan(rng):
    with pm.Model() as model:
        pm.Normal("x")
        pm.Bernoulli("z", 1e-5, shape=2)
    idata = make_idata({"x": rng.normal(size=400), "z": np.zeros((400, 2), int)})
    assert pymc_stein.correlation(idata, model, var_names="z").mean["correlation"].isnull().all()
    expected = np.full((3, 3), np.nan)
    expected[0, 0] = 1
    estimate = pymc_stein.correlation(idata, model, var_names=["x", "z"])
    np.testing.assert_array_equal(estimate.mean["correlation"], expected)


@pytest.mark.slow
def test_argmax_probabilities_sum_to_one():
    totals = []
    for seed in range(8):
        x = np.random.default_rng(seed).normal(size=(4, 500, 40))
        totals.append(core.zvcv(x == x.max(axis=-1, keepdims=True), x, -x).mean.sum())
    assert np.mean(totals) == pytest.approx(1, abs=0.012)
