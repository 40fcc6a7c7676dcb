"""``summary``, ``correlation`` and ``plot_marginals`` against exact marginal distributions."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import pymc_stein
from pymc_stein import SteinError, correlation, summary
from tests.support.generated_pairs import FAMILIES, ModelQuantityPairs
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    get_groups,
    make_container,
    make_dataset,
    make_idata,
)

ETI_OPTIONS = {"ci_prob": 0.9, "ci_kind": "eti"}
MCSE_SUFFIXES = {"mean": "mean", "sd": "sd", "median": "median", "eti90_lb": "lb", "eti90_ub": "ub"}


def compute_exact_statistics(distribution):
    return [distribution.mean(), distribution.std(), *distribution.ppf([0.5, 0.05, 0.95])]


def get_estimates_and_mcse(row):
    return row[list(MCSE_SUFFIXES)].values, row[
        [f"mcse_{name}" for name in MCSE_SUFFIXES.values()]
    ].values


def assert_accurate(row, distribution, min_variance_reduction):
    """Assert that ``row`` is within 4 MCSEs of the exact values, with reduced quantile variance."""
    values, mcse = get_estimates_and_mcse(row)
    assert (np.abs(values - compute_exact_statistics(distribution)) <= 4 * mcse + 1e-9).all()
    levels = np.array([0.5, 0.05, 0.95])
    plain_mcse = np.sqrt(levels * (1 - levels) / 4000) / distribution.pdf(distribution.ppf(levels))
    assert (mcse[2:] ** 2 * min_variance_reduction < plain_mcse**2).all()


@pytest.fixture
def gamma_fit(rng):
    with pm.Model() as model:
        rate = pm.Gamma("rate", [3, 5, 8], 1)
        pm.Deterministic("fraction", rate[0] / rate.sum())
    draws = rng.gamma([3, 5, 8], size=(4000, 3))
    return make_idata({"rate": draws, "fraction": draws[:, 0] / draws.sum(axis=1)}), model


def test_summary_is_accurate_for_variables_deterministics_and_functions(gamma_fit):
    before = copy_groups(gamma_fit[0])
    functions = {"total": lambda rate: rate.sum()}
    table = summary(*gamma_fit, functions, var_names=["rate", "fraction"], **ETI_OPTIONS)
    assert_same_groups(gamma_fit[0], before)
    assert_accurate(table.loc["rate[1]"], stats.gamma(5), 100)
    assert_accurate(table.loc["fraction"], stats.beta(3, 13), 50)
    assert_accurate(table.loc["total"], stats.gamma(16), 100)


def test_summary_is_accurate_with_stored_scores_and_no_model(gamma_fit):
    idata, model = gamma_fit
    pymc_stein.compute_scores(idata, model)
    total = idata.posterior["rate"].sum("rate_dim_0")
    table = summary(idata, fn={"total": total}, var_names="fraction", **ETI_OPTIONS)
    assert_accurate(table.loc["fraction"], stats.beta(3, 13), 20)
    assert_accurate(table.loc["total"], stats.gamma(16), 20)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from(list(FAMILIES)), st.sampled_from([100, 1000]))
def test_generated_marginals_are_covered_with_ordered_quantiles(seed, family, draw_count):
    rng = np.random.default_rng(seed)
    pairs = ModelQuantityPairs.from_rng(rng, family)
    idata = pairs.sample_idata(4, draw_count, rng)
    levels = [0.02, 0.499, 0.501, 0.7]
    row = summary(idata, pairs.model, var_names="x0", quantiles=levels, **ETI_OPTIONS).iloc[0]
    values, mcse = get_estimates_and_mcse(row)
    distribution = pairs.distributions["x0"]
    assert (np.abs(values - compute_exact_statistics(distribution)) <= 6 * mcse + 1e-9).all()
    ordered = row[["q2", "eti90_lb", "q49.9", "median", "q50.1", "q70", "eti90_ub"]].values
    low, high = distribution.support()
    assert (np.diff([low, *ordered, high]) >= 0).all()


@pytest.mark.parametrize(("shape", "min_variance_reduction"), [(1, 0), (3, 4), (20, 20)])
def test_hdi_matches_exact_shortest_interval(rng, shape, min_variance_reduction):
    with pm.Model() as model:
        pm.Gamma("x", shape, 1)
    ppf = stats.gamma(shape).ppf
    lower_tail = optimize.fminbound(lambda tail: ppf(tail + 0.94) - ppf(tail), 0, 0.06, xtol=1e-10)
    table = summary(
        make_idata({"x": rng.gamma(shape, size=4000)}), model, ci_prob=0.94, ci_kind="hdi"
    )
    bounds = table[["hdi94_lb", "hdi94_ub"]].values[0]
    mcse = table[["mcse_lb", "mcse_ub"]].values[0]
    assert (np.abs(bounds - ppf([lower_tail, lower_tail + 0.94])) < 3 * mcse).all()
    assert bounds[0] > 0
    assert (mcse**2 * min_variance_reduction < 0.05**2 * shape).all()


def test_summary_columns_and_defaults_match_arviz(idata, model):
    table = summary(idata, model, var_names="~mu")
    arviz_table = az.summary(idata, var_names=["~mu"])
    assert list(table.index) == list(arviz_table.index)
    assert table.columns[3][:5] in {"eti89", "hdi94"} & {
        label.replace("_3%", "94")[:5] for label in arviz_table
    }
    names = ["beta", "sigma"]
    for column, expected in (("ess_bulk", az.ess(idata)), ("r_hat", az.rhat(idata))):
        np.testing.assert_allclose(
            table[column], np.hstack([expected[name].values for name in names]), rtol=1e-6
        )
    assert summary(idata, model, var_names="sigma", round_to=2).iloc[0, 0] == round(
        table.iloc[2, 0], 2
    )


@pytest.mark.parametrize("kind", ["eti", "hdi"])
def test_summary_respects_support_of_discrete_constant_and_point_mass_quantities(rng, kind):
    with pm.Model() as model:
        k = pm.Poisson("k", 4)
        x = pm.Normal("x")
    idata = make_idata({"k": rng.poisson(4, 4000), "x": rng.normal(size=4000)})
    functions = {"one": 0 * x + 1.5, "kinked": pm.math.maximum(x - 0.5, 0), "never": x > 9}
    table = summary(idata, model, functions, var_names=k.name, ci_prob=0.8, ci_kind=kind)
    assert "The gradient of 'k' is not used: it is discrete." in table.attrs["report"]
    assert table.loc["k", ["median", "mcse_median"]].tolist() == [4, 0]
    assert (table.loc["k"].iloc[3:5] % 1 == 0).all()
    assert table.loc["k", "ess_bulk"] == pytest.approx(float(az.ess(idata)["k"]), rel=1e-6)
    assert table.loc["one"].iloc[:10].tolist() == [1.5, 0, 1.5, 1.5, 1.5, 0, 0, 0, 0, 0]
    assert table.loc["kinked"].iloc[2:4].tolist() == [0, 0]
    assert table.loc["never", "mcse_sd"] > 0 == table.loc["never", "sd"]


def test_summary_without_scores_gives_plain_estimates(rng):
    with pm.Model() as model:
        pm.Poisson("k", 400)
    row = summary(make_idata({"k": rng.poisson(400, 4000)}), model, **ETI_OPTIONS).iloc[0]
    values, mcse = get_estimates_and_mcse(row)
    assert (np.abs(values - compute_exact_statistics(stats.poisson(400))) <= 4 * mcse).all()


def test_mcse_is_infinite_for_infinite_variance_and_extreme_quantile(rng):
    with pm.Model() as model:
        pm.Cauchy("x", 0, 1)
    row = summary(
        make_idata({"x": rng.standard_cauchy(4000)}), model, quantiles=[1e-5], **ETI_OPTIONS
    ).iloc[0]
    assert np.isinf(row[["mcse_mean", "mcse_sd", "mcse_q0.001"]]).all()
    assert abs(row["eti90_ub"] - stats.cauchy.ppf(0.95)) < 4 * row["mcse_ub"] < 0.9


def test_quantiles_drop_burn_in_and_reweight_stuck_chains(rng):
    with pm.Model() as model:
        pm.NormalMixture("x", [0.2, 0.8], [-6, 6], 1)
    x = rng.normal([[-6], [-6], [6], [6]], size=(4, 1000))
    x[:, :100] += np.sign(x[:, :1]) * np.linspace(20, 0, 100)
    values, mcse = get_estimates_and_mcse(
        summary(make_idata({"x": x.ravel()}), model, **ETI_OPTIONS).iloc[0]
    )
    quantiles = stats.norm.ppf([0.3 / 0.8, 0.25, 0.75 / 0.8], [6, -6, 6])
    assert (np.abs(values - [3.6, 24.04**0.5, *quantiles]) < 4 * mcse).all()
    assert (mcse < 0.2).all()


def test_summary_reports_no_variance_reduction_after_divergence(gamma_fit):
    idata, model = gamma_fit
    sample_stats = make_dataset({"diverging": np.arange(4000) == 7})
    diverged = make_container(**get_groups(idata), sample_stats=sample_stats)
    mcse = get_estimates_and_mcse(
        summary(diverged, model, var_names="rate", **ETI_OPTIONS).iloc[0]
    )[1]
    assert (mcse > 0.01).all()


def test_summary_is_invariant_to_dim_order_and_dtype(gamma_fit):
    idata, model = gamma_fit
    posterior = get_groups(idata)["posterior"].transpose().astype("float32")
    actual, expected = (
        summary(container, model, **ETI_OPTIONS)
        for container in (make_container(posterior=posterior), idata)
    )
    np.testing.assert_allclose(
        actual[list(MCSE_SUFFIXES)], expected[list(MCSE_SUFFIXES)], rtol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ci_prob": 94}, "not a probability"),
        ({"quantiles": [0.5, 1]}, "not a probability"),
        ({"quantiles": "0.5"}, "not a probability"),
        ({"quantiles": np.linspace(0.1, 0.9, 500)}, "at most 200"),
        ({"kind": "all"}, "unknown"),
        ({"ci_kind": "hpd"}, "unknown"),
        ({"round_to": "2g"}, "number of decimals"),
        ({"kind": "compare", "quantiles": [0.5]}, "Leave out"),
        ({"fn": lambda y: y}, "standard deviation or quantiles of a prediction"),
    ],
)
def test_summary_rejects_invalid_options(idata, model, options, message):
    with pytest.raises(SteinError, match=message):
        summary(idata, model, **options)


def test_correlation_matches_exact_dirichlet_values(rng):
    concentration = np.array([3.0, 5, 12])
    with pm.Model() as model:
        simplex = pm.Dirichlet("share", concentration)
    idata = make_idata({"share": rng.dirichlet(concentration, 4000)})
    estimate = correlation(idata, model, {"one": 0 * simplex[0]}, var_names="share")
    mean, mcse = (
        dataset["correlation"].values[1:, 1:] for dataset in (estimate.mean, estimate.mcse)
    )
    odds = np.sqrt(concentration / (20 - concentration))
    assert (np.abs(mean - np.where(np.eye(3), 1, -np.outer(odds, odds))) <= 4 * mcse).all()
    assert (mcse <= estimate.plain_mcse["correlation"].values[1:, 1:] / 15).all()
    assert np.isnan(estimate.mean["correlation"].sel(row="one")).all()
    assert "correlation[share[0], share[1]]" in str(estimate)


def test_correlation_rejects_too_many_elements(rng):
    with pytest.raises(SteinError, match="limit of 500"):
        correlation(make_idata({"x": rng.normal(size=(40, 501))}))


@pytest.mark.parametrize("kind", ["density", "cdf"])
def test_plotted_marginals_match_exact_distribution(gamma_fit, kind):
    collection = pymc_stein.plot_marginals(
        *gamma_fit, var_names="fraction", kind=kind, backend="none"
    )
    left, right, estimate, mcse, plain = (
        collection.data["fraction"].transpose("chain", "draw").values
    )
    cdf = stats.beta(3, 13).cdf
    expected = cdf(right) if kind == "cdf" else (cdf(right) - cdf(left)) / (right - left)
    assert (np.abs(estimate - expected) < 4 * mcse).all()
    assert 20 * np.mean((estimate - expected) ** 2) < np.mean((plain - expected) ** 2)
    assert {"draws", "band", "estimate"} <= set(collection.viz.children)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
def test_plot_marginals_supports_each_backend(idata, model, backend):
    functions = {"count": lambda beta: (beta > 0).sum()}
    options = {"var_names": "beta", "coords": {"predictor": "age"}, "backend": backend}
    collection = pymc_stein.plot_marginals(idata, model, functions, **options)
    assert set(collection.viz["estimate"].data_vars) == {"count", "beta"}


@pytest.mark.parametrize("ci_kind", ["eti", "hdi"])
def test_heavy_tail_does_not_corrupt_other_quantiles(ci_kind):
    with pm.Model() as model:
        ratio = (pm.Normal("a", shape=12) + 1.5) / pm.Exponential("b", 1, shape=12) ** 2
    for seed in range(3):
        rng = np.random.default_rng(seed)
        a = rng.normal(size=(400, 12))
        b = rng.exponential(size=(400, 12))
        table = pymc_stein.summary(
            make_idata({"a": a, "b": b}), model, ratio, ci_kind=ci_kind, ci_prob=0.94
        )
        assert table.filter(regex="median|_[lu]b").notna().all(axis=None)
        low, high = np.quantile((a + 1.5) / b**2, [0.35, 0.65], axis=0)
        assert table["median"].between(low, high).all()
        assert (table[f"{ci_kind}94_lb"] < low).all()
