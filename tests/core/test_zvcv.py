"""``core.zvcv`` with polynomial and default control variates."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from pymc_stein import SteinError, core
from pymc_stein.core.control_variates import estimators
from tests.support.helpers import (
    assert_covers,
    compute_normal_logp,
    evaluate_mixture,
    run_metropolis,
    sample_log_gamma,
)


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from(["auto", None]))
def test_zvcv_is_exact_for_polynomials_on_gaussian(dim, order, penalty):
    rng = np.random.default_rng(10 * dim + order)
    covariance_root = np.eye(dim) + 0.5 * rng.random((dim, dim))
    center, weights = rng.normal(size=(2, dim))
    z = rng.normal(size=(1500, dim))
    x = center + z @ covariance_root
    expected = stats.norm(center @ weights, np.linalg.norm(covariance_root @ weights)).moment(order)
    score = -z @ np.linalg.inv(covariance_root).T
    result = core.zvcv((x @ weights) ** order, x, score, order=order, penalty=penalty)
    assert result.mean == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_unpenalized_zvcv_matches_regression_on_monomials(rng, order):
    x, score = sample_log_gamma(rng, (120, 2))
    x = x * [0.2, 5]
    score = score / [0.2, 5]
    a, b = x.T
    columns = [np.ones(120)]
    for m, n in product(range(order + 1), repeat=2):
        if 0 < m + n <= order:
            gradient = m * score[:, 0] / a + n * score[:, 1] / b
            columns.append(a**m * b**n * (m * (m - 1) / a**2 + n * (n - 1) / b**2 + gradient))
    expected = np.linalg.lstsq(np.transpose(columns), np.sin(x))[0][0]
    result = core.zvcv(np.sin(x), x, score, order=order, penalty=None)
    np.testing.assert_allclose(result.mean, expected, rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"order": 2}, {"order": 2, "penalty": None}])
def test_intervals_cover_without_excessive_width(rng, options):
    mean = special.digamma(3)
    expected = np.repeat([mean, special.polygamma(1, 3) + mean**2, stats.gamma(3).cdf(1)], 3)
    errors = []
    reported_mcse = []
    for _ in range(30):
        x, score = sample_log_gamma(rng, (4, 500, 3))
        result = core.zvcv(np.concatenate([x, x**2, x < 0], axis=-1), x, score, **options)
        errors.append(result.mean - expected)
        reported_mcse.append(result.mcse)
    assert np.mean(np.abs(errors) < 1.96 * np.array(reported_mcse)) >= 0.9
    assert (
        np.median(np.median(reported_mcse, axis=0) / np.sqrt(np.mean(np.square(errors), axis=0)))
        < 3
    )


@given(st.floats(-12, 12), st.floats(-100, 100))
def test_estimates_are_affine_equivariant(log_scale, shift):
    x, score = sample_log_gamma(np.random.default_rng(0), (600, 2))
    scale = 10**log_scale
    original = core.zvcv(np.sin(x), x, score)
    transformed = core.zvcv(scale * (np.sin(x) + shift), 1000 * x - 5, score / 1000)
    np.testing.assert_allclose(transformed.mean / scale - shift, original.mean, atol=1e-7)
    np.testing.assert_allclose(transformed.mcse / scale, original.mcse, rtol=1e-3)


@given(st.integers(1, 4), st.integers(16, 60), st.integers(1, 80))
def test_interval_covers_with_few_draws_in_any_dimension(chain_count, draw_count, dim):
    x, score = sample_log_gamma(
        np.random.default_rng(dim), (chain_count, draw_count, dim), shape=10.0
    )
    result = core.zvcv(x[..., 0], x, score)
    assert np.isfinite(result.mcse)
    assert_covers(result, special.digamma(10))


def test_tail_probabilities_have_reduced_variance(rng):
    covariance = 0.7 + 0.3 * np.eye(4)
    x = rng.multivariate_normal(np.zeros(4), covariance, (4, 1000))
    result = core.zvcv(x > 1.5, x, -x @ np.linalg.inv(covariance))
    expected = stats.norm.sf(1.5)
    assert_covers(result, expected)
    assert np.all(result.mcse**2 < expected * (1 - expected) / 4000 / 20)


def test_coefficients_fitted_on_subset_apply_to_all_draws(rng):
    x, score = sample_log_gamma(rng, (4, 10_001, 3))
    result = core.zvcv(np.stack([x, x < 0]).transpose(1, 2, 0, 3), x, score)
    assert_covers(result, [[special.digamma(3)], [stats.gamma(3).cdf(1)]])
    assert np.all(result.mcse < [[1e-4], [3e-4]])


def test_constant_is_returned_unchanged(rng):
    x = rng.normal(size=(300, 2))
    x[:, 1] = 0.1
    result = core.zvcv(x, x, -x)
    assert (result.mean[1], result.mcse[1]) == (0.1, 0)
    assert abs(result.mean[0]) < 1e-10


@pytest.mark.parametrize("threshold", [2.5, 3.2, 3.9])
def test_rare_event_estimate_is_valid_probability_and_covers(rng, threshold):
    x = rng.normal(size=(4, 500, 1))
    result = core.zvcv(x[..., 0] > threshold, x, -x)
    assert 0 <= result.mean <= 1
    assert_covers(result, stats.norm.sf(threshold), z=3)


@pytest.mark.parametrize(
    ("nu", "has_finite_variance"), [(1, False), (2, False), (3, True), (5, True)]
)
def test_mcse_is_infinite_only_for_infinite_variance(rng, nu, has_finite_variance):
    for _ in range(5):
        x = rng.standard_t(nu, (4000, 1))
        result = core.zvcv(np.hstack([x, np.cos(np.arctan(x))]), x, -(nu + 1) * x / (nu + x**2))
        assert np.isfinite(result.mcse[0]) == has_finite_variance
        assert has_finite_variance or result.mean[0] == pytest.approx(x.mean())
        assert_covers(result, [0, stats.t(nu).expect(lambda t: (1 + t * t) ** -0.5)])


def test_lognormal_has_finite_mcse(rng):
    for _ in range(10):
        x = rng.normal(size=(4000, 1))
        result = core.zvcv(np.exp(x), x, -x)
        assert result.mcse < stats.lognorm(1).std() / np.sqrt(4000)
        assert_covers(result, np.exp(0.5))


def test_burn_in_is_dropped(rng):
    x = run_metropolis(compute_normal_logp, np.full((4, 2), 50.0), 1.7, 3000, rng)
    result = core.zvcv(np.cos(x), x, -x)
    assert 50 < result.burn_in < 500
    assert result.mcse.max() < 0.005
    assert_covers(result, np.exp(-0.5))


def test_stuck_chains_are_reweighted_with_logp_and_inflate_mcse_without(rng):
    x = rng.normal(size=(4, 1000, 5))
    x[..., 0] += [[-4], [-4], [4], [4]]
    logp, score = evaluate_mixture(x)
    weighted = core.zvcv(x[..., 0] < 0, x, score, logp=logp)
    assert weighted.mcse < 0.01
    assert_covers(weighted, 0.2)
    assert_covers(core.zvcv(x[..., 0] < 0, x, score), 0.2, z=1.96)


def test_biased_draws_are_corrected(rng):
    x = 0.3 + 0.8 * rng.normal(size=(4000, 3))
    result = core.zvcv(np.hstack([x, x**2, x > 1]), x, -x)
    assert result.corrected
    np.testing.assert_allclose(result.mean, np.repeat([0, 1, stats.norm.sf(1)], 3), atol=0.02)
    assert_covers(result, np.repeat([0, 1, stats.norm.sf(1)], 3), z=1.96)


def make_narrow_draws(z):
    return z[..., :10] / 2, -z[..., :10] / 2


def make_mean_field_draws(z, dim):
    precision = np.linalg.inv(0.5 + 0.5 * np.eye(dim))
    x = z[..., :dim] / np.sqrt(precision.diagonal())
    return x, -x @ precision


def make_banana_mean_field_draws(z):
    """Map ``z`` to the optimal mean-field fit to x ~ N(0, 1), y ~ N(x², 0.5), with scores."""
    x = np.sqrt(0.22) * z[..., 0]
    y = 0.22 + 0.5 * z[..., 1]
    scaled_residual = (y - x**2) / 0.25
    return np.stack([x, y], axis=-1), np.stack(
        [2 * x * scaled_residual - x, -scaled_residual], axis=-1
    )


@pytest.mark.parametrize(
    "make_draws",
    [
        make_narrow_draws,
        lambda z: make_mean_field_draws(z, 10),
        lambda z: make_mean_field_draws(z, 100),
        make_banana_mean_field_draws,
    ],
)
def test_draws_from_wrong_distribution_are_rejected(rng, make_draws):
    x, score = make_draws(rng.normal(size=(4000, 100)))
    with pytest.raises(SteinError, match="not from the model's posterior"):
        core.zvcv(x, x, score)
    with pytest.raises(SteinError, match="not from the model's posterior"):
        core.thin(x, score, 100)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((100, 500), {"order": 6}, "the limit"),
        ((20, 5), {"order": 2, "penalty": None}, "the limit with 20 draws is 18"),
        ((100, 2), {"order": 0}, "whole number"),
        ((100, 2), {"penalty": "l1"}, "unknown"),
        ((5, 2), {}, "too few"),
    ],
)
def test_invalid_options_are_rejected(rng, shape, options, message):
    x = rng.normal(size=shape)
    with pytest.raises(SteinError, match=message):
        core.zvcv(x, x, -x, **options)


def test_slow_coordinate_inflates_mcse_of_other_quantities(rng):
    x = rng.normal(size=(4, 1000, 2))
    well_mixed_mcse = core.zvcv(np.cos(x[..., 0]), x, -x).mcse
    x[..., 1:] = run_metropolis(compute_normal_logp, rng.normal(size=(4, 1)), 0.03, 1000, rng)
    plain_mcse = np.cos(x[..., 0]).std() / np.sqrt(4000)
    assert well_mixed_mcse < plain_mcse / 20
    assert core.zvcv(np.cos(x[..., 0]), x, -x).mcse > 0.9 * plain_mcse


def test_mcse_includes_float32_rounding(rng):
    x = np.log(rng.gamma(8, size=(4000, 1))).astype("float32")
    rate = np.exp(x.astype(float))
    assert_covers(core.zvcv(rate * (1 + 3e-8), x, 8 - rate), 8, z=1.96)


def test_segmented_estimates_match_unsegmented(rng, monkeypatch):
    x, score = (array.reshape(4, -1, 3) for array in sample_log_gamma(rng, (40_000, 3)))
    values = np.dstack([np.sin(x[..., :1] * np.linspace(0.1, 2, 40)), x > 1.5, 0 * x, x > 9])
    unsegmented = core.zvcv(values, x, score)
    monkeypatch.setattr(estimators, "ELEMENTS_PER_SEGMENT", 0)
    segmented = core.zvcv(values, x, score)
    np.testing.assert_allclose(segmented.mean, unsegmented.mean, rtol=1e-9)
    ratios = segmented.mcse[unsegmented.mcse > 0] / unsegmented.mcse[unsegmented.mcse > 0]
    assert np.median(ratios) == pytest.approx(1, abs=0.1)
    assert 0.8 < ratios.min() <= ratios.max() < 1.5
