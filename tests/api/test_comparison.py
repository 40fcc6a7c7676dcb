"""The table of ``summary(kind="compare")``, and its reuse of stored results."""

from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_stein
from pymc_stein import SteinError
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    get_groups,
    make_container,
    make_idata,
)

summarize_comparison = partial(pymc_stein.summary, kind="compare")
BETA_ROWS = ["beta[dose]", "beta[age]"]


@pytest.fixture
def stored_idata(idata, model):
    """Return idata with results stored under non-default options, so that reuse is detectable."""
    pymc_stein.compute_scores(idata, model, include_warmup=True)
    pm.stein_thin(idata, draws=7)
    pm.zvcv(idata, order=1, penalty=None)
    return idata


def transform_posterior(idata, transform):
    groups = get_groups(idata)
    return make_container(**groups | {"posterior": transform(groups["posterior"])})


def test_comparison_columns_match_zvcv_stein_thin_and_arviz(idata, model):
    before = copy_groups(idata)
    table = summarize_comparison(idata, model, var_names="~mu")
    assert_same_groups(idata, before)
    assert list(table.index) == [*BETA_ROWS, "sigma"]

    estimate = pm.zvcv(idata, model, var_names="beta")
    thinned = pm.stein_thin(idata, model).posterior
    expected = {
        "plain_mean": idata.posterior["beta"].mean(["chain", "draw"]),
        "plain_mcse": estimate.plain_mcse["beta"],
        "plain_sd": idata.posterior["beta"].std(["chain", "draw"], ddof=1),
        "zvcv_mean": estimate.mean["beta"],
        "zvcv_mcse": estimate.mcse["beta"],
        "thinned_mean": thinned["beta"].mean(["chain", "draw"]),
        "thinned_sd": thinned["beta"].std(["chain", "draw"], ddof=1),
        "ess_bulk": az.ess(idata)["beta"],
        "ess_tail": az.ess(idata, method="tail")["beta"],
        "r_hat": az.rhat(idata)["beta"],
    }
    for column, values in expected.items():
        np.testing.assert_allclose(table.loc[BETA_ROWS, column], values, rtol=1e-5, err_msg=column)


def test_comparison_reuses_stored_results_without_model_or_scores(stored_idata):
    del stored_idata["stein_scores"]
    table = summarize_comparison(stored_idata)
    assert table.loc["sigma", "zvcv_mean"] == stored_idata["zvcv"]["sigma"].sel(statistic="mean")
    assert table.loc["sigma", "thinned_mean"] == pytest.approx(
        stored_idata["thinned_posterior"]["sigma"].values.mean()
    )
    transposed = transform_posterior(stored_idata, lambda posterior: posterior.transpose())
    pd.testing.assert_frame_equal(summarize_comparison(transposed), table)


def test_comparison_reuses_draws_thinned_from_warmup(stored_idata):
    thinned = pm.stein_thin(stored_idata, draws=30, include_warmup=True).posterior
    assert thinned["source_draw"].min() < 0
    mean = summarize_comparison(stored_idata).loc["sigma", "thinned_mean"]
    assert mean == pytest.approx(thinned["sigma"].values.mean())


def test_comparison_ignores_results_of_another_posterior(stored_idata, model):
    sliced = transform_posterior(
        stored_idata, lambda posterior: posterior.isel(draw=slice(100, None))
    )
    with pytest.raises(SteinError, match="no model"):
        summarize_comparison(sliced)
    posterior_only = make_container(posterior=get_groups(sliced)["posterior"])
    pd.testing.assert_frame_equal(
        summarize_comparison(sliced, model), summarize_comparison(posterior_only, model)
    )


def test_comparison_ignores_stored_function_named_like_variable(stored_idata):
    pm.zvcv(stored_idata, fn={"sigma": lambda sigma: 10 * sigma})
    row = summarize_comparison(stored_idata, var_names="sigma").loc["sigma"]
    assert row["zvcv_mean"] == pytest.approx(
        stored_idata.posterior["sigma"].values.mean(), rel=0.05
    )


def test_comparison_reestimates_changed_deterministic(stored_idata):
    shifted = transform_posterior(
        stored_idata, lambda posterior: posterior.assign(mu=posterior["mu"] + 100)
    )
    before, after = (
        summarize_comparison(idata, var_names="mu") for idata in (stored_idata, shifted)
    )
    np.testing.assert_allclose(after["thinned_mean"], before["thinned_mean"] + 100)
    np.testing.assert_allclose(after["zvcv_mean"], before["zvcv_mean"] + 100, atol=0.05)


def test_comparison_thinned_mean_is_accurate_after_relabeling_draws(stored_idata):
    relabeled = transform_posterior(
        stored_idata, lambda posterior: posterior.assign_coords(draw=posterior["draw"] + 1)
    )
    row = summarize_comparison(relabeled, var_names="sigma").loc["sigma"]
    assert abs(row["thinned_mean"] - row["zvcv_mean"]) < 0.02 * row["plain_sd"]


def test_comparison_without_scores_has_nan_zvcv_columns(rng):
    with pm.Model() as model:
        pm.Poisson("k", 4, shape=2)
    table = summarize_comparison(make_idata({"k": rng.poisson(4, (1000, 2))}), model)
    assert table[["zvcv_mean", "zvcv_mcse", "variance_reduction"]].isna().all(axis=None)
    np.testing.assert_allclose(table[["plain_mean", "thinned_mean"]], 4, atol=0.2)
    np.testing.assert_allclose(table["plain_mcse"], 2 / np.sqrt(1000), rtol=0.2)
