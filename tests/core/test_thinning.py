"""``core.thin`` with the balanced and greedy methods."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
from stein_thinning.thinning import thin as reference_thin

from pymc_stein import SteinError, core
from pymc_stein.runtime import threads
from tests.support.helpers import compute_normal_logp, evaluate_mixture, run_metropolis


def sample_correlated_log_gamma(rng, sample_count, dim):
    """Return correlated log-gamma draws and their scores, each of shape (sample_count, dim)."""
    z = np.log(rng.gamma(3, size=(sample_count, dim)))
    mixing = np.eye(dim) + rng.random((dim, dim))
    return z @ mixing, (3 - np.exp(z)) @ np.linalg.inv(mixing).T


def thin_positions(x, score, draws=100, **options):
    return x.reshape(-1, x.shape[-1])[core.thin(x, score, draws, **options)]


def assert_standard_moments(draws):
    assert np.abs(draws.mean(axis=0)).max() < 0.1
    assert np.abs(draws.std(axis=0) - 1).max() < 0.1


@pytest.mark.slow
@given(st.integers(30, 1500), st.integers(2, 9), st.sampled_from(["id", "med", "sclmed", "smpcov"]))
def test_greedy_matches_reference_implementation(sample_count, dim, preconditioner):
    x, score = sample_correlated_log_gamma(np.random.default_rng(sample_count), sample_count, dim)
    indices = core.thin(x, score, 25, method="greedy", preconditioner=preconditioner)
    np.testing.assert_array_equal(indices, reference_thin(x, score, 25, True, preconditioner))


def test_scalar_preconditioner_is_length_scale_and_matrix_is_its_square(rng):
    x, score = sample_correlated_log_gamma(rng, 500, 3)
    expected = reference_thin(x, score, 30, standardize=False, preconditioner="9")
    for preconditioner in (3, 3.0, 9 * np.eye(3)):
        indices = core.thin(x, score, 30, method="greedy", preconditioner=preconditioner)
        np.testing.assert_array_equal(indices, expected)


@pytest.mark.parametrize("method", ["balanced", "greedy"])
def test_ties_resolve_to_lowest_index(rng, method):
    x, score = (np.tile(array, (3, 1)) for array in sample_correlated_log_gamma(rng, 301, 5))
    assert core.thin(x, score, 50, method=method).max() < 301


@pytest.mark.parametrize("method", ["balanced", "greedy"])
def test_results_are_independent_of_thread_count(rng, monkeypatch, method):
    x, score = sample_correlated_log_gamma(rng, 3000, 4)
    monkeypatch.setattr(threads, "ELEMENTS_PER_THREAD", 1)
    results = []
    for thread_count in "125":
        monkeypatch.setenv("NUMBA_NUM_THREADS", thread_count)
        results.append((core.thin(x, score, 30, method=method).tolist(), core.ksd(x, score)))
    assert results[0] == results[1] == results[2]


@given(st.floats(-6, 6), st.floats(-100, 100))
def test_thinning_is_invariant_to_shift_and_scale(log_scale, shift):
    x, score = sample_correlated_log_gamma(np.random.default_rng(0), 500, 3)
    scale = 10 ** (log_scale * np.array([1, 0, -1]))
    indices_after_transform = core.thin((x + shift) * scale, score / scale, 20)
    np.testing.assert_array_equal(indices_after_transform, core.thin(x, score, 20))


@given(st.integers(1, 3), st.integers(1, 30), st.integers(1, 5), st.data())
def test_small_inputs_give_valid_indices(chain_count, draw_count, dim, data):
    x = np.random.default_rng(draw_count).normal(size=(chain_count, draw_count, dim)).round(1)
    x[..., data.draw(st.integers(0, dim)) :] = 0.5
    thinned_count = data.draw(st.integers(1, chain_count * draw_count))
    for method in ("balanced", "greedy"):
        indices = core.thin(x, -x, thinned_count, method=method, logp=compute_normal_logp(x))
        assert len(indices) == thinned_count
        assert 0 <= indices.min() <= indices.max() < chain_count * draw_count


def test_thinning_is_invariant_to_layout_and_dtype(rng):
    x = rng.normal(size=(400, 1)).astype("float32")
    expected = core.thin(x.astype(float), -x.astype(float), 10)
    for positions in (x, x[:, 0], x[None], x.tolist(), np.repeat(x, 2, axis=0)[::2]):
        np.testing.assert_array_equal(core.thin(positions, -np.array(positions), 10), expected)


@pytest.mark.parametrize("dim", [2, 10, 50])
def test_thinned_moments_beat_random_subset(rng, dim):
    x = rng.normal(size=(4, 1000, dim))
    thinned = thin_positions(x, -x)
    assert np.mean(thinned.mean(axis=0) ** 2) < 0.01 / 20
    assert np.mean((thinned.std(axis=0) - 1) ** 2) < 0.005 / 5


def test_thinning_preserves_sd_of_narrow_curved_direction(rng):
    u, residual = rng.normal(size=(2, 4000, 4))
    x = np.hstack([u, u**2 / 4 + 0.05 * residual])
    score = np.hstack([-u + residual / 0.05 * u / 2, -residual / 0.05])
    assert residual[core.thin(x, score, 100)].std() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("scale", [0.7, 1.5])
def test_thinning_corrects_draws_with_wrong_scale(rng, scale):
    x = scale * rng.normal(size=(4, 1000, 10))
    assert_standard_moments(thin_positions(x, -x))


def test_thinning_drops_burn_in(rng):
    x = run_metropolis(compute_normal_logp, np.full((4, 5), 50.0), 1.0, 3000, rng)
    assert_standard_moments(thin_positions(x, -x))


def test_thinning_beats_random_subset_on_slow_chains(rng):
    x = run_metropolis(compute_normal_logp, rng.normal(size=(4, 50)), 0.33, 1000, rng)
    random_subsets = x.reshape(-1, 50)[rng.integers(4000, size=(50, 100))]
    thinned = thin_positions(x, -x, logp=compute_normal_logp(x))
    assert np.mean(thinned.mean(axis=0) ** 2) < np.mean(random_subsets.mean(axis=1) ** 2)
    assert np.mean((thinned.std(axis=0) - 1) ** 2) < np.mean((random_subsets.std(axis=1) - 1) ** 2)


@pytest.mark.parametrize("dim", [1, 10])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_thinning_preserves_mode_masses(rng, dim, is_stuck):
    x = rng.normal(size=(4, 1000, dim))
    x[..., 0] += (
        [[-4], [4], [-4], [4]] if is_stuck else rng.choice([-4, 4], (4, 1000), p=[0.2, 0.8])
    )
    logp, score = evaluate_mixture(x)
    assert (thin_positions(x, score, logp=logp)[:, 0] < 0).mean() == pytest.approx(0.2, abs=0.03)


def sample_stuck_chains(kind, rng):
    """Sample two chains per mode of a 20/80 mixture, plus a coordinate with no score."""
    is_right_mode = np.array([0, 0, 1, 1])[:, None]
    x = rng.normal(size=(4, 1000, 2))
    x[..., 0] += 8 * is_right_mode - 4
    logp, score = evaluate_mixture(x)
    distribution = {
        "discrete": stats.poisson(1 + 9 * is_right_mode),
        "discontinuity": stats.expon(scale=1 + 4 * is_right_mode),
    }.get(kind, stats.uniform())
    values = distribution.rvs((4, 1000), random_state=rng)
    logp += distribution.logpmf(values) if kind == "discrete" else distribution.logpdf(values)
    if kind == "gap":
        values += 0.5 * is_right_mode * (values > 0.5)
    return np.dstack([x, values]), np.dstack([score, values * np.nan]), logp


@pytest.mark.parametrize("kind", ["discrete", "discontinuity"])
def test_thinning_preserves_mode_masses_with_conditioned_coordinate(rng, kind):
    x, score, logp = sample_stuck_chains(kind, rng)
    thinned = thin_positions(x, score, logp=logp, smooth=np.array([True, True, False]))
    assert (thinned[:, 0] < 0).mean() == pytest.approx(0.2, abs=0.03)


def test_modes_of_unknown_mass_are_rejected(rng):
    x, score, logp = sample_stuck_chains("gap", rng)
    with pytest.raises(SteinError, match="stuck in different modes"):
        thin_positions(x, score, logp=logp, smooth=np.array([True, True, False]))


def test_chain_in_negligible_mode_is_dropped(rng):
    x = rng.normal(size=(4, 500, 2))
    x[..., 0] += [[-20], [20], [20], [20]]
    logp, score = evaluate_mixture(x, share=1e-30, distance=20)
    assert_standard_moments(thin_positions(x, score, logp=logp) - [20, 0])


def test_anticorrelated_draws_do_not_degrade_covariances(rng):
    """In high dimensions, successive NUTS draws are strongly anticorrelated."""
    x = signal.lfilter([0.8], [1, 0.6], rng.normal(size=(2020, 400)), axis=0)[20:]
    thinned = thin_positions(x, -x)
    strided = x[::20]
    errors = [np.mean((np.corrcoef(subset.T) - np.eye(400)) ** 2) for subset in (thinned, strided)]
    assert errors[0] < 1.02 * errors[1]
    assert np.mean(thinned.mean(axis=0) ** 2) < np.mean(strided.mean(axis=0) ** 2) / 2


def test_thinning_preserves_heavy_tailed_quantiles(rng):
    x = rng.standard_cauchy((4000, 3))
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    is_below = thin_positions(x, -2 * x / (1 + x**2))[..., None] < np.tan(np.pi * (levels - 0.5))
    assert np.mean((is_below.mean(axis=0) - levels) ** 2) < np.mean(levels * (1 - levels)) / 100 / 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"draws": 0}, "from 1 to 50"),
        ({"draws": 51}, "from 1 to 50"),
        ({"draws": 2.5}, "an integer"),
        ({"method": "best"}, "unknown"),
        ({"preconditioner": "median"}, "unknown"),
        ({"preconditioner": -1}, "positive"),
        ({"preconditioner": np.eye(3)}, "2 × 2"),
        ({"preconditioner": np.ones((2, 2))}, "positive definite"),
        ({"score": np.zeros((50, 3))}, "one shape"),
        ({"score": np.full((50, 2), np.nan)}, "NaN"),
        ({"score": np.full((50, 2), 1e200), "method": "greedy"}, "overflows"),
        ({"logp": np.zeros(49)}, "one value per draw"),
        ({"smooth": [True, False], "method": "greedy"}, "method='balanced'"),
        ({"x": "draws"}, "array of numbers"),
    ],
)
def test_invalid_arguments_are_rejected(rng, overrides, message):
    x = rng.normal(size=(50, 2))
    with pytest.raises(SteinError, match=message):
        core.thin(**{"x": x, "score": -x, "draws": 5} | overrides)


def test_excessive_cost_is_rejected():
    x = np.zeros((2_000_000, 1))
    with pytest.raises(SteinError, match="times the limit"):
        core.ksd(x, x)
    for method in ("balanced", "greedy"):
        with pytest.raises(SteinError, match="times the limit"):
            core.thin(x, x, 1_000_000, method=method)
