"""Penalties, kernel methods, importance weights and custom bases in ``zvcv``."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from stein_thinning.kernel import make_imq

from pymc_stein import SteinError, core
from tests.support.helpers import (
    assert_covers,
    compute_normal_logp,
    evaluate_mixture,
    make_idata,
    sample_log_gamma,
)
from tests.support.model_table import CASES

LOG_GAMMA_MEAN = special.digamma(3)
METHOD_OPTIONS = [
    {"penalty": "ridge"},
    {"penalty": "lasso", "order": 3},
    {"penalty": "elastic_net", "order": 3},
    {"method": "cf"},
    {"method": "secf", "stein_order": 2},
    {"method": "secf", "order": 1, "preconditioner": 1.5},
    {"control_vars": [0]},
]


@pytest.mark.slow
@pytest.mark.parametrize("options", METHOD_OPTIONS, ids=str)
def test_each_method_reduces_variance_and_covers(rng, options):
    errors = []
    reported_mcse = []
    for _ in range(20):
        x, score = sample_log_gamma(rng, (2, 200, 2))
        values = np.stack([x[..., 0], np.exp(x[..., 0])], axis=-1)
        estimate = core.zvcv(values, x, score, **options)
        errors.append(estimate.mean - [LOG_GAMMA_MEAN, 3])
        reported_mcse.append(estimate.mcse)
    assert np.mean(np.abs(errors) < 1.96 * np.array(reported_mcse)) >= 0.85
    assert (np.mean(np.square(errors), axis=0) < values.var(axis=(0, 1)) / 400 / 5).all()


@pytest.mark.parametrize("order", [None, 1])
def test_fixed_length_scale_matches_published_formula_with_repeats_merged(rng, order):
    x, score = sample_log_gamma(rng, (60, 3))
    i, j = np.indices((60, 60)).reshape(2, -1)
    kernel = make_imq(x, "0.25")(x[i], x[j], score[i], score[j]).reshape(60, 60)
    score_column_count = 3 if order else 0
    design = np.column_stack([np.ones(60), score[:, :score_column_count]])
    kernel_inverse_design = np.linalg.solve(kernel, design)
    expected = np.linalg.solve(
        design.T @ kernel_inverse_design, kernel_inverse_design.T @ np.sin(x)
    )[0]
    indices = np.repeat(np.arange(60), rng.integers(1, 4, 60))
    options = {"method": "secf", "order": 1} if order else {"method": "cf"}
    arrays = np.sin(x[indices]), x[indices], score[indices]
    estimate = core.zvcv(*arrays, preconditioner=0.5, stein_order=1, **options)
    np.testing.assert_allclose(estimate.mean, expected, rtol=1e-9)


def test_control_functional_mcse_covers_misweighted_modes(rng):
    x = rng.normal(rng.choice([-4, 4], (500, 1), p=[0.2, 0.8]))
    assert_covers(
        core.zvcv(x, x, evaluate_mixture(x)[1], method="cf", preconditioner=1.0), 2.4, z=2.5
    )


def test_secf_is_exact_on_gaussian_with_many_draws(rng):
    x = rng.normal(size=(20_000, 2))
    estimate = core.zvcv(np.hstack([x**2, np.cos(x)]), x, -x, method="secf")
    np.testing.assert_allclose(estimate.mean[:2], 1, rtol=1e-9)
    np.testing.assert_allclose(estimate.mean[2:], np.exp(-0.5), atol=2e-4)


def test_lasso_recovers_sparse_terms_with_more_terms_than_draws(rng):
    x = rng.normal(size=(200, 30))
    values = x[:, 0] * x[:, 1] + x[:, 2] ** 2
    lasso, ridge = (
        core.zvcv(values, x, -x, order=2, penalty=penalty) for penalty in ("lasso", "ridge")
    )
    assert_covers(lasso, 1)
    assert lasso.mcse < ridge.mcse / 10


def test_control_vars_excludes_other_scores(idata, model):
    estimate = pm.zvcv(idata, model, var_names=["beta", "sigma"], control_vars="sigma")
    assert estimate.variance_reduction["sigma"] > 3
    assert (estimate.variance_reduction["beta"] < 2).all()
    with pytest.raises(SteinError, match="'mu', which is not a free variable"):
        pm.zvcv(idata, model, control_vars="mu")


@given(st.integers(0, 1000))
def test_unpenalized_weights_match_repeated_draws(seed):
    rng = np.random.default_rng(seed)
    x, score = sample_log_gamma(rng, (80, 2))
    counts = rng.integers(0, 4, 80)
    indices = np.repeat(np.arange(80), counts)
    options = {"order": 2, "penalty": None}
    weighted = core.zvcv(np.sin(x), x, score, weights=7.0 * counts, **options)
    repeated = core.zvcv(np.sin(x[indices]), x[indices], score[indices], **options)
    np.testing.assert_allclose(weighted.mean, repeated.mean, rtol=1e-9)


def test_importance_weights_are_aligned_by_label_and_validated(rng):
    with pm.Model() as model:
        pm.Gamma("rate", 3, 1)
    idata = make_idata({"rate": rng.exponential(4, 2000)})
    rate = idata.posterior["rate"]
    weights = (rate**2 * np.exp(-0.75 * rate)).isel(draw=slice(None, None, -1)).T
    fn = {"log": lambda rate: pt.log(rate), "tail": lambda rate: rate > 5}
    estimate = pm.zvcv(idata, model, fn, weights=weights)
    for name, expected in (("log", LOG_GAMMA_MEAN), ("tail", stats.gamma(3).sf(5))):
        assert abs(estimate.mean[name] - expected) < 4 * estimate.mcse[name]
        assert abs(estimate.plain_mean[name] - expected) < 4 * estimate.plain_mcse[name]
        assert estimate.variance_reduction[name] > 20
    for invalid_weights, message in (
        (np.log(weights), "log weights"),
        (weights**3, "Under these weights"),
        (rate > 25, "effective draws"),
        (np.ones(7), "shape"),
    ):
        with pytest.raises(SteinError, match=message):
            pm.zvcv(idata, model, weights=invalid_weights)


def test_custom_basis_beats_polynomials_on_oscillation(rng):
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=2)
        rate = pm.Gamma("rate", 3, 1)
    idata = make_idata({"mu": rng.normal(size=(2000, 2)), "rate": rng.gamma(3, size=2000)})
    angle = 4 * mu.sum() + pt.log(rate)
    basis = [
        pt.cos(angle),
        pt.sin(angle),
        lambda mu: mu.sum() * pt.sin(angle),
        rate * pt.sin(angle),
    ]
    with_basis, without_basis = (
        pm.zvcv(idata, model, pt.cos(angle), basis=option) for option in (basis, None)
    )
    assert (
        abs(with_basis.mean["fn"]) < 4 * with_basis.mcse["fn"] < 4 * without_basis.mcse["fn"] / 3.2
    )


def test_custom_basis_on_arrays_applies_stein_operator(rng):
    x, score = sample_log_gamma(rng, (300, 2))
    values = np.exp(x[:, 0] / 2) * (0.25 + score[:, 0] / 2) + 5
    options = {"order": 1, "penalty": None, "basis": lambda x: pt.exp(x[0] / 2)}
    assert core.zvcv(values, x, score, **options).mean == pytest.approx(5, rel=1e-10)


def test_basis_may_be_discontinuous_in_discrete_variable(rng):
    model, sample_draws = CASES["discrete_beside_continuous"].build_model()
    idata = make_idata(sample_draws(1000, rng))

    def fn(x, z):
        return z * (x - 2) ** 3

    def basis(x, z):
        return z * pt.stack([x, x**2, x**3])

    assert abs(pm.zvcv(idata, model, fn, basis=basis).mean["fn"]) < 1e-8
    for invalid_basis, message in (
        (lambda z: z**2, "no variable that has a score"),
        (xr.DataArray(1), "values"),
    ):
        with pytest.raises(SteinError, match=message):
            pm.zvcv(idata, model, basis=invalid_basis)


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (lambda x: abs(x - 0.5), "kink"),
        (lambda x: pt.maximum(x[0], x[1]), "kink"),
        (lambda x: x[0] * (x[1] > 1), "kink"),
        (lambda x: 1 / x[0], "pole"),
        (lambda x: pt.exp(x**2 / 2), "grows too fast"),
        (lambda x: pt.log(x), "NaN"),
        (lambda x: x[0, 0], "failed on symbolic"),
    ],
)
def test_basis_that_violates_stein_identity_is_rejected(rng, basis, message):
    x = rng.normal(size=(2000, 2))
    with pytest.raises(SteinError, match=message):
        core.zvcv(x, x, -x, basis=basis)


def test_quadratic_spline_basis_is_accepted(rng):
    x = rng.normal(size=(2000, 1))
    estimate = core.zvcv(
        abs(x), x, -x, basis=lambda x: pt.maximum(x - np.array([-1, 0, 1]), 0) ** 2
    )
    assert_covers(estimate, np.sqrt(2 / np.pi))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gp"}, "method='gp' is unknown"),
        ({"method": "cf", "order": 2}, "no polynomials"),
        ({"method": "cf", "stein_order": 3}, "Use 1 or 2"),
        ({"kernel": "rq"}, "belong to method='cf'"),
        ({"control_vars": [2]}, "indices of the 2 dims"),
    ],
)
def test_incompatible_options_are_rejected(rng, options, message):
    x = rng.normal(size=(50, 2))
    with pytest.raises(SteinError, match=message):
        core.zvcv(compute_normal_logp(x), x, -x, **options)


@pytest.mark.parametrize("is_centered", [True, False])
def test_hyperparameters_have_reduced_variance_with_many_groups(rng, is_centered):
    """The model has one unit-variance observation per group, and flat priors on mu and tau²."""
    group_count = 400
    sample_count = 1000
    y = rng.normal(0, 5**0.5, group_count)
    sum_of_squares = group_count * y.var()
    variance = sum_of_squares / rng.chisquare(group_count - 3, (sample_count, 1))
    mu = rng.normal(y.mean(), np.sqrt(variance / group_count))
    shrinkage = 1 / variance
    tau = (variance - 1) ** 0.5
    theta = rng.normal(y + shrinkage * (mu - y), np.sqrt(1 - shrinkage))
    z = (theta - mu) / tau
    residual = y - theta
    if is_centered:
        group_positions = theta
        score_terms = [z / tau, z**2 - 1, residual - z / tau]
    else:
        group_positions = z
        score_terms = [residual, residual * tau * z, tau * residual - z]
    score = np.column_stack(
        [score_terms[0].sum(axis=1), score_terms[1].sum(axis=1) + 2, score_terms[2]]
    )
    values = np.hstack([mu, variance, theta[:, :5]])
    estimate = core.zvcv(values, np.hstack([mu, np.log(tau), group_positions]), score)
    effects = y[:5] + (group_count - 3) / sum_of_squares * (y.mean() - y[:5])
    assert_covers(estimate, [y.mean(), sum_of_squares / (group_count - 5), *effects])
    assert (estimate.mcse**2 < values.var(axis=0) / sample_count / [20, 5, *[50] * 5]).all()
