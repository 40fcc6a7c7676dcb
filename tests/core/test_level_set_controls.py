"""Level-set control variates, functions of estimates, and posterior predictive means."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.gradient import disconnected_grad
from scipy import special, stats

import pymc_stein
from pymc_stein import SteinError, core
from pymc_stein.groups import chunked
from tests.support.helpers import get_groups, make_container, make_idata

SHAPES = np.array([3.0, 5, 8, 2])


@pytest.fixture
def gamma_fit(rng):
    with pm.Model() as model:
        pm.Gamma("x", SHAPES, 1)
    return make_idata({"x": rng.gamma(SHAPES, size=(4000, 4))}), model


def assert_variance_reduction(estimate, expected, min_variance_reduction):
    """Assert an error of at most 4 MCSEs, and at least ``min_variance_reduction``."""
    table = estimate.summary()
    assert (np.abs(table["mean"] - expected) <= 4 * table["mcse"]).all()
    assert (table["variance_reduction"] >= min_variance_reduction).all()


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(2, 12), st.floats(0.05, 0.95))
def test_probabilities_of_generated_sums_and_fractions_have_reduced_variance(seed, dim, level):
    rng = np.random.default_rng(seed)
    shapes = rng.uniform(2, 20, dim)
    split = rng.integers(1, dim)
    with pm.Model() as model:
        x = pm.Gamma("x", shapes, 1)
    functions = {
        "sum": x.sum() < stats.gamma(shapes.sum()).ppf(level),
        "fraction": x[:split].sum() / x.sum()
        <= stats.beta(shapes[:split].sum(), shapes[split:].sum()).ppf(level),
    }
    assert_variance_reduction(
        pm.zvcv(make_idata({"x": rng.gamma(shapes, size=(4000, dim))}), model, functions), level, 30
    )


def test_combined_stacked_and_stored_comparisons_have_reduced_variance(gamma_fit):
    idata, model = gamma_fit
    x = model["x"]
    beta = stats.beta(3, 5)
    total = stats.gamma(8)
    first_event = x[0] > x[1]
    second_event = x[0] + x[1] > 9
    first_probability = beta.sf(0.5)
    second_probability = total.sf(9)
    between = (x[0] + x[1] > 6) & ~second_event
    functions = {
        "and": first_event & second_event,
        "or": first_event | second_event,
        "between": between,
        "both": pt.stack([first_event, second_event]),
    }
    expected = [
        first_probability * second_probability,
        first_probability + second_probability - first_probability * second_probability,
        total.sf(6) - second_probability,
        first_probability,
        second_probability,
    ]
    assert_variance_reduction(pm.zvcv(idata, model, functions), expected, [10, 10, 100, 100, 100])

    pm.Deterministic("wins", first_event, model=model)
    draws = idata.posterior["x"].values.reshape(-1, 4)
    stored = make_idata({"x": draws, "wins": draws[:, 0] > draws[:, 1]})
    assert_variance_reduction(pm.zvcv(stored, model, var_names="wins"), first_probability, 100)


def test_level_set_is_fitted_without_graph(gamma_fit):
    idata, model = gamma_fit
    scores = pymc_stein.compute_scores(idata, model)
    expected = stats.gamma(8).sf(11)
    assert_variance_reduction(pm.zvcv(idata, fn=lambda x: x[0] + x[1] > 11), expected, 50)
    events = idata.posterior["x"][..., :2].sum("x_dim_0") > 11
    assert_variance_reduction(pm.zvcv(idata, fn=events), expected, 10)
    estimate = core.zvcv(events.values, scores["position"].values, scores["score"].values)
    assert abs(estimate.mean - expected) < 4 * estimate.mcse < 0.007


@pytest.mark.parametrize(
    ("level_function", "numpy_level_function"),
    [
        (lambda x: x[0] + 2 * disconnected_grad(x[1]) ** 3, lambda z: z[0] + 2 * z[1] ** 3),
        (lambda x: pt.sinh(x[0]) + pt.floor(x[1]), lambda z: np.sinh(z[0]) + np.floor(z[1])),
        (lambda x: (x[0] + 1) / x[1], lambda z: (z[0] + 1) / z[1]),
    ],
    ids=["wrong gradient", "jump", "pole"],
)
def test_non_smooth_level_function_is_unbiased(rng, level_function, numpy_level_function):
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
    estimate = pm.zvcv(
        make_idata({"x": rng.normal(size=(16_000, 2))}), model, level_function(x) > 0.7
    )
    points = special.ndtri(stats.qmc.Sobol(2, seed=0).random_base2(21)).T
    assert_variance_reduction(estimate, (numpy_level_function(points) > 0.7).mean(), 1)


def test_discrete_and_unused_coordinates_keep_their_indices(rng):
    with pm.Model() as model:
        k = pm.Bernoulli("k", 0.3)
        a = pm.Normal("a")
        b = pm.LogNormal("b")
    draws = {
        "k": rng.binomial(1, 0.3, 4000),
        "a": rng.normal(size=4000),
        "b": rng.lognormal(size=4000),
    }
    event = pt.sinh(a + pt.log(b)) > 0 * k + np.sinh(1)
    expected = stats.norm.sf(0.5**0.5)
    assert_variance_reduction(pm.zvcv(make_idata(draws), model, event), expected, 100)
    assert_variance_reduction(
        pm.zvcv(make_idata(draws), model, event, control_vars="b"), expected, 1.3
    )


def test_sum_over_more_parameters_than_draws_has_reduced_variance(rng):
    shapes = rng.uniform(1, 10, 1200)
    with pm.Model() as model:
        x = pm.Gamma("x", shapes, 1)
    assert_variance_reduction(
        pm.zvcv(make_idata({"x": rng.gamma(shapes, size=(1000, 1200))}), model, x.sum()),
        shapes.sum(),
        100,
    )


def test_chunked_probability_matches_in_memory_probability(rng, monkeypatch):
    with pm.Model() as model:
        x = pm.Gamma("x", SHAPES, 1)
    idata = make_idata({"x": rng.gamma(SHAPES, size=(40_000, 4))})
    in_memory = pm.zvcv(idata, model, x.sum() > 25)
    monkeypatch.setattr(chunked, "MAX_EAGER_BYTES", 0)
    monkeypatch.setattr(chunked, "PARTITION_BYTES", 2**18)
    partitioned = pm.zvcv(
        make_container(posterior=get_groups(idata)["posterior"].chunk(draw=999)),
        model,
        x.sum() > 25,
    )
    assert_variance_reduction(partitioned, stats.gamma(18).sf(25), 300)
    assert partitioned.mean["fn"].item() == pytest.approx(in_memory.mean["fn"].item(), rel=1e-9)
    assert partitioned.apply(lambda fn: 2 * fn).mcse["fn"].item() == pytest.approx(
        2 * partitioned.mcse["fn"].item()
    )


def test_short_chains_report_variance_reduction(idata, model):
    short = make_container(posterior=get_groups(idata)["posterior"].isel(draw=slice(100)))
    assert_variance_reduction(
        pm.zvcv(short, model, var_names="beta"), pm.zvcv(idata, model).mean["beta"].values, 100
    )


def test_apply_propagates_covariance_of_estimates(gamma_fit):
    functions = {
        "a": lambda x: pt.sin(3 * x[0]),
        "b": lambda x: pt.sin(3 * x[0]) + 0.01 * pt.sin(3 * x[1]),
        "c": lambda x: pt.sin(3 * x[2:]),
    }
    estimate = pm.zvcv(*gamma_fit, functions)
    a, b, *c = np.imag((1 - 3j) ** -SHAPES)
    derived = estimate.apply(
        {
            "difference": lambda a, b: b - a,
            "sum": lambda a, c: a + c.sum(),
            "each": lambda c: pt.exp(c),
        }
    )
    assert_variance_reduction(derived, [0.01 * b, a + sum(c), *np.exp(c)], 0)
    mcse = estimate.summary()["mcse"].values
    assert derived.mcse["difference"] < mcse[0] / 3
    assert derived.mcse["sum"].item() == pytest.approx(np.hypot.reduce(mcse[[0, 2, 3]]), rel=0.2)
    np.testing.assert_allclose(
        derived.apply(lambda each: pt.log(each)).mcse["fn"], mcse[2:], rtol=0.01
    )


@pytest.mark.parametrize(
    "non_smooth_function",
    [
        lambda difference: abs(difference),
        pt.sign,
        lambda difference: 1 / (difference + 1e-4),
        lambda difference: difference > 0,
    ],
)
def test_apply_gives_infinite_mcse_at_non_smooth_point(gamma_fit, non_smooth_function):
    estimate = pm.zvcv(*gamma_fit, {"a": lambda x: pt.sin(3 * x[0])})
    derived = estimate.apply(lambda a: non_smooth_function(a - estimate.mean["a"].item()))
    assert np.isinf(derived.mcse["fn"])
    assert "not smooth" in str(derived)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: pt.log(-x), "NaN"), (lambda y: y, "not a variable"), (3, "takes a function")],
)
def test_apply_rejects_invalid_functions(gamma_fit, function, message):
    with pytest.raises(SteinError, match=message):
        pm.zvcv(*gamma_fit).apply(function)


@pytest.fixture
def poisson_fit(rng):
    """Return idata, the model, and its exact (negative binomial) posterior predictive."""
    y = np.array([2, 5, 11])
    with pm.Model(coords={"site": list("abc")}) as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, dims="site"), observed=y, dims="site")
    return (
        make_idata({"rate": rng.gamma(y + 2, 0.5, (4000, 3))}, model),
        model,
        stats.nbinom(y + 2, 2 / 3),
    )


@pytest.mark.parametrize(
    ("function", "compute_expected"),
    [
        (lambda y: y, lambda dist: dist.mean()),
        (lambda y: y > 4, lambda dist: dist.sf(4)),
        (lambda y: 4 <= y, lambda dist: dist.sf(3)),  # noqa: SIM300
        (lambda y: y < np.array([1, 2.5, 6]), lambda dist: dist.cdf([0, 2, 5])),
        (lambda y: pt.neq(y, 3), lambda dist: 1 - dist.pmf(3)),
        (lambda y: (y[1] > 1) & (y[1] <= 4), lambda dist: (dist.cdf(4) - dist.cdf(1))[1]),
        (lambda y: (y < 2) | (y > 4), lambda dist: dist.cdf(1) + dist.sf(4)),
        (
            lambda y: (y[:2, None] > np.arange(3)).mean(0),
            lambda dist: dist.sf(np.arange(3)[:, None])[:, :2].mean(1),
        ),
        (
            lambda y: 2 * y.mean() - y[0] + (~(y > 3)).sum(),
            lambda dist: 2 * dist.mean().mean() - dist.mean()[0] + dist.cdf(3).sum(),
        ),
        (lambda y, rate: pt.where(y[0] > 2, 10, 0 * rate[0]), lambda dist: 10 * dist.sf(2)[0]),
        (
            lambda y: pt.stack([y[0], y @ np.ones(3)]),
            lambda dist: [dist.mean()[0], dist.mean().sum()],
        ),
    ],
)
def test_predictive_means_match_exact_values_without_simulation(
    poisson_fit, function, compute_expected
):
    idata, model, predictive = poisson_fit
    assert_variance_reduction(pm.zvcv(idata, model, function), compute_expected(predictive), 20)


def test_prediction_keeps_labels_and_censored_point_mass(poisson_fit, rng):
    assert pm.zvcv(*poisson_fit[:2], lambda y: y > 4).mean["fn"]["site"].values.tolist() == list(
        "abc"
    )
    with pm.Model() as model:
        y = pm.Censored("y", pm.Normal.dist(pm.Normal("mu")), None, 1, observed=0.0)
    idata = make_idata({"mu": rng.normal(0, 0.5**0.5, 4000)})
    assert_variance_reduction(pm.zvcv(idata, model, y >= 1), stats.norm(0, 1.5**0.5).sf(1), 20)
    predictive = stats.norm(0, 1.5**0.5)
    assert_variance_reduction(
        pm.zvcv(idata, model, y), predictive.expect(ub=1) + predictive.sf(1), 20
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y**2,
        lambda y: y * y,
        lambda y: y.max(),
        lambda y: y.sum() > 10,
        lambda y: y[0] > y[1],
        lambda y: (y[0] > 1) & (y[1] > 1),
        lambda y, rate: rate[y[0] % 3],
        lambda y: 1 / (y + 1),
    ],
)
def test_unsupported_functions_of_prediction_are_rejected(poisson_fit, function):
    with pytest.raises(SteinError, match="sample_posterior_predictive"):
        pm.zvcv(*poisson_fit[:2], function)


def test_predictive_probability_uses_logcdf_derived_by_pymc(rng):
    with pm.Model() as model:
        y = pm.LogitNormal("y", pm.Normal("mu"), 1, observed=0.5)
    idata = make_idata({"mu": rng.normal(0, 0.5**0.5, 4000)})
    assert_variance_reduction(
        pm.zvcv(idata, model, y < 0.7), stats.norm(0, 1.5**0.5).cdf(special.logit(0.7)), 20
    )
