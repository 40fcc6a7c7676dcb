"""Quantities may come from copies of the model, and weighted draws from another prior."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.model.quantities.fn import QuantityEvaluator
from tests.support.helpers import make_container, make_dataset, make_idata

PATIENT_COUNT = 12
TREATED = np.arange(PATIENT_COUNT) % 2


@pytest.fixture(scope="module")
def trial():
    """Return a model, its observed copy, exact draws, and the mean and covariance of (a, b)."""
    rng = np.random.default_rng(0)
    y = rng.normal(1 + 2 * TREATED)
    with pm.Model(coords={"patient": range(PATIENT_COUNT)}) as generative:
        a = pm.Normal("a")
        b = pm.Normal("b")
        t = pm.Bernoulli("t", 0.5, dims="patient")
        pm.Normal("y", pm.Deterministic("mu", a + b * t, dims="patient"), dims="patient")
    design = np.column_stack([np.ones(PATIENT_COUNT), TREATED])
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    mean = covariance @ design.T @ y
    draws = rng.multivariate_normal(mean, covariance, 2000)
    idata = make_idata({"a": draws[..., 0], "b": draws[..., 1]})
    return generative, pm.observe(generative, {"t": TREATED, "y": y}), idata, mean, covariance


def test_treatment_effect_is_difference_of_interventions(trial):
    _, model, idata, mean, covariance = trial
    treated, control = (
        pm.do(model, {"t": np.full(PATIENT_COUNT, treatment)}) for treatment in (1, 0)
    )
    fn = {
        "effect": (treated["mu"] - control["mu"]).mean(),
        "per_patient": treated["mu"],
        "predicted": (treated["y"] - control["y"]).mean(),
        "high": treated["y"][0] > 3,
    }
    means = pm.zvcv(idata, model, fn, extend_inferencedata=False).mean
    assert [means["effect"], means["predicted"]] == pytest.approx([mean[1]] * 2)
    assert means["per_patient"].dims == ("patient",)
    probability = stats.norm(mean.sum(), np.sqrt(1 + covariance.sum())).sf(3)
    assert means["high"] == pytest.approx(probability, abs=1e-3)
    table = pymc_stein.summary(idata, model, fn["effect"])
    assert table.loc["fn", "sd"] == pytest.approx(np.sqrt(covariance[1, 1]), rel=1e-4)


def test_model_copies_give_same_quantities(trial):
    generative, model, idata, *_ = trial
    copies = [model, generative, model.copy(), freeze_dims_and_data(model)]
    fn = {str(index): copy["mu"] * pm.math.exp(copy["b"]) for index, copy in enumerate(copies)}
    means = pm.zvcv(idata, model, fn, extend_inferencedata=False).plain_mean
    for name in fn:
        np.testing.assert_allclose(means[name], means["0"])


def test_fixing_one_parameter_keeps_draws_of_others(trial):
    _, model, idata, mean, _ = trial
    estimate = pm.zvcv(idata, model, pm.do(model, {"a": 10.0})["mu"], extend_inferencedata=False)
    np.testing.assert_allclose(estimate.mean["fn"], 10 + mean[1] * TREATED)


def build_mediation(observed, rng):
    """Return a model with a free or an ``observed`` mediator, and its exact draws."""
    with pm.Model() as model:
        level = pm.Deterministic("level", pm.Data("dose", 1.0) * pm.Normal("rate"))
        pm.Deterministic("outcome", 2 * pm.Normal("mediator", level, observed=observed))
    rate = rng.normal(0.15, 0.5**0.5, 400) if observed else rng.normal(size=400)
    return model, {"rate": rate, "mediator": rng.normal(rate)}


INTERVENTIONS = {
    "fixed dose": lambda model: {"dose": 5.0},
    "fixed rate": lambda model: {"rate": 5.0},
    "fixed level": lambda model: {"level": 5.0},
    "shifted dose": lambda model: {"dose": model["dose"] + 1},
    "shifted rate": lambda model: {"rate": model["rate"] + 1},
    "replaced level": lambda model: {"level": 3 * model["rate"]},
}


@pytest.mark.filterwarnings("ignore:Intervention expression")
@pytest.mark.parametrize("name", INTERVENTIONS)
def test_free_mediator_below_intervention_is_rejected(name, rng):
    model, draws = build_mediation(None, rng)
    treated = pm.do(model, INTERVENTIONS[name](model))
    cause = name.split()[1]
    with pytest.raises(SteinError, match=f"'mediator', whose distribution depends on '{cause}'"):
        pm.zvcv(make_idata(draws), model, treated["outcome"])


@pytest.mark.filterwarnings("ignore:Intervention expression")
@pytest.mark.parametrize("name", INTERVENTIONS)
def test_observed_mediator_below_intervention_matches_forward_simulation(name, rng):
    model, _ = build_mediation(0.3, rng)
    treated = pm.do(model, INTERVENTIONS[name](model))
    functions = {
        "treated": treated["outcome"],
        "copied": treated.copy()["outcome"],
        "effect": treated["outcome"] - model["outcome"],
        "factual": model["outcome"],
    }
    quantities = QuantityEvaluator(model, make_dataset({"rate": np.full(4, 0.7)}))
    actual = quantities.evaluate_functions(functions)
    fixed = pm.do(treated, dict.fromkeys(treated.free_RVs, 0.7))
    expected = pm.draw(fixed["outcome"], 400, random_seed=0, mode="FAST_COMPILE").mean()
    np.testing.assert_allclose([actual["treated"], actual["copied"]], expected, atol=0.35)
    np.testing.assert_allclose(actual["effect"], actual["treated"] - 2 * 0.7)
    np.testing.assert_allclose(actual["factual"], 2 * 0.3)


def test_set_data_above_mediator_is_an_intervention(rng):
    posterior = make_dataset({"rate": np.full(4, 0.7), "mediator": np.zeros(4)})
    constant_data = xr.Dataset({"dose": ("dose_dim_0", [1.0])})

    def evaluate_outcome(observed, dose):
        model, _ = build_mediation(observed, rng)
        pm.set_data({"dose": dose}, model)
        quantities = QuantityEvaluator(model, posterior, constant_data=constant_data)
        return quantities.evaluate_functions({"outcome": model["outcome"]})["outcome"]

    np.testing.assert_allclose(evaluate_outcome(0.3, 1.0), 2 * 0.3)
    np.testing.assert_allclose(evaluate_outcome(0.3, 5.0), 2 * 5 * 0.7)
    with pytest.raises(SteinError, match="'mediator', whose distribution depends on 'dose'"):
        evaluate_outcome(None, 5.0)


def test_out_of_sample_recipe_simulates_observed_mediator(rng):
    model, draws = build_mediation(0.3, rng)
    constant_data = xr.Dataset({"dose": ("dose_dim_0", [1.0])})
    idata = make_container(
        posterior=make_dataset({"rate": draws["rate"]}), constant_data=constant_data
    )
    pymc_stein.compute_scores(idata, model)
    pm.set_data({"dose": 5.0}, model)
    actual = pm.zvcv(idata, model, lambda outcome: outcome).mean["fn"]
    assert actual == pytest.approx(2 * 5 * 0.15)
    with pytest.raises(SteinError, match=r"'mediator'.*posterior_predictive"):
        pymc_stein.summary(idata, model, lambda outcome: outcome)


def test_prediction_averages_over_observed_parents():
    with pm.Model() as model:
        rate = pm.Normal("rate")
        mediator = pm.Poisson("mediator", pm.math.exp(rate), observed=[1, 7])
        pm.Normal("y", pm.Deterministic("mu", rate * mediator), observed=[0.0, 1.0])
    quantities = QuantityEvaluator(model, make_dataset({"rate": np.full(4, 0.7)}))
    fixed = pm.do(model, {"mediator": np.array([1, 7])})
    functions = {"original": model["y"], "copy": model.copy()["y"], "fixed": fixed["y"] > 1}
    actual = quantities.evaluate_functions(functions)
    np.testing.assert_allclose([actual["original"], actual["copy"]], 0.7 * np.exp(0.7))
    np.testing.assert_allclose(actual["fixed"][0, 0], stats.norm([0.7, 4.9]).sf(1))
    with pytest.raises(SteinError, match="new values of the observed 'mediator'"):
        quantities.evaluate_functions({"tail": lambda y: y > 1})


def test_mismatched_variable_error_names_variable(trial):
    _, model, idata, *_ = trial
    with pm.Model():
        wrong_shape = pm.Normal("b", shape=3)
        unknown = pm.Normal("c")
    with pytest.raises(SteinError, match=r"'b' of shape \(3,\)"):
        pm.zvcv(idata, model, wrong_shape.sum())
    with pytest.raises(SteinError, match="'c', that is not among"):
        pm.zvcv(idata, model, unknown + model["a"])


def test_unknown_model_error_names_qualified_type(trial):
    with pytest.raises(SteinError, match=r"xarray\.core\.dataset\.Dataset"):
        pm.stein_thin(trial[2], xr.Dataset())


@settings(max_examples=6)
@given(st.floats(-1, 1), st.floats(0.5, 3), st.booleans())
def test_weighted_zvcv_targets_passed_model(prior_mean, prior_sd, has_scores):
    y = np.linspace(0, 2, 10)

    def build_model_and_posterior(mu, sigma):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu", mu, sigma), observed=y)
        precision = len(y) + sigma**-2
        return model, stats.norm((y.sum() + mu / sigma**2) / precision, precision**-0.5)

    (sampled_model, sampled_posterior) = build_model_and_posterior(0, 5)
    (target_model, target_posterior) = build_model_and_posterior(prior_mean, prior_sd)
    draws = sampled_posterior.rvs(2000, random_state=0)
    idata = make_container(
        posterior=make_dataset({"mu": draws}),
        sample_stats=make_dataset({"lp": sampled_posterior.logpdf(draws)}),
    )
    if has_scores:
        pymc_stein.compute_scores(idata, sampled_model)
    weights = (target_posterior.pdf(draws) / sampled_posterior.pdf(draws)).reshape(4, -1)
    assert pm.zvcv(idata, target_model, weights=weights).mean["mu"] == pytest.approx(
        target_posterior.mean()
    )
