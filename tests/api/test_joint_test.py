"""``joint_test`` accepts correct samplers and detects faulty samplers and models."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.step_methods.compound import BlockedStep

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.core.diagnostics.joint_ranks import compute_joint_pvalues
from tests.support.faulty_samplers import (
    MultiplicativeStep,
    build_count_model,
    build_custom_model,
    build_regression_model,
)


@pytest.fixture(autouse=True)
def disable_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def run_joint_test(model, step=pm.Metropolis, draws=200):
    return pymc_stein.joint_test(model, step=step, draws=draws, random_seed=1, progressbar=False)


class ConjugateNormalStep(BlockedStep):
    """Gibbs step for the mean of unit-variance normal data under a standard normal prior."""

    def __init__(self, variable, data):
        self.vars = [variable]
        self.data = data

    def step(self, point):
        y = self.data if isinstance(self.data, np.ndarray) else self.data.get_value()
        mu = self.rng.normal(y.sum() / (len(y) + 1), (len(y) + 1) ** -0.5)
        return point | {"mu": np.array(mu)}, [{}]


@pytest.mark.parametrize("correlation", [0, 0.999])
@pytest.mark.parametrize("transform", [np.exp, lambda x: x > 2.3], ids=["skewed", "rare"])
def test_false_positive_rate_holds_for_any_autocorrelation(rng, correlation, transform):
    x = rng.normal(size=(40, 21, 400))
    for step_index in range(1, 21):
        x[:, step_index] = (
            correlation * x[:, step_index - 1] + np.sqrt(1 - correlation**2) * x[:, step_index]
        )
    x = 1.0 * transform(x)
    reference = 1.0 * transform(rng.normal(size=(800, 400)))
    assert np.mean(compute_joint_pvalues(x[:, :-1], x[:, 1:], reference, rng) < 0.05) < 0.075


@pytest.mark.parametrize("step", [pm.Metropolis, pm.Slice, None])
def test_joint_test_accepts_pymc_samplers(step):
    result = run_joint_test(build_regression_model(), step)
    assert result.pvalue > 0.05 and not result.off and not result.notes
    assert "No problems found" in repr(result)


@pytest.mark.slow
def test_joint_test_detects_missing_hastings_correction():
    with build_count_model(rows=1) as model:
        steps = [MultiplicativeStep(model.value_vars, hastings) for hastings in (True, False)]
    correct, faulty = (run_joint_test(model, step, draws=1500) for step in steps)
    assert correct.pvalue > 0.01
    assert faulty.pvalue < 1e-3 and "rate" in faulty.off


@pytest.mark.parametrize(("fault", "biased_name"), [({"shift": 0.5}, "mu"), ({"scale": 2}, "y")])
def test_joint_test_detects_logp_inconsistent_with_random(fault, biased_name):
    result = run_joint_test(build_custom_model(**fault), draws=1000)
    assert biased_name in result.off and result.pvalue < 1e-3


def test_joint_test_detects_prior_draw_outside_support():
    with pm.Model() as model:
        pm.CustomDist(
            "x",
            logp=lambda value: pm.logp(pm.HalfNormal.dist(), value),
            random=lambda rng, size: rng.normal(size=size),
        )
    result = run_joint_test(model)
    assert (result.pvalue, result.off) == (0, {"x": ("distribution not kept",)})


def test_joint_test_detects_step_outside_support():
    class SignFlipStep(MultiplicativeStep):
        def astep(self, current, logp):
            return current._replace(data=-current.data), [{}]

    result = run_joint_test(build_count_model(), SignFlipStep)
    assert result.pvalue == 0 and "'rate' is -inf after a step" in repr(result)


def test_joint_test_shares_data_with_step_and_restores_it():
    y = np.array([5.0, 6.0, 7.0])
    with pm.Model() as model:
        data = pm.Data("data", y)
        pm.Normal("y", pm.Normal("mu", initval=1.0), observed=data, shape=data.shape)
        step, stale_step = (
            ConjugateNormalStep(model.value_vars[0], source) for source in (data, y)
        )
    rvs_to_values = dict(model.rvs_to_values)
    result = run_joint_test(model, step, draws=1000)
    assert result.pvalue > 0.05 and result.moved == {"mu": 1}
    assert run_joint_test(model, step, draws=1000) == result
    with pytest.raises(SteinError, match="own copy of the data of 'y'"):
        run_joint_test(model, stale_step)
    np.testing.assert_array_equal(data.get_value(), y)
    assert model.rvs_to_values == rvs_to_values


def test_joint_test_uses_step_instance_settings_without_mutation():
    with build_regression_model() as model:
        step = pm.Metropolis([model["beta"]], scaling=1e9)
    result = run_joint_test(model, step)
    assert "Metropolis + NUTS" in result.source and "'beta'" in result.notes[0]
    assert step.tune


@pytest.mark.slow
def test_joint_test_supports_latents_and_priors_that_depend_on_data():
    with pm.Model() as model:
        data = pm.Data("data", [1.0, 2.0])
        y = pm.Normal("y", pm.Normal("mu", data.mean()), observed=data)
        pm.Uniform("below", y.sum() - 1, y.sum() + 1)
        pm.Bernoulli("flag", pm.math.sigmoid(model["below"]))
    assert (
        run_joint_test(model, [lambda: pm.Metropolis(model.continuous_value_vars)], 600).off == {}
    )


UNTESTABLE_MODEL_BUILDERS = {
    "'a', 'b' is improper": lambda: (pm.Flat("a"), pm.HalfFlat("b")),
    "'walk' is improper": lambda: pm.GaussianRandomWalk("walk", init_dist=pm.Flat.dist(), steps=2),
    "Potential 'wall'": lambda: pm.Potential("wall", -(pm.Normal("a") ** 2)),
    "'a' draws values that its transform": lambda: pm.Normal(
        "a", shape=3, transform=pm.distributions.transforms.ordered, initval=[1, 2, 3]
    ),
    "cannot be drawn from.*_a'": lambda: pm.CustomDist("a", logp=lambda value: -(value**2)),
    "'a' is .* narrower priors": lambda: pm.Beta("a", 0.01, 0.01, default_transform=None),
    "hardly ever moved 'a'": lambda: pm.Normal("a", 0, 1e-9),
    "no free variable": lambda: pm.Normal("y", observed=0),
}


@pytest.mark.parametrize("message", UNTESTABLE_MODEL_BUILDERS)
def test_joint_test_rejects_untestable_models(message):
    with pm.Model(), pytest.raises(SteinError, match=message):
        UNTESTABLE_MODEL_BUILDERS[message]()
        run_joint_test(None)


def test_joint_test_rejects_invalid_arguments():
    with build_regression_model():
        other_model_step = pm.Slice()
    for options, message in [
        ({"step": other_model_step}, "not a value variable of this model"),
        ({"step": "NUTS"}, "of type str"),
        ({"step": pm.DEMetropolis}, "population"),
        ({"draws": 10}, "draws=10"),
        ({"draws": 10**9}, "limit"),
    ]:
        with pytest.raises(SteinError, match=message):
            run_joint_test(build_regression_model(), **options)
