"""The public functions accept media mix and lifetime value models fitted by pymc-marketing."""

import copy

import numpy as np
import pymc as pm
import pytest

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs
from tests.support.helpers import get_groups
from tests.support.marketing_models import (
    build_media_mix,
    compute_return_on_spend,
    simulate_customers,
    simulate_weekly_sales,
)

clv = pytest.importorskip("pymc_marketing.clv")
pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE_OPTIONS = {
    "draws": 400,
    "tune": 400,
    "chains": 2,
    "cores": 1,
    "random_seed": 0,
    "progressbar": False,
}
SAMPLE_DIMS = ["chain", "draw"]


@pytest.fixture(scope="module")
def mmm():
    x, y = simulate_weekly_sales(np.random.default_rng(0), 80, ["television", "search"])
    model = build_media_mix(x, y)
    model.fit(x, y, target_accept=0.95, **SAMPLE_OPTIONS)
    return model


def test_summary_of_return_on_spend_matches_posterior_quantiles(mmm):
    table = pymc_stein.summary(
        mmm.idata, mmm, {"roas": compute_return_on_spend}, ci_prob=0.8, ci_kind="eti"
    )
    assert "against the stored log density" in table.attrs["report"]
    assert list(table.index) == ["roas[television]", "roas[search]"]
    contributions = mmm.idata.posterior["channel_contribution_original_scale"]
    return_draws = compute_return_on_spend(contributions, mmm.idata.constant_data["channel_data"])
    expected_bounds = return_draws.quantile([0.1, 0.9], SAMPLE_DIMS).values.T
    errors = abs(table[["eti80_lb", "eti80_ub"]] - expected_bounds).div(table["sd"], axis=0)
    assert (errors < 0.3).all(axis=None)
    assert (table["mcse_mean"] < 0.1 * table["sd"]).all()


def test_predicted_sales_match_posterior_predictive(mmm):
    functions = {"total": lambda y: y.sum("date"), "high": lambda y: (y > 0.8).mean("date")}
    actual = pm.zvcv(mmm.idata, mmm, functions).mean
    simulated = pm.sample_posterior_predictive(
        mmm.idata, mmm.model, random_seed=0, progressbar=False
    ).posterior_predictive["y"]
    for name, function in functions.items():
        samples = function(simulated)
        assert abs(actual[name] - samples.mean()) < 5 * samples.std() / np.sqrt(samples.size)


def test_thinned_media_mix_predicts_and_fit_is_saved(mmm, tmp_path):
    thinned = pm.stein_thin(mmm.idata, mmm, 50)
    thinned_model = copy.copy(mmm)
    thinned_model.idata = thinned
    x, _ = simulate_weekly_sales(np.random.default_rng(1), 10, ["television", "search"])
    predicted = thinned_model.sample_posterior_predictive(x, progressbar=False)
    assert predicted["y"].sizes == {"date": 10, "sample": 50}
    path = str(tmp_path / "mmm.nc")
    mmm.save(path)
    assert pymc_stein.thinned(type(mmm).load(path).idata).posterior.sizes["draw"] == 50


def test_lifetime_value_model_predicts_from_thinned_draws():
    data = simulate_customers(np.random.default_rng(0), 500)
    model = clv.BetaGeoModel() if pm.__version__ >= "6" else clv.BetaGeoModel(data)
    with pytest.raises(SteinError, match="BetaGeoModel has no PyMC model yet"):
        pm.zvcv(None, model)
    fit_arguments = [data] if pm.__version__ >= "6" else []
    model.fit(*fit_arguments, **SAMPLE_OPTIONS)
    assert pm.zvcv(model.idata, model).variance_reduction["r"] > 100
    thinned_model = copy.copy(model)
    thinned_model.idata = pm.stein_thin(model.idata, model, 50)
    thinned = thinned_model.expected_purchases(future_t=10)
    full = model.expected_purchases(future_t=10)
    assert (
        abs((thinned.mean(SAMPLE_DIMS) - full.mean(SAMPLE_DIMS)) / full.std(SAMPLE_DIMS)).max()
        < 0.2
    )


def test_deterministics_evaluate_without_compilation(mmm):
    graphs = {variable.name: variable for variable in mmm.model.deterministics}
    draws = get_groups(mmm.idata)["posterior"]
    assert isinstance(QuantityGraphs(mmm.model, graphs, draws).function.evaluator, NumpyProgram)
