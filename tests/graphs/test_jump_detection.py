"""Jumps of the log density are reported. Rounding noise and negligible mismatches are not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.smoothness import REASON_DISCONTINUITY, find_conditioned_variables
from tests.support.helpers import make_dataset, make_idata


def find_conditioned(model, draws):
    return find_conditioned_variables(ModelScores(model, make_dataset(draws), 0, EvalOptions()))


def sample_dispersion(counts, rng):
    """Draw from the posterior of a negative binomial's ``alpha``, on a fine grid."""
    grid = np.geomspace(0.5, 1e6, 4000)
    logp = stats.nbinom.logpmf(counts[:, None], grid, grid / (grid + 4)).sum(axis=0)
    weights = np.exp(logp - logp.max()) * stats.halfcauchy.pdf(grid) * grid
    return rng.choice(grid, 2000, p=weights / weights.sum())


@pytest.mark.parametrize(("row_count", "max_alpha"), [(120, 3e6), (120, 5e7), (3000, 1e7)])
def test_negative_binomial_poisson_limit_is_not_a_jump(rng, row_count, max_alpha):
    counts = rng.poisson(4, row_count)
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=4, alpha=pm.HalfCauchy("alpha", 1), observed=counts)
    alpha = sample_dispersion(counts, rng)
    alpha[0] = max_alpha
    assert find_conditioned(model, {"alpha": alpha}) == {}


@settings(max_examples=16)
@given(st.floats(-2, 2), st.sampled_from([0, 9, 11, 12]), st.sampled_from([0, 0.05, -2]))
def test_jump_is_separated_from_rounding_noise(threshold, log_magnitude, jump):
    with pm.Model() as model:
        x = pm.Normal("x")
        # This is zero, with a rounding error of about 10 ** (log_magnitude - 16).
        noise = 10.0**log_magnitude * (pt.sin(x) ** 2 + pt.cos(x) ** 2 - 1)
        pm.Potential("branch", pt.switch(x > threshold, jump + 10 * noise, 0))
    reasons = find_conditioned(model, {"x": np.random.default_rng(0).normal(size=2000)})
    assert (reasons.get("x") == REASON_DISCONTINUITY) == bool(jump)


@pytest.mark.parametrize(
    ("threshold", "jump", "expected"), [(0.5, 1e-3, True), (4.5, 1e-3, False), (4.5, 0.1, True)]
)
def test_jump_is_weighted_by_posterior_mass(rng, threshold, jump, expected):
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("branch", jump * (x > threshold))
    assert bool(find_conditioned(model, {"x": rng.normal(size=4000)})) == expected


def test_dense_jumps_are_not_classified_as_noise(rng):
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("sawtooth", 0.1 * (pt.floor(1000 * x) % 2))
    assert find_conditioned(model, {"x": rng.normal(size=2000)}) == {"x": REASON_DISCONTINUITY}


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
@settings(max_examples=3)
@given(st.sets(st.integers(0, 11), min_size=1, max_size=5))
def test_imputed_multivariate_normal_is_exact(missing_indices):
    rng = np.random.default_rng(0)
    covariance = 0.5 + 0.5 * np.eye(3)
    observed = rng.normal(size=12)
    is_missing = np.isin(np.arange(12), list(missing_indices))
    with pm.Model() as model:
        data = np.where(is_missing, np.nan, observed).reshape(4, 3)
        pm.MvNormal("y", pm.Normal("mu", shape=3), covariance, observed=data)
    # Condition the joint normal of (mu, y) on the observed entries.
    loading = np.tile(np.eye(3), (5, 1))
    joint = loading @ loading.T + np.kron(np.diag([0, 1, 1, 1, 1]), covariance)
    is_latent = np.append([True] * 3, is_missing)
    precision = np.linalg.inv(joint)[is_latent]
    posterior = np.linalg.inv(precision[:, is_latent])
    mean = -posterior @ precision[:, ~is_latent] @ observed[~is_missing]
    draws = rng.multivariate_normal(mean, posterior, 800)
    idata = make_idata({"mu": draws[:, :3], "y_unobserved": draws[:, 3:]})
    estimate = pm.zvcv(idata, model, var_names=["mu", "y_unobserved"])
    assert not estimate.conditioned
    actual = np.append(estimate.mean["mu"], estimate.mean["y_unobserved"])
    np.testing.assert_allclose(actual, mean, atol=1e-8)
