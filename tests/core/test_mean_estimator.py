"""Weighted means from one set of control variates, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_stein.core import mean_estimator
from pymc_stein.core.control_variates import estimators
from pymc_stein.core.draws import Draws
from pymc_stein.core.mean_estimator import MeanEstimator


def sample_standard_normal(rng):
    x = rng.normal(size=(4, 500, 2))
    return x, Draws.from_arrays(x, -x)


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.floats(-500, 500))
def test_weighted_means_match_exponential_tilts(seed, log_offset):
    """Weights exp(t·x) turn N(0, I) into N(t, I), and have the mean exp(|t|² / 2)."""
    rng = np.random.default_rng(seed)
    x, draws = sample_standard_normal(rng)
    tilts = rng.uniform(-0.3, 0.3, (5, 2))
    log_weights = x @ tilts.T + log_offset
    result = MeanEstimator(draws).estimate_weighted_means(x, log_weights)

    assert (np.abs(result.mean - tilts) <= 4 * result.mcse).all()
    expected_log_normalizer = (tilts**2).sum(axis=1) / 2 + log_offset
    error = np.abs(result.log_normalizer - expected_log_normalizer)
    assert (error <= 4 * result.log_normalizer_mcse + 1e-12).all()
    plain_mcse = 1 / np.sqrt(draws.sample_count)
    assert (result.mcse < plain_mcse / 10).all()


def test_weighted_means_reuse_the_control_variates_in_every_batch(rng, monkeypatch):
    x, draws = sample_standard_normal(rng)
    log_weights = x @ rng.uniform(-0.3, 0.3, (2, 6))
    estimator = MeanEstimator(draws)
    expected = estimator.estimate_weighted_means(x, log_weights)

    monkeypatch.setattr(estimators, "StackingFitter", None)
    monkeypatch.setattr(mean_estimator, "make_chunk_slices", lambda *_: [slice(2), slice(2, 6)])
    actual = estimator.estimate_weighted_means(x, log_weights)
    assert actual.mean == pytest.approx(expected.mean, abs=1e-7)


def test_weights_of_infinite_variance_give_infinite_mcse(rng):
    x, draws = sample_standard_normal(rng)
    log_weights = 0.45 * x[..., :1] ** 2
    result = MeanEstimator(draws).estimate_weighted_means(np.tanh(x), log_weights)
    assert np.isinf(result.mcse).all()
    assert np.isinf(result.log_normalizer_mcse).all()
