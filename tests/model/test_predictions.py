"""Conditional means of new observations match PyMC's forward simulation."""

import operator
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor import sparse
from scipy import stats
from scipy.sparse import csr_matrix

from pymc_stein import SteinError
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.model.quantities import conditionals
from pymc_stein.model.quantities.fn import QuantityEvaluator
from tests.support.helpers import make_dataset, make_idata

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

SAMPLE_COUNT = 5000
OFFSETS = np.array([0.0, 0.3, 0.9])
THETA_DRAWS = np.array([0.8, 1.5])

# Each function maps a positive vector to a distribution and its parameters.
LIKELIHOODS = {
    "normal": lambda m: (pm.Normal, {"mu": m, "sigma": 2}),
    "poisson": lambda m: (pm.Poisson, {"mu": m}),
    "ex-gaussian": lambda m: (pm.ExGaussian, {"mu": m, "sigma": 0.5, "nu": 3}),
    "wald": lambda m: (pm.Wald, {"mu": m, "lam": 5, "alpha": 0.8}),
    "normal mixture": lambda m: (
        pm.NormalMixture,
        {"w": [0.3, 0.7], "mu": m[:, None] * np.array([1, 40]), "sigma": 0.5},
    ),
    "censored": lambda m: (pm.Censored, {"dist": pm.Normal.dist(m), "lower": 1, "upper": 2}),
}
SLOW_LIKELIHOODS = {
    "skew t": lambda m: (pm.SkewStudentT, {"a": 6, "b": 3, "mu": m, "sigma": 3}),
    "rice": lambda m: (pm.Rice, {"nu": m, "sigma": 2}),
    "gamma": lambda m: (pm.Gamma, {"alpha": m / 2, "beta": 0.5}),
    "beta": lambda m: (pm.Beta, {"alpha": m, "beta": 0.7}),
    "skew normal": lambda m: (pm.SkewNormal, {"mu": m, "sigma": 1, "alpha": 4}),
    "asymmetric laplace": lambda m: (pm.AsymmetricLaplace, {"mu": m, "b": 1, "kappa": 2}),
    "truncated": lambda m: (pm.TruncatedNormal, {"mu": m, "sigma": 1, "lower": 0.5, "upper": 3}),
    "von mises": lambda m: (pm.VonMises, {"mu": m, "kappa": 1}),
    "von mises mixture": lambda m: (
        pm.Mixture,
        {"w": [0.5, 0.5], "comp_dists": [pm.VonMises.dist(m, 1), pm.VonMises.dist(-m / 2, 3)]},
    ),
    "negative binomial": lambda m: (pm.NegativeBinomial, {"mu": 3 * m, "alpha": 1}),
    "zero-inflated": lambda m: (pm.ZeroInflatedPoisson, {"psi": 0.6, "mu": m}),
    "hurdle": lambda m: (pm.HurdleGamma, {"psi": 0.6, "alpha": 2 * m, "beta": 1}),
    "ordinal": lambda m: (pm.OrderedLogistic, {"eta": m, "cutpoints": np.array([0.0, 1, 2])}),
    "censored count": lambda m: (
        pm.Censored,
        {"dist": pm.Poisson.dist(m), "lower": None, "upper": 2},
    ),
}
ALL_LIKELIHOODS = LIKELIHOODS | SLOW_LIKELIHOODS

# Each pair is the same comparison for arrays and for graphs.
COMPARISONS = [
    (operator.lt, pt.lt),
    (operator.le, pt.le),
    (operator.gt, pt.gt),
    (operator.ge, pt.ge),
    (operator.eq, pt.eq),
    (operator.ne, pt.neq),
]
CONNECTIVES = [operator.and_, operator.or_, operator.xor, operator.add, operator.mul]
EVENTS = st.recursive(
    st.tuples(st.sampled_from(COMPARISONS), st.sampled_from([0, 1, 1.5, 2]), st.booleans()).map(
        lambda leaf: ("compare", *leaf)
    ),
    lambda events: st.one_of(
        st.tuples(st.just(operator.invert), events),
        st.tuples(st.sampled_from(CONNECTIVES), events, events),
    ),
    max_leaves=3,
)


def apply_event(event, y):
    """Apply a generated expression tree to an array or a graph."""
    function, *arguments = event
    if function != "compare":
        return function(*(apply_event(argument, y) for argument in arguments))
    (compare_arrays, compare_graphs), bound, is_reversed = arguments
    compare = compare_arrays if isinstance(y, np.ndarray) else compare_graphs
    return compare(bound, y) if is_reversed else compare(y, bound)


@cache
def build_model(name, has_missing_value=False):
    with pm.Model() as model:
        family, parameters = ALL_LIKELIHOODS[name](pm.HalfNormal("theta") + OFFSETS)
        data = np.ma.masked_array([1, 1, 1], [0, 1, 0]) if has_missing_value else np.ones(3)
        family("y", observed=data, **parameters)
    return model


@cache
@set_graph_flags()
def simulate_observations(name):
    """Return new observations at each of THETA_DRAWS, as (draw, sample, element)."""
    locations = np.tile(THETA_DRAWS[:, None] + OFFSETS, (1, SAMPLE_COUNT)).ravel()
    family, parameters = ALL_LIKELIHOODS[name](locations)
    samples = pm.draw(family.dist(**parameters), random_seed=0, mode="FAST_COMPILE")
    return samples.reshape(len(THETA_DRAWS), SAMPLE_COUNT, -1)


def compute_means(model, functions, **draws):
    """Return each function's conditional mean, as (draw, ...)."""
    posterior = make_dataset({"theta": THETA_DRAWS, **draws}, model, chains=1)
    means = QuantityEvaluator(model, posterior).evaluate_functions(functions)
    return {name: mean.values[0] for name, mean in means.items()}


def assert_matches_samples(actual, samples):
    error = samples.std(axis=1) / np.sqrt(SAMPLE_COUNT) + 1 / SAMPLE_COUNT
    assert actual.shape == error.shape
    np.testing.assert_array_less(np.abs(actual - samples.mean(axis=1)), 5 * error)


@pytest.mark.parametrize(
    "name", [*LIKELIHOODS, *(pytest.param(k, marks=pytest.mark.slow) for k in SLOW_LIKELIHOODS)]
)
def test_mean_and_cdf_match_forward_simulation(name, caplog):
    caplog.set_level("DEBUG", conditionals.__name__)
    functions = {"mean": lambda y: y, "tail": lambda y: y > 1}
    actual = compute_means(build_model(name), functions)
    for key, function in functions.items():
        assert_matches_samples(actual[key], function(simulate_observations(name)))
    assert "cannot be checked" not in caplog.text


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["poisson", "censored", "normal mixture"]),
    EVENTS,
    st.sampled_from([np.s_[..., :], np.s_[..., 1], np.s_[..., [2, 0, 0]]]),
)
def test_generated_event_matches_forward_simulation(name, event, index):
    function = {"event": lambda y: 3 * apply_event(event, y[index]) - y[index] / 10}
    actual = compute_means(build_model(name), function)
    assert_matches_samples(actual["event"], function["event"](simulate_observations(name)))


@pytest.mark.parametrize("connective", CONNECTIVES)
def test_inequality_combined_with_comparison_matches_exact_sum(connective):
    function = {"event": lambda y: connective(pt.neq(y[0], 0), y[0] < 3)}
    counts = np.arange(40)[:, None]
    expected = connective(counts != 0, counts < 3) * stats.poisson(THETA_DRAWS).pmf(counts)
    actual = compute_means(build_model("poisson"), function)["event"]
    np.testing.assert_allclose(actual, expected.sum(axis=0))


@pytest.mark.parametrize("name", ["poisson", "censored"])
def test_missing_value_does_not_change_predictions(name):
    functions = {"mean": lambda y: y, "tail": lambda y: y[1:] > 1}
    model = build_model(name, has_missing_value=True)
    actual = compute_means(model, functions, y_unobserved=np.ones((2, 1)))
    for key, expected in compute_means(build_model(name), functions).items():
        np.testing.assert_allclose(actual[key], expected)


def test_identically_distributed_observations_share_one_integral():
    with pm.Model() as model:
        base = pm.Exponential.dist(pm.HalfNormal("theta"))
        pm.Censored("y", base, None, 2, observed=np.ones(10_000))
    actual = compute_means(model, {"mean": lambda y: y})["mean"]
    expected = -np.expm1(-2 * THETA_DRAWS) / THETA_DRAWS
    np.testing.assert_allclose(actual, np.tile(expected[:, None], 10_000), rtol=1e-6)


def test_wrong_formula_is_replaced_by_quadrature(monkeypatch):
    monkeypatch.setattr(conditionals.pm, "logcdf", lambda rv, value, **_: -0.5 + 0 * value)
    actual = compute_means(build_model("normal"), {"tail": lambda y: y > 1})["tail"]
    expected = stats.norm(THETA_DRAWS[:, None] + OFFSETS, 2).sf(1)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(
    "build_likelihood",
    [
        lambda theta: pm.Cauchy("y", theta, 1, observed=0.0),
        lambda theta: pm.CustomDist("y", theta, logp=lambda y, m: -((y - m) ** 2), observed=0.0),
    ],
    ids=["no mean", "not normalized"],
)
def test_undefined_mean_is_rejected(build_likelihood):
    with pm.Model() as model:
        build_likelihood(pm.HalfNormal("theta"))
    with pytest.raises(SteinError, match=r"mean of the observed 'y'.*does not converge"):
        compute_means(model, {"mean": lambda y: y})


def test_sparse_product_of_observations_is_linear():
    matrix = csr_matrix([[1.0, 0, 2], [0, -1, 0]])
    actual = compute_means(build_model("poisson"), {"product": lambda y: sparse.dot(matrix, y)})
    np.testing.assert_allclose(actual["product"], (THETA_DRAWS[:, None] + OFFSETS) @ matrix.T)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_dims_model_predictions_keep_values_and_labels(rng):
    import pymc.dims as pmd

    data = rng.normal(size=(3, 2))
    with pm.Model(coords={"site": list("abc"), "visit": [1, 2]}) as model:
        mu = pmd.Normal("mu", dims="visit")
        location = pmd.Deterministic("location", mu + pmd.Data("x", OFFSETS, dims="site"))
        observed = pmd.as_xtensor(data, dims=("site", "visit"))
        pmd.Normal("y", location, 1, observed=observed, dims=("site", "visit"))
    mean = (data - OFFSETS[:, None]).sum(axis=0) / 4
    idata = make_idata({"mu": rng.normal(mean, 0.5, (2000, 2))}, model)
    functions = {
        "identity": lambda y: y,
        "total": lambda y: y.sum("site"),
        "tail": lambda y: (y > 1).isel(visit=0),
        "band": lambda y, x: (y > x) & (y < 2),
    }
    actual = pm.zvcv(idata, model, functions).mean
    predictive = stats.norm(mean + OFFSETS[:, None], np.sqrt(1.25))
    assert actual["tail"]["site"].values.tolist() == list("abc")
    np.testing.assert_allclose(actual["identity"], predictive.mean())
    np.testing.assert_allclose(actual["total"], predictive.mean().sum(axis=0))
    np.testing.assert_allclose(actual["tail"], predictive.sf(1)[:, 0], atol=2e-3)
    band = predictive.cdf(2) - predictive.cdf(OFFSETS[:, None])
    np.testing.assert_allclose(actual["band"], band, atol=2e-3)
