"""The regularized and gradient-free thinning methods."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stein_thinning.kernel import make_imq
from stein_thinning.thinning import thin_gf

import pymc_stein
from pymc_stein import SteinError, core
from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.model.scores import ModelScores
from tests.support.helpers import (
    compute_normal_logp,
    evaluate_mixture,
    get_groups,
    make_idata,
    sample_log_gamma,
)
from tests.support.model_table import CASES


def sample_student_t(rng, size):
    """Return draws, scores, log densities and second derivatives (positive in the tails)."""
    x = rng.standard_t(3, size)
    denominator = 3 + x**2
    return (
        x,
        -4 * x / denominator,
        -2 * np.log(denominator).sum(axis=1),
        4 * (x**2 - 3) / denominator**2,
    )


def test_regularized_matches_published_formula(rng):
    x, score, logp, curvature = sample_student_t(rng, (300, 2))
    kernel = make_imq(x, "0.25")
    indices = []
    objective = kernel(x, x, score, score) + curvature.clip(0).sum(axis=1)
    for step in range(1, 41):
        indices.append((objective - step * logp / 40).argmin())
        objective += 2 * kernel(x, x[indices[-1:]], score, score[indices[-1:]])
    options = {"logp": logp, "curvature": curvature, "preconditioner": 0.5}
    np.testing.assert_array_equal(core.thin(x, score, 40, method="regularized", **options), indices)


@pytest.mark.slow
@given(st.integers(30, 600), st.integers(2, 4), st.sampled_from(["id", "med", "sclmed", "smpcov"]))
def test_gradient_free_matches_reference_implementation(sample_count, dim, preconditioner):
    x = np.random.default_rng(sample_count).normal(size=(sample_count, dim))
    logp = compute_normal_logp(x)
    log_q = compute_normal_logp((x - 0.1) / 1.1)
    score_q = (0.1 - x) / 1.21
    options = {"logp": logp, "auxiliary": (log_q, score_q), "preconditioner": preconditioner}
    np.testing.assert_array_equal(
        core.thin(x, None, 20, method="gradient_free", **options),
        thin_gf(x, logp, log_q, score_q, 20, preconditioner=preconditioner),
    )


def test_gradient_free_with_fitted_auxiliary_beats_random_subset(rng):
    x, _ = sample_log_gamma(rng, (3000, 3))
    logp = (3 * x - np.exp(x)).sum(axis=1)
    thinned = x[core.thin(x, None, 100, method="gradient_free", logp=logp)]
    assert np.abs(thinned.mean(axis=0) - x.mean(axis=0)).max() < 0.07 * x.std()
    np.testing.assert_allclose(thinned.std(axis=0), x.std(axis=0), rtol=0.1)


def test_model_curvature_matches_second_derivative(rng):
    x, _, _, curvature = sample_student_t(rng, (40, 2))
    with pm.Model() as model:
        pm.StudentT("x", nu=3, shape=2)
    scores = ModelScores(model, get_groups(make_idata({"x": x}))["posterior"], 0, EvalOptions())
    np.testing.assert_allclose(scores.compute_curvature(), curvature, atol=1e-5)


@pytest.mark.parametrize("method", ["regularized", "gradient_free"])
def test_stein_thin_drops_burn_in_and_matches_means(idata, model, method):
    thinned = pm.stein_thin(idata, model, 60, method=method, include_warmup=True).posterior
    for name in ("beta", "sigma"):
        all_draws = idata.posterior[name]
        difference = thinned[name].mean(["chain", "draw"]) - all_draws.mean(["chain", "draw"])
        assert (abs(difference) < 0.2 * all_draws.std(["chain", "draw"])).all()


def test_gradient_free_supports_black_box_likelihood(rng):
    model, sample_draws = CASES["black_box"].build_model()
    thinned = pm.stein_thin(make_idata(sample_draws(2000, rng)), model, 50, method="gradient_free")
    assert thinned.posterior["x"].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("method", ["regularized", "gradient_free"])
@pytest.mark.parametrize(
    ("name", "message"),
    [("two_modes", "misrepresent"), ("boundary_between_two_variables", "method='balanced'")],
)
def test_multimodal_and_discontinuous_posteriors_are_rejected(rng, method, name, message):
    model, sample_draws = CASES[name].build_model()
    with pytest.raises(SteinError, match=message):
        pm.stein_thin(make_idata(sample_draws(2000, rng)), model, 100, method=method)


def test_regularized_requires_model_despite_stored_scores(idata, model):
    pymc_stein.compute_scores(idata, model)
    with pytest.raises(SteinError, match="Pass the model"):
        pm.stein_thin(idata, method="regularized")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "regularized", "logp": None}, "Pass logp"),
        ({"method": "regularized"}, "as curvature"),
        ({"method": "regularized", "curvature": np.ones(3)}, "curvature"),
        ({"curvature": np.ones((50, 2))}, "Only method='regularized'"),
        ({"method": "gradient_free", "auxiliary": (1e3 * np.arange(50), np.ones((50, 2)))}, "far"),
    ],
)
def test_invalid_method_arguments_are_rejected(rng, options, message):
    x = rng.normal(size=(50, 2))
    logp, score = evaluate_mixture(x)
    with pytest.raises(SteinError, match=message):
        core.thin(x, score, 5, **{"logp": logp} | options)
