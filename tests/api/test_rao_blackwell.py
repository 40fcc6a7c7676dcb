"""``rao_blackwell`` and the full conditionals of discrete variables."""

from itertools import product

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from pymc_stein import SteinError, rao_blackwell
from pymc_stein.core.discrete.conditionals import FullConditionals
from tests.support.discrete_models import ChangePointCase, MixtureCase
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    make_container,
    make_dataset,
    make_idata,
)


def compute_conditionals(evaluate_logp_terms, z, value_count):
    conditionals = FullConditionals(
        "z", evaluate_logp_terms, z, np.zeros_like(z), np.full_like(z, value_count - 1)
    )
    table = np.full((*z.shape, value_count), np.nan)
    for elements, probabilities in conditionals:
        table[:, elements] = probabilities
    return table, conditionals


def compute_conditionals_by_enumeration(evaluate_logp_terms, z, value_count):
    logits = np.empty((*z.shape, value_count))
    for element, value in product(range(z.shape[1]), range(value_count)):
        changed = np.where(np.arange(z.shape[1]) == element, value, z)
        logits[:, element, value] = evaluate_logp_terms(np.arange(len(z)), changed).sum(axis=1)
    return special.softmax(logits, axis=-1)


@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=6),
    st.integers(2, 3),
    st.sampled_from([1.0, 0.1]),
)
def test_conditionals_are_exact_for_any_dependence_pattern(pairs, value_count, active_fraction):
    """Each pair interacts only where both equal 1, and only in ``active_fraction`` of the draws."""
    rng = np.random.default_rng(0)
    z = rng.integers(value_count, size=(1500, 9))
    unary_terms = rng.normal(size=(9, value_count))
    strength = 1.0 * (rng.random((len(z), 1)) < active_fraction)
    first, second = np.array(pairs, int).reshape(-1, 2).T

    def evaluate_logp_terms(draw_indices, z):
        are_both_one = (z[:, first] == 1) & (z[:, second] == 1)
        return np.hstack([unary_terms[np.arange(9), z], strength[draw_indices] * are_both_one])

    np.testing.assert_allclose(
        compute_conditionals(evaluate_logp_terms, z, value_count)[0],
        compute_conditionals_by_enumeration(evaluate_logp_terms, z, value_count),
    )


@pytest.mark.parametrize(("lag", "group_count"), [(0, 1), (1, 2)])
def test_conditionals_need_one_group_if_independent_and_two_if_markov(rng, lag, group_count):
    def evaluate_logp_terms(draw_indices, z):
        return np.sin(z + 2.0 * np.roll(z, lag, axis=1))

    assert (
        len(compute_conditionals(evaluate_logp_terms, rng.integers(3, size=(20, 500)), 3)[1].groups)
        == group_count
    )


def test_rao_blackwell_reduces_error_on_mixture(rng):
    case = MixtureCase()
    draws = case.run_gibbs(500, rng)
    idata = make_idata(draws, case.model)
    before = copy_groups(idata)
    estimate = rao_blackwell(idata, case.model)
    expected = case.compute_exact_probabilities(25)
    assert_same_groups(idata, before)
    assert estimate.mean["z"].dims == ("row", "z_value")
    assert estimate.summary().index[1] == "z[r0, 1]"
    np.testing.assert_allclose(
        estimate.mean["z"], case.compute_conditionals(draws["mu"]).mean(axis=0)
    )
    np.testing.assert_allclose(estimate.plain_mean["z"][:, 2], (draws["z"] == 2).mean(axis=0))
    error = estimate.mean["z"] - expected
    plain_error = estimate.plain_mean["z"] - expected
    assert (error**2).mean() < (plain_error**2).mean() / 2
    assert (abs(error) < 4 * estimate.mcse["z"]).all()
    assert estimate.variance_reduction["z"].median() > 2


def test_rao_blackwell_is_invariant_to_layout_dtype_and_label_order(rng):
    case = MixtureCase(5)
    posterior = make_dataset(case.run_gibbs(50, rng), case.model)
    rearranged = posterior.isel(row=[3, 1, 4, 0, 2]).transpose().astype(float)
    estimates = [
        rao_blackwell(make_container(posterior=group), case.model)
        for group in (posterior, rearranged)
    ]
    xr.testing.assert_allclose(*(estimate.to_dataset() for estimate in estimates))


def test_rao_blackwell_reduces_error_on_change_point(rng):
    case = ChangePointCase()
    with case.model:
        estimate = rao_blackwell(make_idata(case.sample_exact(2000, rng)))
    assert list(estimate.mean["z_value"]) == list(range(1, 40))
    error, plain_error = (
        mean["z"] - case.compute_exact_probabilities()
        for mean in (estimate.mean, estimate.plain_mean)
    )
    assert (error**2).mean() < (plain_error**2).mean() / 2
    assert (abs(error) < 4 * estimate.mcse["z"]).all()


SUPPORTS = {
    "binomial": (lambda: pm.Binomial("z", [2, 5], 0.3), range(6)),
    "beta_binomial": (lambda: pm.BetaBinomial("z", 1, 2, 3), range(4)),
    "hypergeometric": (lambda: pm.HyperGeometric("z", N=9, k=4, n=3), range(4)),
    "ordered": (lambda: pm.OrderedLogistic("z", 0, [-1, 1], compute_p=False), range(3)),
    "matrix": (lambda: pm.Bernoulli("z", [[0.1, 0.5, 0.7], [0.2, 0.3, 0.9]]), range(2)),
    "negative": (lambda: pm.DiscreteUniform("z", -2, 1), range(-2, 2)),
    "truncated": (lambda: pm.Truncated("z", pm.Poisson.dist(2), upper=4), range(5)),
    "censored": (lambda: pm.Censored("z", pm.Poisson.dist(2), 1, 3), range(1, 4)),
    "inflated": (lambda: pm.ZeroInflatedBinomial("z", 0.7, 3, 0.5), range(4)),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_rao_blackwell_is_exact_for_single_variable(name):
    build_variable, values = SUPPORTS[name]
    with pm.Model() as model:
        z = build_variable()
    draws = pm.draw(z, 40, random_seed=0, mode="FAST_COMPILE")
    estimate = rao_blackwell(make_idata({"z": draws}), model)
    assert list(estimate.mean["z_value"]) == list(values)
    logps = [pm.logp(z, np.full(draws.shape[1:], value)) for value in values]
    expected = np.exp(pm.math.stack(logps, axis=-1).eval(mode="FAST_COMPILE"))
    np.testing.assert_allclose(estimate.mean["z"], expected, atol=1e-7)


def test_rao_blackwell_includes_potentials_and_skips_unbounded_variables(rng):
    with pm.Model() as model:
        z = pm.Binomial("z", pm.Poisson("n", 3), 0.5)
        pm.Potential("tilt", np.log(2) * z)
    z = rng.poisson(3, 2000)
    idata = make_idata({"z": z, "n": z + rng.poisson(1.5, 2000)})
    estimate = rao_blackwell(idata, model)
    expected = stats.poisson.pmf(estimate.mean["z_value"], 3)
    assert (abs(estimate.mean["z"] - expected) < 4 * estimate.mcse["z"]).all()
    assert "Left out 'n'" in estimate.notes[0]
    with pytest.raises(SteinError, match=r"'n' cannot be listed.*finite"):
        rao_blackwell(idata, model, var_names="n")


def test_rao_blackwell_reports_plain_mcse_for_element_determined_by_others():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=2)
        pm.Potential("equal", pm.math.switch(pm.math.eq(*z), 0, -np.inf))
    estimate = rao_blackwell(make_idata({"z": np.ones((400, 2), int)}), model)
    xr.testing.assert_allclose(estimate.mcse, estimate.plain_mcse)
    assert (estimate.mcse["z"] > 1e-3).all()


def test_rao_blackwell_inflates_mcse_for_stuck_draws(rng):
    case = MixtureCase(5)
    draws = case.run_gibbs(100, rng) | {"z": np.zeros((400, 5), int)}
    estimate = rao_blackwell(make_idata(draws, case.model), case.model)
    assert "disagree" in estimate.notes[0] and estimate.mcse["z"].max() > 0.5


def test_rao_blackwell_rejects_invalid_inputs(rng):
    case = MixtureCase(5)
    draws = case.run_gibbs(10, rng)
    idata = make_idata(draws, case.model)
    with pytest.raises(SteinError, match="no model"):
        rao_blackwell(idata)
    with pytest.raises(SteinError, match="continuous"):
        rao_blackwell(idata, case.model, var_names=["mu"])
    with pytest.raises(SteinError, match="outside its support"):
        rao_blackwell(make_idata(draws | {"z": draws["z"] + 1}, case.model), case.model)
    observed = xr.Dataset({"y": ("row", case.y + 1)})
    with pytest.raises(SteinError, match="data 'y' differ"):
        rao_blackwell(
            make_container(posterior=make_dataset(draws), observed_data=observed), case.model
        )
    with pm.Model(), pytest.raises(SteinError, match="limit"):
        pm.DiscreteUniform("z", 0, 10**9)
        rao_blackwell(make_idata({"z": rng.integers(10**9, size=400)}))
