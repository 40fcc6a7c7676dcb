"""Evidences are compared only for the same data, and errors name the variable and its value."""

import numpy as np
import pymc as pm
import pytest

from pymc_stein import SteinError, compare_evidence, log_evidence
from pymc_stein.model.evidence.likelihood_data import hash_likelihood_data, hash_observations
from tests.support.helpers import get_groups, make_container, make_idata

Y = np.array([0.0, 1.0, 3.0, 2.0, 1.0, 5.0])
X = np.random.default_rng(0).normal(size=(6, 3))
LIKELIHOODS = {
    "Normal": lambda mu: pm.Normal.dist(mu, 2),
    "StudentT": lambda mu: pm.StudentT.dist(4, mu=mu),
    "Poisson": lambda mu: pm.Poisson.dist(pm.math.exp(mu)),
}


def hash_regression(likelihood, x, build_y):
    with pm.Model() as model:
        mu = x @ pm.Normal("beta", shape=x.shape[1])
        pm.Potential("y", pm.logp(LIKELIHOODS[likelihood](mu), build_y()).sum())
    return hash_likelihood_data(model)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_potential_hash_depends_only_on_response(likelihood):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=Y)
    expected = hash_observations(model)
    assert hash_regression(likelihood, X, lambda: Y) == expected
    assert hash_regression(likelihood, X[:, :2] + 1, lambda: pm.Data("data", Y[::-1])) == expected
    assert hash_regression(likelihood, X, lambda: Y + 1) != expected
    assert hash_regression(likelihood, X[:4], lambda: pm.Data("data", Y)[:4]) != expected


def test_potential_constraint_is_not_data():
    with pm.Model() as model:
        mu = X @ pm.Normal("beta", shape=3)
        pm.Normal("y", mu, observed=Y)
        pm.Potential("constraint", pm.math.switch(mu[0] > 0.5, 0, -np.inf))
    assert hash_likelihood_data(model) == hash_observations(model)


def fit_location(y, is_potential):
    with pm.Model() as model:
        mu = pm.Normal("mu")
        if is_potential:
            pm.Potential("y", pm.logp(pm.Normal.dist(mu), y))
        else:
            pm.Normal("y", mu, observed=y)
    precision = np.size(y) + 1
    draws = np.random.default_rng(0).normal(np.sum(y) / precision, precision**-0.5, 400)
    idata = make_idata({"mu": draws})
    log_evidence(idata, model, random_seed=0)
    return idata


def remove_likelihood_hash(idata):
    """Return ``idata`` with its evidence group as version 0.4.0 stored it."""
    groups = get_groups(idata)
    evidence = groups["evidence"].copy()
    del evidence.attrs["likelihood_data"]
    return make_container(posterior=groups["posterior"], evidence=evidence)


def test_comparison_rejects_potentials_of_different_data():
    for first_data, second_data in ((Y, Y[:3]), (1.5, 2.5)):
        fits = {"first": fit_location(first_data, True), "second": fit_location(second_data, True)}
        with pytest.raises(SteinError, match=r"different observations.*Potential"):
            compare_evidence(fits)


def test_comparison_accepts_groups_without_a_likelihood_hash():
    observed = fit_location(Y, False)
    potential = fit_location(Y, True)
    for old, new in ((observed, observed), (observed, potential), (potential, potential)):
        table = compare_evidence({"old": remove_likelihood_hash(old), "new": new})
        np.testing.assert_allclose(table["probability"], 0.5, atol=1e-5)
    with pytest.raises(SteinError, match="different observations"):
        compare_evidence({"old": remove_likelihood_hash(observed), "new": fit_location(-Y, True)})


def test_evidence_errors_name_the_variable_and_the_value(rng):
    with pm.Model() as model:
        pm.Normal("mu")
        pm.Normal("tau")
    mu = rng.normal(size=2000)
    autocorrelated = np.sqrt(2) * np.sin(np.linspace(0, 8 * np.pi, 2000))
    with pytest.raises(SteinError, match=r"ESS of 'tau' is \d+; log_evidence needs at least 20"):
        log_evidence(make_idata({"mu": mu, "tau": autocorrelated}), model)
    with pytest.raises(SteinError, match=r"score of 'tau' has a mean of -0\.[45]"):
        log_evidence(make_idata({"mu": mu, "tau": rng.normal(0.5, 1, 2000)}), model)
