"""``zvcv`` on PyMC models: the forms of ``fn``, the stored group and the printout."""

import dataclasses

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_stein
from tests.support.helpers import assert_same_groups, copy_groups, get_groups, make_idata
from tests.support.model_table import CASES

STATISTICS = ["mean", "mcse", "plain_mean", "plain_mcse", "variance_reduction"]


@pytest.fixture
def gaussian_fit(rng):
    with pm.Model(coords={"site": ["<b>north</b>", "south"]}) as model:
        pm.Deterministic("total", pm.Normal("mu", [1, 3], 2, dims="site").sum())
    mu = rng.normal([1, 3], 2, (2000, 2))
    return make_idata({"mu": mu, "total": mu.sum(axis=1)}, model), model


def test_zvcv_is_exact_for_every_form_of_fn(gaussian_fit):
    idata, model = gaussian_fit
    forms = {
        "expression": model["mu"] ** 2,
        "function": lambda mu, power=2: mu**power,
        "array": idata.posterior["mu"].transpose("site", "draw", "chain") ** 2,
    }
    joint_means = pm.zvcv(idata, model, forms).mean
    for name, form in forms.items():
        for mean in (joint_means[name], pm.zvcv(idata, model, form).mean["fn"]):
            np.testing.assert_allclose(mean, [5, 13], atol=1e-9)
            assert list(mean["site"]) == list(model.coords["site"])


def test_fn_supports_any_shape_and_deterministics(gaussian_fit):
    idata, model = gaussian_fit
    fn = {
        "outer": lambda mu: mu[:, None] * mu,
        "pair": lambda total, mu: [total, mu[0]],
        "two": lambda: 2,
    }
    mean = pm.zvcv(idata, model, fn, var_names="total").mean
    assert list(mean) == ["outer", "pair", "two", "total"]
    np.testing.assert_allclose(mean["outer"], [[5, 3], [3, 13]])
    np.testing.assert_allclose(mean["pair"], [4, 1])
    assert mean["two"] == 2


def test_zvcv_estimates_and_stores_every_variable_by_default(idata, model):
    before = copy_groups(idata)
    standalone = pm.zvcv(idata, model, extend_inferencedata=False)
    assert_same_groups(idata, before)
    with model:
        estimate = pm.zvcv(idata)
    group = get_groups(idata)["zvcv"]
    assert_same_groups(idata, before | {"zvcv": group})
    assert list(group["statistic"]) == STATISTICS
    for name in STATISTICS:
        xr.testing.assert_equal(group.sel(statistic=name, drop=True), getattr(estimate, name))
        xr.testing.assert_identical(getattr(standalone, name), getattr(estimate, name))
    posterior = before["posterior"]
    xr.testing.assert_allclose(estimate.plain_mean, posterior.mean(["chain", "draw"]))
    np.testing.assert_allclose(estimate.plain_mcse["mu"], az.mcse(posterior)["mu"], rtol=0.01)
    xr.testing.assert_allclose(
        estimate.variance_reduction, (estimate.plain_mcse / estimate.mcse) ** 2
    )
    assert (estimate.variance_reduction["beta"] > 1000).all()
    assert (abs(estimate.mean - estimate.plain_mean) < 4 * estimate.plain_mcse).to_dataarray().all()


def test_include_warmup_keeps_plain_mean_and_gives_consistent_estimate(idata, model):
    without_warmup = pm.zvcv(idata, model, var_names=["~mu"])
    with_warmup = pm.zvcv(idata, model, var_names=["~mu"], include_warmup=True)
    assert set(with_warmup.mean) == {"beta", "sigma"}
    xr.testing.assert_identical(with_warmup.plain_mean, without_warmup.plain_mean)
    z_scores = abs(with_warmup.mean - without_warmup.mean) / np.hypot(
        with_warmup.mcse, without_warmup.mcse
    )
    assert (z_scores < 4).to_dataarray().all()


def test_printout_and_summary_label_each_element(gaussian_fit):
    estimate = pm.zvcv(*gaussian_fit, {"<i>": lambda total: pm.math.sin(total)}, var_names="mu")
    table = estimate.summary()
    assert list(table) == STATISTICS
    assert list(table.index) == ["<i>", "mu[<b>north</b>]", "mu[south]"]
    assert table.loc["mu[south]", "mean"] == pytest.approx(3)
    lines = str(estimate).splitlines()
    assert "4 × 500 draws" in lines[0]
    assert lines[5].split()[:1] == ["mu[south]"]
    assert float(lines[5].split()[1]) == pytest.approx(3)
    assert lines[-1] == "No problems found."
    html = estimate._repr_html_()
    assert "&lt;b&gt;north" in html
    assert "<b>" not in html
    assert "<i>" not in html
    with pytest.raises(dataclasses.FrozenInstanceError):
        estimate.mean = None


def test_printout_lists_conditioned_variables_with_reasons(rng):
    with pm.Model() as model:
        pm.Bernoulli("<z>", 0.5)
        pm.Potential("boundary", pm.math.switch(pm.Normal("x", shape=30)[0] > 0, 0, -np.inf))
    x = rng.normal(size=(2000, 30))
    x[:, 0] = abs(x[:, 0])
    estimate = pm.zvcv(make_idata({"<z>": rng.integers(2, size=2000), "x": x}), model)
    xr.testing.assert_identical(estimate.mean, estimate.plain_mean)
    assert "11 more rows" in str(estimate)
    assert "The gradient of '<z>' is not used: it is discrete." in str(estimate)
    assert (
        "The gradient of 'x' is not used: the density has a hard boundary or a jump along it."
        in str(estimate)
    )
    assert "<z>" not in estimate._repr_html_()


def test_stored_scores_need_no_model(gaussian_fit):
    idata, model = gaussian_fit
    pymc_stein.compute_scores(idata, model)
    mean = pm.zvcv(idata, fn={"square": lambda mu: mu**2, "sum": lambda total: total}).mean
    np.testing.assert_allclose(mean["square"].sel(site="south"), 13)
    np.testing.assert_allclose(mean["sum"], 4)


def test_stored_scores_allow_predictions_on_new_data(idata, model):
    pymc_stein.compute_scores(idata, model)
    beta = pm.zvcv(idata, var_names="beta").mean["beta"].values
    new_x = np.array([[2.0, 0], [1, 1]])
    with model:
        pm.set_data({"x": new_x, "y_data": [0.0, 0.0]}, coords={"row": [100, 101]})
        mean = pm.zvcv(idata, fn={"new": lambda mu: mu}, var_names="mu").mean
    np.testing.assert_allclose(mean["new"].sel(row=[100, 101]), new_x @ beta, atol=1e-3)
    assert mean["mu"].shape == (30,)


def test_fn_supports_imputed_variable(rng):
    model, sample_draws = CASES["imputation"].build_model()
    fn = {"predicted": lambda y: y, "imputed": lambda y_unobserved: y_unobserved}
    mean = pm.zvcv(make_idata(sample_draws(1000, rng)), model, fn).mean
    np.testing.assert_allclose(mean["predicted"], [0.4, 0.4, 0.4])
    np.testing.assert_allclose(mean["imputed"], [0.4])


def test_non_finite_gradient_does_not_bias_estimates(rng):
    with pm.Model() as model:
        pm.Normal("smooth", 1)
        x = pm.Normal("x")
        pm.Potential("cusp", -1e-9 * pm.math.sqrt(abs(x)))
    draws = {"smooth": rng.normal(1, 1, 2000), "x": rng.normal(size=2000)}
    draws["x"][::200] = 0
    estimate = pm.zvcv(make_idata(draws), model)
    assert estimate.conditioned == {"x": "its gradient is not finite at some draws"}
    assert abs(estimate.mean["x"]) < 3 * estimate.mcse["x"]
    assert abs(estimate.mean["smooth"] - 1) < 1e-9


def test_chains_stuck_in_two_modes_are_weighted_by_mass(rng):
    model, _ = CASES["two_modes"].build_model()
    idata = make_idata({"x": rng.normal(np.repeat([-4, 4], 2000))})
    estimate = pm.zvcv(idata, model, lambda x: x < 0)
    assert abs(estimate.mean["fn"] - 0.2) < 3 * estimate.mcse["fn"] < 0.03
    assert "stuck in different modes" in str(estimate)
    assert abs((pm.stein_thin(idata, model, 100).posterior["x"] < 0).mean() - 0.2) < 0.03


@pytest.mark.parametrize(
    "name",
    [
        "f",
        "1|group_sigma",
        "draw_",
        "row",
        "variable",
        "values",
        "source_draw",
        "source_chain",
        "coordinate",
    ],
)
def test_zvcv_and_stein_thin_accept_any_variable_name(rng, name):
    with pm.Model() as model:
        pm.Normal(name, 1)
    idata = make_idata({name: rng.normal(1, 1, 400)})
    assert abs(pm.zvcv(idata, model, model[name] ** 2, var_names=name).mean["fn"] - 2) < 1e-9
    assert abs(pm.stein_thin(idata, model, 20).posterior[name].mean() - 1) < 0.02


def test_constant_variable_is_returned_unchanged_and_reported(rng):
    with pm.Model() as model:
        pm.Normal("varying", pm.Normal("stuck"))
    idata = make_idata({"stuck": np.full(2000, 0.3), "varying": rng.normal(0.3, 1, 2000)})
    estimate = pm.zvcv(idata, model)
    assert estimate.mean["stuck"] == 0.3
    assert abs(estimate.mean["varying"] - 0.3) < 1e-9
    assert "The gradient of 'stuck' is not used: it never moved" in str(estimate)
    assert abs(pm.stein_thin(idata, model, 50).posterior["varying"].mean() - 0.3) < 0.01


def test_printout_counts_divergences(idata, model):
    idata.sample_stats["diverging"].values[:] = np.arange(400) < 3
    assert "6 divergences" in str(pm.zvcv(idata, model))


def test_posterior_predictive_sampling_does_not_change_estimates(idata, model):
    before = pm.zvcv(idata, model, var_names="beta")
    pm.sample_posterior_predictive(idata.isel(draw=slice(2)), model, progressbar=False)
    after = pm.zvcv(idata, model, var_names="beta")
    assert not after.conditioned
    np.testing.assert_array_equal(after.mean["beta"], before.mean["beta"])
