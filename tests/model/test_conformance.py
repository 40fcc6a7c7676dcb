"""Scores, estimates and thinning are correct for every model in the model table."""

import numpy as np
import pymc as pm
import pytest
from pytensor.compile.mode import Mode

import pymc_stein
from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.unconstrained import choose_transform
from tests.support.helpers import get_groups, make_idata
from tests.support.model_table import CASES

SAMPLE_COUNT = 2000
REFERENCE_SAMPLE_COUNT = 200_000
THINNED_COUNT = 100


def assert_scores_match_finite_differences(model, idata, scores):
    model_scores = ModelScores(
        model, get_groups(idata)["posterior"].isel(draw=[0]), 0, EvalOptions()
    )
    density = model_scores.density
    variables = model_scores.variables
    uses_model_transforms = all(
        choose_transform(model, rv) is model.rvs_to_transforms[rv] for rv in variables
    )
    if uses_model_transforms and density.is_complete:
        inputs = [model.rvs_to_values[rv] for rv in variables]
        graph = model.logp([*variables, *model.observed_RVs, *model.potentials])
        function = pm.compile(
            inputs, graph, mode=Mode("py", "fast_run").excluding("cxx_only", "fusion", "BlasOpt")
        )

        def evaluate_logp(x):
            pairs = zip(density.split_inputs(x[None]), inputs, strict=True)
            return function(*(values[0].astype(variable.dtype) for values, variable in pairs))
    else:

        def evaluate_logp(x):
            return density(x[None])[0][0]

    step = density.epsilon ** (1 / 3)
    for x, score in zip(scores["position"].values[0, :3], scores["score"].values[0], strict=False):
        for index in np.flatnonzero(scores["smooth"]):
            shift = step * (np.arange(len(x)) == index)
            slope = (evaluate_logp(x + shift) - evaluate_logp(x - shift)) / (2 * step)
            assert slope == pytest.approx(score[index], rel=5 * step, abs=5 * step)


@pytest.mark.parametrize("name", CASES)
def test_scores_estimates_and_thinning_match_reference(name):
    case = CASES[name]
    model, sample_draws = case.build_model()
    rng = np.random.default_rng(1)
    idata = make_idata(sample_draws(SAMPLE_COUNT, rng), model)
    reference = sample_draws(REFERENCE_SAMPLE_COUNT, rng)
    with case.set_float_flags():
        scores = pymc_stein.compute_scores(idata, model)
        assert_scores_match_finite_differences(model, idata, scores)
    estimate = pm.zvcv(idata, model)
    thinned_posterior = pm.stein_thin(idata, model, THINNED_COUNT).posterior

    assert set(estimate.conditioned) == case.conditioned
    if "smooth" in reference:
        assert estimate.variance_reduction["smooth"] > 1000
        assert abs(estimate.mean["smooth"] - 2) < 4 * estimate.mcse["smooth"]
    for variable, values in reference.items():
        mean = estimate.mean[variable].values
        mcse = estimate.mcse[variable].values
        thinned = thinned_posterior[variable].values[0]
        if name.endswith("cauchy") and variable == "x":
            assert np.isinf(mcse)
            assert abs((thinned < np.quantile(values, 0.75)).mean() - 0.75) < 0.03
            continue
        values = values.astype(float)
        expected_mean = values.mean(axis=0)
        expected_sd = values.std(axis=0)
        reference_mcse = expected_sd / np.sqrt(REFERENCE_SAMPLE_COUNT) + 1e-12
        if variable in case.exact:
            expected_mean = np.array(case.exact[variable])
            reference_mcse = 0
        assert np.isfinite(mcse).all()
        assert np.all(np.abs(mean - expected_mean) <= 4 * np.hypot(mcse, reference_mcse))

        # The mean squared error over the elements is at most that of random subsets.
        subsets = values.reshape(-1, THINNED_COUNT, *values.shape[1:])
        for statistic, expected in ((np.mean, expected_mean), (np.std, expected_sd)):
            thinned_mse = np.mean((statistic(thinned, axis=0) - expected) ** 2)
            assert thinned_mse <= np.mean((statistic(subsets, axis=1) - expected) ** 2)
