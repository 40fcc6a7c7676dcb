"""``stein_test`` is calibrated on correct draws and identifies how biased draws differ."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_stein
from pymc_stein import SteinError, core
from tests.support.helpers import (
    compute_normal_logp,
    evaluate_mixture,
    make_idata,
    run_metropolis,
    sample_log_gamma,
)
from tests.support.model_table import CASES

COVARIANCE = np.full((10, 10), 0.5) + 0.5 * np.eye(10)


def assert_significant_and_get_findings(x, score, **options):
    result = core.stein_test(x, score, random_seed=0, **options)
    assert result.pvalue < 0.05
    return result.findings


@pytest.mark.slow
def test_pvalues_are_near_uniform_for_slow_chains(rng):
    chains = run_metropolis(compute_normal_logp, rng.normal(size=(300, 2)), 0.9, 1000, rng)
    pvalues = np.array(
        [core.stein_test(x, -x, random_seed=0).pvalue for x in np.split(chains, 150)]
    )
    assert 0.01 < (pvalues < 0.05).mean() < 0.1
    assert 0.12 < (pvalues < 0.25).mean() < 0.35


@pytest.mark.parametrize(
    ("shift", "scale", "fault", "effect_size"),
    [(0.2, 1, "shifted", 0.2), (0, 0.8, "too narrow", 0.8), (0, 1.2, "too wide", 1.2)],
)
def test_stein_test_identifies_biased_coordinate_and_fault(rng, shift, scale, fault, effect_size):
    x = rng.multivariate_normal(np.zeros(10), COVARIANCE, 4000)
    x[:, 3] = shift + scale * x[:, 3]
    worst = assert_significant_and_get_findings(x, -x @ np.linalg.inv(COVARIANCE))[0]
    assert (worst.coordinates, worst.fault) == ((3,), fault)
    assert worst.size == pytest.approx(effect_size, abs=0.05)


def test_stein_test_detects_narrow_uncorrelated_mean_field_fit(rng):
    precision = np.linalg.inv(COVARIANCE)
    x = rng.normal(size=(4000, 10)) / np.sqrt(precision.diagonal())
    findings = assert_significant_and_get_findings(x, -x @ precision)
    assert {"too narrow", "correlation missed"} <= {finding.fault for finding in findings}
    assert all(
        finding.size == pytest.approx(-0.5, abs=0.1)
        for finding in findings
        if len(finding.coordinates) == 2
    )


def test_stein_test_detects_gaussian_fit_to_skewed_posterior(rng):
    x = rng.normal(np.log(2) - 0.25, 0.5**0.5, (4000, 1))
    assert assert_significant_and_get_findings(x, 2 - np.exp(x))[0].fault == "wrong shape"


def test_stein_test_kernel_detects_bias_that_moments_miss(rng):
    x = rng.normal(size=(4000, 3))
    x[:, 2] = np.abs(x[:, 2]) * np.sign(x[:, 0] * x[:, 1])
    assert assert_significant_and_get_findings(x, -x) == ()


def test_stein_test_detects_misweighted_modes(rng):
    x = rng.normal(size=(4, 500, 2))
    x[..., 1] += [[-4], [-4], [4], [4]]
    logp, score = evaluate_mixture(x[..., ::-1])
    worst = assert_significant_and_get_findings(x, score[..., ::-1], logp=logp)[0]
    assert (worst.coordinates, worst.fault) == ((1,), "modes misweighted")


@given(st.floats(-8, 8), st.floats(-100, 100))
def test_stein_test_is_affine_invariant(log_scale, shift):
    x, score = sample_log_gamma(np.random.default_rng(0), (400, 2))
    scale = np.array([10**log_scale, 1])
    original, transformed = (
        core.stein_test(*arrays, random_seed=1)
        for arrays in ((x, score), ((x + shift) * scale, score / scale))
    )
    assert (transformed.statistic, transformed.pvalue) == pytest.approx(
        (original.statistic, original.pvalue)
    )


def test_stein_test_names_biased_and_untested_variables(rng):
    model, sample_draws = CASES["boundary_between_two_variables"].build_model()
    draws = sample_draws(2000, rng)
    assert "No sign" in str(pymc_stein.stein_test(make_idata(draws), model, random_seed=0))
    draws["smooth"] *= 1.2
    result = pymc_stein.stein_test(make_idata(draws), model, random_seed=0)
    assert list(result.off) == ["smooth"]
    assert "smooth: shifted by +0.3" in str(result)
    assert "Not tested: 'x', because the density has a hard boundary" in str(result)


def test_stein_test_uses_given_model_and_escapes_html(rng):
    idata = make_idata({"<b>": rng.normal(size=1000)})
    with pm.Model() as sampled_model:
        pm.Normal("<b>")
    pymc_stein.compute_scores(idata, sampled_model)
    with pm.Model() as other_model:
        pm.Normal("<b>", 0.5)
    assert pymc_stein.stein_test(idata, random_seed=0).off == {}
    assert "&lt;b&gt;: shifted" in pymc_stein.stein_test(idata, other_model)._repr_html_()


def test_stein_test_rejects_slow_or_constant_chains(rng):
    x = run_metropolis(compute_normal_logp, rng.normal(size=(2, 2)), 0.01, 200, rng)
    with pytest.raises(SteinError, match="sample for longer"):
        core.stein_test(x, -x)
    with pytest.raises(SteinError, match="draws that move"):
        core.stein_test(np.ones((50, 1)), np.ones((50, 1)))
