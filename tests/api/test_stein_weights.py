"""Dense and sparse Stein weights."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_stein
from pymc_stein import SteinError, core
from pymc_stein.core.weights import dense
from tests.support.helpers import (
    assert_same_groups,
    compute_min_ksd,
    compute_normal_logp,
    copy_groups,
    evaluate_mixture,
    run_metropolis,
    sample_log_gamma,
)


def compute_weighted_ksd(x, score, draws=None):
    """Return the KSD under the Stein weights, after asserting that they are valid."""
    weights = core.stein_weights(x, score, draws, preconditioner=1)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert np.count_nonzero(weights) <= (draws or len(x))
    return core.ksd(x, score, weights=weights, preconditioner=1)


@given(st.integers(40, 200), st.integers(1, 8))
def test_dense_and_sparse_weights_reach_minimum_ksd(sample_count, dim):
    x, score = sample_log_gamma(np.random.default_rng(sample_count), (sample_count, dim))
    min_ksd = compute_min_ksd(x, score)
    assert 0.9999 < compute_weighted_ksd(x, score) / min_ksd < 1.01
    assert compute_weighted_ksd(x, score, sample_count - 1) / min_ksd < 1.02


def test_blockwise_weights_approach_minimum_ksd(rng, monkeypatch):
    x, score = sample_log_gamma(rng, (600, 3))
    monkeypatch.setattr(dense, "MAX_EXACT_DRAWS", 0)
    monkeypatch.setattr(dense, "BLOCK_SIZE", 200)
    assert compute_weighted_ksd(x, score) / compute_min_ksd(x, score) < 1.05


@pytest.mark.parametrize("draws", [1, 10, 60])
def test_sparse_weights_have_no_higher_ksd_than_greedy_thinning(rng, draws):
    x, score = sample_log_gamma(rng, (1000, 3))
    indices = core.thin(x, score, draws, method="greedy", preconditioner=1)
    assert (
        compute_weighted_ksd(x, score, draws)
        <= core.ksd(x[indices], score[indices], preconditioner=1) + 1e-12
    )


@pytest.mark.slow
def test_dense_weights_do_not_allocate_full_kernel_matrix(rng):
    x, score = sample_log_gamma(rng, (6000, 2))
    compute_weighted_ksd(x[:50], score[:50])
    tracemalloc.start()
    weights = core.stein_weights(x, score)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 6000**2 / 5
    assert core.ksd(x, score, weights=weights) < core.ksd(x, score) / 5


@pytest.mark.parametrize("draws", [None, 40])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_weights_preserve_mode_masses(rng, draws, is_stuck):
    x = rng.normal(size=(4, 350, 2))
    x[..., 0] += [[-4], [-4], [4], [4]] if is_stuck else rng.choice([-4, 4], (4, 350), p=[0.2, 0.8])
    logp, score = evaluate_mixture(x)
    weights = core.stein_weights(x, score, draws, logp=logp)
    assert weights[x[..., 0] < 0].sum() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("draws", [None, 40])
def test_weights_preserve_discrete_frequencies(rng, draws):
    z = rng.binomial(1, 0.3, 1200)
    x = rng.normal(size=1200) / (1 + 3 * z)
    positions = np.column_stack([z, x])
    score = np.column_stack([z, -x * (1 + 3 * z) ** 2])
    weights = core.stein_weights(positions, score, draws, smooth=np.array([False, True]))
    assert weights @ z == pytest.approx(z.mean(), abs=0.02)


@pytest.mark.parametrize("draws", [None, 200])
def test_weights_preserve_heavy_tailed_quantiles(rng, draws):
    x = rng.standard_cauchy((1400, 2))
    weights = core.stein_weights(x, -2 * x / (1 + x**2), draws)
    np.testing.assert_allclose([weights @ (x < 1), weights @ (x > -1)], 0.75, atol=0.05)


def test_weights_are_zero_in_burn_in_and_equal_for_repeats(rng):
    x = run_metropolis(compute_normal_logp, np.full((2, 2), 30.0), 1.5, 600, rng)
    weights = core.stein_weights(x, -x, logp=compute_normal_logp(x))
    assert not weights[:, :10].any()
    is_repeat = (x[:, 300:] == x[:, 299:-1]).all(axis=-1)
    np.testing.assert_array_equal(weights[:, 300:][is_repeat], weights[:, 299:-1][is_repeat])
    np.testing.assert_allclose(np.tensordot(weights, x**2), 1, atol=0.05)


def test_stein_weights_returns_labeled_weights_without_mutation(idata, model):
    sliced = idata.sel(draw=slice(100, None))
    before = copy_groups(sliced)
    weights = pymc_stein.stein_weights(sliced, model)
    assert_same_groups(sliced, before)
    sigma = sliced.posterior["sigma"]
    estimate = pymc_stein.zvcv(idata, model, var_names="sigma")
    assert weights["draw"].equals(sigma["draw"])
    assert abs(sigma.weighted(weights).mean() - estimate.mean["sigma"]) < 0.03 * sigma.std()
    with pytest.raises(SteinError, match="from 1 to 600"):
        pymc_stein.stein_weights(sliced, model, 601)


def test_stein_weights_rejects_draws_from_wrong_distribution(rng):
    x = rng.normal(size=(2000, 10)) / 2
    with pytest.raises(SteinError, match="not from the model's posterior"):
        core.stein_weights(x, -x)
