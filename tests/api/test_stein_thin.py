"""``stein_thin``, the use of its result in PyMC and ArviZ, and ``ksd``."""

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib.text import Text

import pymc_stein
from pymc_stein import SteinError
from tests.support.helpers import assert_same_groups, copy_groups, get_groups, make_idata

matplotlib.use("agg")


def test_result_contains_thinned_draws_of_every_group(idata, model):
    with model:
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, progressbar=False)
        pm.compute_log_likelihood(idata, progressbar=False)
        before = copy_groups(idata)
        thinned = pm.stein_thin(idata, draws=50)
    assert type(thinned) is type(idata)
    thinned_groups = get_groups(thinned)
    sampled_groups = ["posterior", "sample_stats", "posterior_predictive"]
    assert thinned_groups.keys() == {*sampled_groups, "observed_data", "constant_data"}
    source = {
        dim: thinned_groups["posterior"][f"source_{dim}"].variable for dim in ("chain", "draw")
    }
    for name in sampled_groups:
        assert (thinned_groups[name].sizes["chain"], thinned_groups[name].sizes["draw"]) == (1, 50)
        for variable, values in before[name].items():
            assert thinned_groups[name][variable].dims == values.dims
            np.testing.assert_array_equal(thinned_groups[name][variable][0], values.sel(source))
    assert list(thinned_groups["posterior"]["predictor"]) == ["dose", "age"]
    assert_same_groups(
        idata, before | {f"thinned_{name}": thinned_groups[name] for name in sampled_groups}
    )
    assert_same_groups(pymc_stein.thinned(idata), thinned_groups)


def test_extend_inferencedata_false_gives_same_result_without_mutation(idata, model):
    before = copy_groups(idata)
    standalone = pm.stein_thin(idata, model, extend_inferencedata=False)
    assert standalone.posterior.sizes["draw"] == 200
    assert_same_groups(idata, before)
    assert_same_groups(pm.stein_thin(idata, model), get_groups(standalone))


def test_result_shares_no_memory_with_idata(idata, model):
    thinned = pm.stein_thin(idata, model, 10)
    before = copy_groups(idata)
    thinned.posterior["sigma"].values[:] = 0
    thinned.constant_data["x"].values[:] = 0
    assert_same_groups(idata, before)


def test_second_call_replaces_all_thinned_groups(idata, model):
    pm.stein_thin(idata, model, 10)
    del idata["sample_stats"]
    pm.stein_thin(idata, model, 20)
    assert idata.thinned_posterior.sizes["draw"] == 20
    assert "thinned_sample_stats" not in get_groups(idata)


@pytest.mark.parametrize("method", ["balanced", "greedy"])
def test_warmup_source_draws_are_negative(idata, model, method):
    thinned = pm.stein_thin(idata, model, 100, method=method, include_warmup=True)
    chain, draw = (thinned.posterior[f"source_{dim}"].values for dim in ("chain", "draw"))
    is_warmup = draw < 0
    assert 10 < is_warmup.sum() < 90
    for group, name in (("posterior", "sigma"), ("sample_stats", "lp")):
        expected = idata[f"warmup_{group}"][name].values[chain[is_warmup], draw[is_warmup]]
        np.testing.assert_array_equal(thinned[group][name].values[0, is_warmup], expected)
    beta = idata.posterior["beta"]
    difference = thinned.posterior["beta"].mean(["chain", "draw"]) - beta.mean(["chain", "draw"])
    assert (abs(difference) < 0.15 * beta.std(["chain", "draw"])).all()


@pytest.mark.parametrize("preconditioner", ["whiten", "id", "med", "sclmed", "smpcov", 0.3])
def test_stein_thin_matches_core_thin_on_model_scores(idata, model, preconditioner):
    scores = pymc_stein.compute_scores(idata, model)
    options = {"method": "greedy", "preconditioner": preconditioner}
    thinned_posterior = pm.stein_thin(idata, draws=20, **options).posterior
    expected = pymc_stein.core.thin(scores["position"], scores["score"], 20, **options)
    np.testing.assert_array_equal(
        400 * thinned_posterior["source_chain"] + thinned_posterior["source_draw"], expected
    )


def test_var_names_improves_marginals_and_keeps_all_variables(rng):
    with pm.Model() as model:
        free_variable = pm.Normal("x", shape=8)
        pm.Deterministic("sine", pm.math.sin(3 * (free_variable[:4] + free_variable[4:])))
    x = rng.normal(size=(4000, 8))
    idata = make_idata({"x": x, "sine": np.sin(3 * (x[:, :4] + x[:, 4:]))})
    errors = []
    for var_names in (None, "sine"):
        thinned_posterior = pm.stein_thin(idata, model, 100, var_names=var_names).posterior
        assert set(thinned_posterior.data_vars) == {"x", "sine"}
        errors.append((thinned_posterior["sine"].mean("draw") ** 2).sum())
    assert errors[1] < errors[0] / 5


def test_discrete_model_is_thinned_but_rejected_by_zvcv(rng):
    with pm.Model() as model:
        pm.Poisson("count", [3.0, 20.0])
    idata = make_idata({"count": rng.poisson([3, 20], (4000, 2))})
    thinned_counts = pm.stein_thin(idata, model, 100).posterior["count"]
    xr.testing.assert_allclose(
        thinned_counts.mean(["chain", "draw"]),
        idata.posterior["count"].mean(["chain", "draw"]),
        atol=0.03,
    )
    with pytest.raises(SteinError, match=r"'count', it is discrete.*az\.summary"):
        pm.zvcv(idata, model)


def test_result_supports_arviz_and_log_likelihood(idata, model):
    thinned = pm.stein_thin(idata, model, 50)
    thinned_posterior = thinned.posterior
    table = az.summary(thinned, var_names=["sigma"], kind="stats", round_to=6)
    assert table.loc["sigma", "mean"] == pytest.approx(
        float(thinned_posterior["sigma"].mean()), abs=1e-5
    )
    for plot in (az.plot_trace, az.plot_forest, az.plot_pair):
        plot(thinned, var_names=["beta", "sigma"])
        figure = plt.gcf()
        figure.canvas.draw()
        labels = " ".join(text.get_text() for text in figure.findobj(Text))
        assert "beta" in labels and "sigma" in labels
        assert any(axes.has_data() for axes in figure.axes)
        plt.close("all")
    pm.compute_log_likelihood(thinned, model=model, progressbar=False)
    residuals = (thinned.observed_data["y"] - thinned_posterior["mu"]) / thinned_posterior["sigma"]
    expected = -(residuals**2) / 2 - np.log(thinned_posterior["sigma"] * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(thinned.log_likelihood["y"], expected.transpose(..., "row"))


def test_predictions_use_thinned_draws_in_and_out_of_sample(idata, model):
    thinned = pm.stein_thin(idata, model, 100)
    beta = thinned.posterior["beta"].values
    options = {"progressbar": False, "random_seed": 0}
    with model:
        in_sample = pm.sample_posterior_predictive(thinned, **options).posterior_predictive["y"]
        np.testing.assert_allclose(
            in_sample.mean("draw"), thinned.posterior["mu"].mean("draw"), atol=0.25
        )
        new_x = np.array([[10.0, 0.0], [0.0, -20.0]])
        pm.set_data({"x": new_x, "y_data": [0.0, 0.0]}, coords={"row": [100, 101]})
        out_of_sample = pm.sample_posterior_predictive(
            thinned, var_names=["mu", "y"], predictions=True, **options
        ).predictions
    np.testing.assert_allclose(out_of_sample["mu"], beta @ new_x.T)
    np.testing.assert_allclose(
        out_of_sample["y"].mean("draw"), (beta @ new_x.T).mean(axis=1), atol=0.25
    )


def test_ksd_compares_groups_and_fits_on_common_scale(idata, model):
    thinned = pm.stein_thin(idata, model, 50, include_warmup=True)
    thinned_ksd = pymc_stein.ksd(idata, model, group="thinned_posterior")
    assert pymc_stein.ksd(thinned, model, scale_from=idata) == pytest.approx(thinned_ksd)
    strided = idata.isel(draw=slice(None, None, 16))
    assert thinned_ksd < pymc_stein.ksd(strided, model, scale_from=idata) / 2
    scores = pymc_stein.compute_scores(idata, model, include_warmup=True).isel(
        draw=slice(300, None)
    )
    assert pymc_stein.ksd(idata, group="thinned_posterior") == pytest.approx(thinned_ksd)
    assert pymc_stein.ksd(idata) == pymc_stein.core.ksd(scores["position"], scores["score"])


def test_ksd_uses_given_model(idata, model, build_model):
    pymc_stein.compute_scores(idata, model)
    with pytest.warns(UserWarning, match="not the model that was sampled"):
        other_model_ksd = pymc_stein.ksd(idata, build_model(slope_scale=0.2))
    assert other_model_ksd > 10 * pymc_stein.ksd(idata)


def test_ksd_accepts_stein_weights(idata, model):
    weights = pymc_stein.stein_weights(idata, model)
    weighted_ksd = pymc_stein.ksd(idata, model, weights=weights)
    assert weighted_ksd < pymc_stein.ksd(idata, model) / 2
    assert pymc_stein.ksd(idata, model, weights=weights.T) == weighted_ksd
