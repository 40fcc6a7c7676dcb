"""The public functions accept models fitted by the Bambi package with its default settings."""

from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_stein
from pymc_stein import SteinError

bmb = pytest.importorskip("bambi")
pytestmark = pytest.mark.filterwarnings("ignore")


def simulate_data(row_count=160):
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, row_count)
    group = np.arange(row_count) % 8
    effect = rng.normal(size=8)[group] + (0.5 + 0.5 * rng.normal(size=8)[group]) * (x - 3)
    y = 2 + effect + rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "g": group.astype(str),
            "kind": rng.choice(list("abc"), row_count),
            "y": y,
            "rank": pd.cut(y, [-np.inf, 1, 2, 3, np.inf], labels=list("pqrs")),
            "choice": np.array(list("uvw"))[np.digitize(y + rng.normal(size=row_count), [1, 3])],
            "count": rng.poisson(np.exp(1 + effect / 2)) * (rng.random(row_count) < 0.7),
            "capped": np.minimum(y, 3),
            "status": np.where(y > 3, "right", "none"),
            "time": rng.uniform(1, 2, row_count),
        }
    )


def build_aliased_model(data):
    priors = {"Intercept": bmb.Prior("Gamma", alpha=4, beta=2)}
    model = bmb.Model("y ~ x + (1|g)", data, priors=priors)
    model.set_alias({"Intercept": "alpha", "x": "slope", "1|g": "u", "sigma": "noise"})
    return model


MODELS = {
    "group intercepts": lambda data: bmb.Model("y ~ x + kind + (1|g)", data),
    "group slopes": lambda data: bmb.Model("y ~ x * kind + (x + kind|g)", data, family="t"),
    "ordinal": lambda data: bmb.Model("rank ~ x + (1|g)", data, family="cumulative"),
    "categorical": lambda data: bmb.Model("choice ~ x + kind + (1|g)", data, family="categorical"),
    "censored": lambda data: bmb.Model("censored(capped, status) ~ x", data),
    "zero-inflated": lambda data: bmb.Model(
        "count ~ x + offset(log(time)) + (1|g)", data, family="zero_inflated_poisson"
    ),
    "spline": lambda data: bmb.Model("y ~ bs(x, df=4)", data),
    "hsgp": lambda data: bmb.Model("y ~ time + hsgp(x, m=6, c=2)", data),
    "distributional": lambda data: bmb.Model(
        bmb.Formula("y ~ x + (1|g)", "sigma ~ x + (1|g)"), data
    ),
    "aliases and a bounded intercept": build_aliased_model,
}


@cache
def fit_model(name):
    model = MODELS[name](simulate_data())
    options = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
    return model, model.fit(400, 400, target_accept=0.9, **options)


@pytest.fixture
def fitted_model():
    model, idata = fit_model("group intercepts")
    return model, idata.copy()


@pytest.mark.parametrize("name", MODELS)
def test_default_fit_keeps_bambi_names_and_predicts_after_thinning(name):
    model, idata = fit_model(name)
    idata = idata.copy()
    result = pm.zvcv(idata, model)
    assert "against the stored log density" in str(result.report)
    assert not result.conditioned
    table = result.summary()
    arviz_table = az.summary(idata, kind="stats", round_to=8)
    assert set(table.index) == set(arviz_table.index)
    z_scores = (table["mean"] - arviz_table["mean"].astype(float)) / table["plain_mcse"]
    assert z_scores.abs().max() < 4.5

    thinned = pm.stein_thin(idata, model, 100)
    parent = model.family.likelihood.parent
    thinned_prediction, full_prediction = (
        model.predict(source, inplace=False).posterior[parent] for source in (thinned, idata)
    )
    sample_dims = ["chain", "draw"]
    errors = (
        thinned_prediction.mean(sample_dims) - full_prediction.mean(sample_dims)
    ) / full_prediction.std(sample_dims)
    assert abs(errors).mean() < 0.08


def test_scores_match_sampled_pymc_model(fitted_model):
    model, idata = fitted_model
    scores = pymc_stein.compute_scores(idata, model).isel(chain=1, draw=7)
    pymc_model = model.backend.model
    coordinate_variables = scores["variable"].values
    names = [rv.name.removesuffix("_offset") for rv in pymc_model.free_RVs]
    point = {
        value.name: scores["position"]
        .values[coordinate_variables == name]
        .reshape(value.shape.eval({value: initial_value}))
        for name, value, initial_value in zip(
            names, pymc_model.value_vars, pymc_model.initial_point().values(), strict=True
        )
    }
    assert scores["logp"] == pytest.approx(pymc_model.compile_logp()(point))
    actual = np.concatenate(
        [scores["score"].values[coordinate_variables == name] for name in names]
    )
    np.testing.assert_allclose(actual, pymc_model.compile_dlogp()(point), rtol=1e-6, atol=1e-8)


def test_thinned_result_records_sources_and_supports_interpret(fitted_model):
    model, idata = fitted_model
    thinned = pm.stein_thin(idata, model, 50)
    sources = {dim: thinned.posterior[f"source_{dim}"] for dim in ("chain", "draw")}
    np.testing.assert_array_equal(idata.posterior["x"].sel(sources), thinned.posterior["x"][0])

    def compute_estimates(function, draws, *arguments):
        result = function(model, draws, *arguments)
        return getattr(result, "summary", result)["estimate"].to_numpy()

    conditions = {"kind": ["a"], "g": ["1"]}
    for function, arguments in (
        (bmb.interpret.predictions, [conditions]),
        (bmb.interpret.comparisons, [{"x": [2.0, 4.0]}, conditions]),
        (bmb.interpret.slopes, [{"x": 3.0}, conditions]),
    ):
        actual, expected = (
            compute_estimates(function, source, *arguments)
            for source in (pymc_stein.thinned(idata), idata)
        )
        np.testing.assert_allclose(actual, expected, atol=0.04)
    model.predict(thinned, kind="response", data=simulate_data(16))
    assert thinned.posterior_predictive["y"].shape == (1, 50, 16)


def test_other_functions_and_plots_accept_bambi_model(fitted_model):
    model, idata = fitted_model
    assert pymc_stein.stein_test(idata, model, random_seed=0).pvalue > 0.001
    assert pymc_stein.burn_in(idata, model) == 0
    assert pymc_stein.stein_weights(idata, model, 20).sum() == pytest.approx(1)
    table = pymc_stein.summary(idata, model, var_names=["Intercept", "1|g"])
    assert table.loc["Intercept", "sd"] == pytest.approx(
        idata.posterior["Intercept"].std().item(), rel=0.2
    )
    matrix = pymc_stein.correlation(idata, model, var_names=["Intercept", "x"]).mean["correlation"]
    plain_correlation = xr.corr(idata.posterior["Intercept"], idata.posterior["x"]).item()
    assert matrix[0, 1].item() == pytest.approx(plain_correlation, abs=0.15)
    pm.stein_thin(idata, model, 100)
    assert pymc_stein.ksd(idata, model, group="thinned_posterior") < 2
    for plot in (pymc_stein.plot_thinned_trace, pymc_stein.plot_marginals):
        assert "Intercept" in plot(idata, model, backend="none").data
    assert pymc_stein.plot_ksd(idata, model, [20], backend="none").data["ksd"].size == 2


def test_backend_model_expressions_match_bambi_predictions(fitted_model):
    model, idata = fitted_model
    pymc_model = model.backend.model
    fn = {"fitted": pymc_model["mu"][:5], "difference": pymc_model["1|g"][0] - pymc_model["1|g"][1]}
    result = pm.zvcv(idata, model, fn | {"origin": lambda Intercept: Intercept})
    posterior = model.predict(idata, inplace=False).posterior
    means = {
        name: posterior[name].mean(["chain", "draw"]).values for name in ("mu", "1|g", "Intercept")
    }
    np.testing.assert_allclose(result.plain_mean["fitted"], means["mu"][:5])
    np.testing.assert_allclose(result.plain_mean["difference"], means["1|g"][0] - means["1|g"][1])
    np.testing.assert_allclose(result.plain_mean["origin"], means["Intercept"])
    with pytest.raises(SteinError, match="centered predictors"):
        pm.zvcv(idata, model, 2 * pymc_model["Intercept"])


@pytest.mark.parametrize("row_count", [16, 160])
def test_fn_reads_rows_stored_by_predict(fitted_model, row_count):
    model, idata = fitted_model
    idata = model.predict(idata, data=simulate_data(row_count).assign(x=5.0), inplace=False)
    result = pm.zvcv(idata, model, {"rows": lambda mu: mu}, var_names="mu")
    expected = idata.posterior["mu"].mean(["chain", "draw"])
    assert result.plain_mean["rows"].dims == expected.dims
    np.testing.assert_allclose(result.plain_mean["rows"], expected)
    np.testing.assert_allclose(result.plain_mean["mu"], expected)


def test_unbuilt_model_is_accepted_and_not_modified(fitted_model):
    _, idata = fitted_model
    unbuilt_model = MODELS["group intercepts"](simulate_data())
    assert "stored log density" in str(pm.zvcv(idata, unbuilt_model, var_names="x").report)
    assert not unbuilt_model.built


def test_second_call_reuses_cached_density(fitted_model, monkeypatch):
    model, idata = fitted_model
    pymc_stein.burn_in(idata, model)
    monkeypatch.delattr("pymc_stein.model.density.LogDensity.__init__")
    assert pm.stein_thin(idata, model, 10, extend_inferencedata=False).posterior.sizes["draw"] == 10


def test_different_data_and_backend_model_are_rejected(fitted_model):
    model, idata = fitted_model
    with pytest.raises(SteinError, match=r"pass the bambi\.Model itself"):
        pm.zvcv(idata, model.backend.model)
    with pytest.raises(SteinError, match="not the one that the sampler stored"):
        pm.zvcv(
            idata, MODELS["group intercepts"](simulate_data().assign(x=lambda data: data.x + 1))
        )


def test_variational_draws_are_read_without_bambi_postprocessing():
    model = bmb.Model("y ~ x", simulate_data())
    draws = model.fit(inference_method="vi", n=30_000, random_seed=0, progressbar=False)
    idata = draws.sample(2000, random_seed=0)
    result = pm.zvcv(idata, model, var_names="Intercept")
    assert result.mean["Intercept"] == pytest.approx(simulate_data()["y"].mean(), abs=0.01)


def test_include_warmup_is_rejected_with_centered_predictors():
    model = bmb.Model("y ~ x", simulate_data())
    idata = model.fit(50, 50, chains=1, discard_tuned_samples=False, progressbar=False)
    with pytest.raises(SteinError, match="Leave include_warmup out"):
        pm.stein_thin(idata, model, 10, include_warmup=True)


def test_log_evidence_matches_quadrature():
    data = simulate_data(32)
    prior = bmb.Prior("Normal", mu=0, sigma=2)
    scale = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=1))
    model = bmb.Model(
        "y ~ x + (1|g)", data, priors={"Intercept": prior, "x": prior, "sigma": 1, "1|g": scale}
    )
    idata = model.fit(chains=2, cores=1, target_accept=0.95, random_seed=0, progressbar=False)
    x = (data["x"] - data["x"].mean()).to_numpy()
    groups = data["g"].to_numpy()
    is_same_group = np.equal.outer(groups, groups)
    fixed_covariance = np.eye(32) + 4 + 4 * np.outer(x, x)
    scales = np.arange(0.005, 6, 0.01)
    likelihoods = [
        stats.multivariate_normal(None, fixed_covariance + s**2 * is_same_group).pdf(data["y"])
        for s in scales
    ]
    evidence = pymc_stein.log_evidence(idata, model, random_seed=0)
    expected = np.log(likelihoods @ stats.halfnorm.pdf(scales) * 0.01)
    assert abs(evidence.value - expected) < 4 * evidence.mcse < 0.1
