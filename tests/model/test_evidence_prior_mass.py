"""A model without observations has an evidence of one, for any transform that truncates it."""

import math
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.distributions import transforms
from scipy import special, stats

from pymc_stein import SteinError, log_evidence
from pymc_stein.model.evidence.prior_mass import compute_prior_mass
from pymc_stein.model.evidence.quadrature import LogMass, Quadrature
from pymc_stein.model.normalization import is_unnormalized
from tests.support.helpers import make_dataset, make_idata

DRAW_COUNT = 100_000


class Family(NamedTuple):
    """A distribution of a scale parameter in PyMC and SciPy, and its default transform in NumPy."""

    build: object
    reference: object
    forward: object


class Truncation(NamedTuple):
    """A transform, and a test of whether (draw, element) inputs are in its domain."""

    transform: object
    contains: object


FAMILIES = {
    "Normal": Family(
        lambda scale, **options: pm.Normal("x", 0.5, scale, **options),
        lambda scale: stats.norm(0.5, scale),
        lambda x, scale: x,
    ),
    "Cauchy": Family(
        lambda scale, **options: pm.Cauchy("x", 1, scale, **options),
        lambda scale: stats.cauchy(1, scale),
        lambda x, scale: x,
    ),
    "SkewNormal": Family(
        lambda scale, **options: pm.SkewNormal("x", alpha=1, mu=0, sigma=scale, **options),
        lambda scale: stats.skewnorm(1, 0, scale),
        lambda x, scale: x,
    ),
    "Gamma": Family(
        lambda scale, **options: pm.Gamma("x", 2, 1 / scale, **options),
        lambda scale: stats.gamma(2, scale=scale),
        lambda x, scale: np.log(x),
    ),
    "Uniform": Family(
        lambda scale, **options: pm.Uniform("x", 0, scale, **options),
        lambda scale: stats.uniform(0, scale),
        lambda x, scale: special.logit(x / scale),
    ),
    "upper bound": Family(
        lambda scale, **options: pm.TruncatedNormal("x", 0, scale, upper=1, **options),
        lambda scale: stats.truncnorm(-np.inf, 1 / scale, scale=scale),
        lambda x, scale: np.log(1 - x),
    ),
}
TRUNCATIONS = {
    "log": Truncation(transforms.log, lambda u: (u > 0).all(axis=1)),
    "interval": Truncation(transforms.Interval(-1, 2), lambda u: (abs(u - 0.5) < 1.5).all(axis=1)),
    "ordered": Truncation(transforms.ordered, lambda u: (np.diff(u) > 0).all(axis=1)),
    "positive descending": Truncation(
        transforms.Ordered(positive=True, ascending=False),
        lambda u: (np.diff(u, append=0) < 0).all(axis=1),
    ),
    "ordered, then log": Truncation(
        transforms.Chain([transforms.ordered, transforms.log]),
        lambda u: (np.diff(u, prepend=-1) > 1).all(axis=1),
    ),
}


def estimate_log_mass(model, draws):
    factors = compute_prior_mass(
        model, model.free_RVs, make_dataset(draws), np.random.default_rng(0)
    )
    return LogMass(
        sum(factor.log_mass for factor in factors),
        math.hypot(*(factor.error for factor in factors)),
    )


def assert_unit_evidence(model, draws, max_mcse=0.03):
    idata = make_idata({name: values[:2000] for name, values in draws.items()}, model)
    evidence = log_evidence(idata, model, random_seed=0, progressbar=False)
    assert abs(evidence.value) < 4 * evidence.mcse + 1e-6
    assert evidence.mcse < max_mcse
    return evidence


def build_generated_model(family_name, truncation_name, is_hierarchical, seed):
    """Return the model, exact draws by rejection in NumPy, and the accepted fraction."""
    family = FAMILIES[family_name]
    truncation = TRUNCATIONS[truncation_name]
    rng = np.random.default_rng(seed)
    scales = rng.uniform(1, 3, 2)
    factor = rng.lognormal(0, 0.5, (DRAW_COUNT, 1)) if is_hierarchical else np.ones((DRAW_COUNT, 1))
    with pm.Model() as model:
        scale = scales * (pm.LogNormal("factor", 0, 0.5) if is_hierarchical else 1)
        family.build(scale, transform=truncation.transform)
    x = family.reference(scales * factor).rvs(random_state=rng)
    is_accepted = truncation.contains(family.forward(x, scales * factor))
    draws = {"x": x[is_accepted][:2000], "factor": factor[is_accepted, 0][:2000]}
    return model, draws, is_accepted.mean()


GENERATED_MODELS = st.tuples(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from(list(TRUNCATIONS)),
    st.booleans(),
    st.integers(0, 999),
)


@settings(max_examples=5)
@given(GENERATED_MODELS)
def test_prior_mass_matches_rejection_sampling(arguments):
    model, draws, accepted_fraction = build_generated_model(*arguments)
    log_mass = estimate_log_mass(model, {name: values[:40] for name, values in draws.items()})
    error = np.hypot(
        log_mass.error, np.sqrt((1 - accepted_fraction) / accepted_fraction / DRAW_COUNT)
    )
    assert abs(log_mass.value - np.log(accepted_fraction)) < 4 * error
    assert log_mass.error < 0.05


@pytest.mark.slow
@settings(max_examples=12)
@given(GENERATED_MODELS)
def test_evidence_of_generated_priors_is_one(arguments):
    model, draws, _ = build_generated_model(*arguments)
    sample_count = len(draws["x"]) // 4 * 4
    assert_unit_evidence(
        model, {name: values[:sample_count] for name, values in draws.items()}, 0.06
    )


@pytest.mark.parametrize(
    ("means", "sigma", "expected"),
    [
        ([0, 0.5, 1e3, 2e3], 1, stats.norm.logcdf(0.5 / 2**0.5)),
        ([-1e6, 1e6, 1e6 + 0.01], 0.01, stats.norm.logcdf(0.5**0.5)),
        ([12, 0], 1, stats.norm.logcdf(-12 / 2**0.5)),
        ([[0, 1], [501, 500]], 1, stats.norm.logcdf([0.5**0.5, -(0.5**0.5)]).sum()),
        (np.zeros(30), 1, -special.gammaln(31)),
        (np.arange(12) * 1e-9, 1, -special.gammaln(13)),
    ],
)
def test_ordered_mass_matches_closed_form(means, sigma, expected):
    with pm.Model() as model:
        pm.Normal("x", means, sigma, transform=transforms.ordered)
    log_mass = estimate_log_mass(model, {"x": np.zeros((4, *np.shape(means)))})
    assert abs(log_mass.value - expected) < 4 * log_mass.error + 1e-7
    assert log_mass.error < 1e-3


def test_prior_mass_includes_regions_without_posterior_draws(rng):
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu", 0, 20), transform=transforms.log)
        pm.Normal("y", x, observed=30.0)
    x = rng.normal(30 * 401 / 402, (401 / 402) ** 0.5, 2000)
    mu = rng.normal(x * 400 / 401, (400 / 401) ** 0.5)
    evidence = log_evidence(make_idata({"mu": mu, "x": x}), model, random_seed=0)
    expected = stats.norm(0, 402**0.5).logpdf(30) + np.log(2)
    assert abs(evidence.value - expected) < 4 * evidence.mcse
    # The binomial error of a fraction of one half.
    assert (1 / 400_000) ** 0.5 * 0.99 < evidence.mcse < 0.01


def test_prior_mass_supports_truncated_parent(rng):
    with pm.Model() as model:
        sigma = pm.Normal("sigma", 1, transform=transforms.log)
        pm.Normal("x", 1, sigma, transform=transforms.log)
    sigma = rng.normal(1, 1, 5000)
    x = rng.normal(1, abs(sigma))
    is_accepted = (sigma > 0) & (x > 0)
    assert_unit_evidence(model, {"sigma": sigma[is_accepted], "x": x[is_accepted]})


def test_prior_mass_supports_ordered_multivariate_normal(rng):
    covariance = np.eye(3) + 0.5
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(3), covariance, transform=transforms.ordered)
    assert_unit_evidence(model, {"x": np.sort(rng.multivariate_normal([0] * 3, covariance, 2000))})


def test_prior_mass_counts_the_negative_scales_of_lkj(rng):
    if is_unnormalized("LKJCholeskyCov"):
        pytest.skip("This version of PyMC does not normalize the LKJ density.")
    with pm.Model() as model:
        pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Normal.dist(0.5), compute_corr=False)
    first, second = stats.truncnorm(-0.5, np.inf, 0.5).rvs((2, 2000), rng)
    correlation = 2 * rng.beta(2, 2, 2000) - 1
    x = np.column_stack([first, second * correlation, second * np.sqrt(1 - correlation**2)])
    evidence = assert_unit_evidence(model, {"x": x})
    assert f"leaves {stats.norm.cdf(0.5) ** 2:.4g}" in str(evidence)


def test_simulation_replaces_an_incorrect_quadrature(monkeypatch):
    monkeypatch.setattr(Quadrature, "integrate", lambda *_: [LogMass(np.log(0.25), 0.0)])
    with pm.Model() as model:
        pm.Normal("x", transform=transforms.log)
    log_mass = estimate_log_mass(model, {"x": np.ones(4)})
    assert abs(log_mass.value - np.log(0.5)) < 4 * log_mass.error < 0.01


def test_simulation_preserves_the_random_state_of_the_model():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu"), transform=transforms.log)
    generator = x.owner.inputs[0]
    expected = generator.get_value().bit_generator.state
    estimate_log_mass(model, {"x": np.ones(4), "mu": np.arange(4.0)})
    assert generator.get_value().bit_generator.state == expected


def test_prior_mass_too_small_to_simulate_is_rejected():
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(12), np.eye(12), transform=transforms.ordered)
    with pytest.raises(SteinError, match=r"'x': 0 of 400,000 prior draws"):
        estimate_log_mass(model, {"x": np.zeros((4, 12))})


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_evidence_of_dims_priors_is_one(rng):
    import pymc.dims as pmd

    with pm.Model(coords={"a": range(3), "b": range(2)}) as model:
        scale = pmd.HalfNormal("scale", dims="a")
        pmd.Gamma("rate", 3, 1 / scale, dims=("a", "b"))
        pmd.Beta("fraction", 2, 3)
        pmd.Dirichlet("weights", pmd.as_xtensor(np.full(3, 2.0), dims=("a",)), core_dims="a")
        center = pmd.as_xtensor(np.array([0.0, 0.5, 1.0]), dims=("a",))
        pmd.Normal("positive", center, dims=("a", "b"), transform=pmd.transforms.log_transform)
    scale = abs(rng.normal(size=(2000, 3)))
    center = np.array([[0.0], [0.5], [1.0]])
    draws = {
        "scale": scale,
        "rate": rng.gamma(3, scale[..., None], (2000, 3, 2)),
        "fraction": rng.beta(2, 3, 2000),
        "weights": rng.dirichlet([2] * 3, 2000),
        "positive": stats.truncnorm(-center, np.inf, center).rvs((2000, 3, 2), rng),
    }
    evidence = assert_unit_evidence(model, draws)
    assert f"leaves {stats.norm.cdf(center).prod() ** 2:.4g} of its prior, now" in str(evidence)
    assert "prior draws" not in str(evidence)


def test_evidence_supports_imputed_multivariate_normal(rng):
    covariance = np.array([[1, 0.6], [0.6, 1]])
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.MvNormal("y", pm.Normal("mu") * np.ones(2), covariance, observed=np.array([np.nan, 1.0]))
    mu = rng.normal(0.5, 0.5**0.5, 2000)
    missing = rng.normal(mu + 0.6 * (1 - mu), 0.8)
    evidence = log_evidence(make_idata({"mu": mu, "y_unobserved": missing[:, None]}), model)
    assert abs(evidence.value - stats.norm(0, 2**0.5).logpdf(1)) < 4 * evidence.mcse + 1e-6
