"""Every public function reports its checks, findings and corrections, and stores the report."""

import logging

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_stein
from tests.support.helpers import get_groups, make_container, make_dataset, make_idata


@pytest.fixture
def normal_model():
    with pm.Model() as model:
        pm.Normal("x")
    return model


def make_faulty_idata(kind, rng):
    x = rng.normal(size=(4, 500))
    if kind == "burn-in":
        x[:, :40] += np.linspace(30, 3, 40)
    elif kind == "Dropped chain 3":
        x[3] += 40
    elif kind == "corrected":
        x = 0.8 * x + 0.3
    return make_idata({"x": x.ravel()})


@pytest.mark.parametrize("finding", ["burn-in", "Dropped chain 3", "corrected"])
def test_finding_is_reported_and_stored_by_every_function(rng, caplog, tmp_path, finding):
    with pm.Model() as model:
        pm.NormalMixture("x", [1, 1e-30], [0, 40], 1)
    idata = make_faulty_idata(finding, rng)
    expected = "as burn-in" if finding == "burn-in" else finding
    summary_report = pymc_stein.summary(idata, model).attrs["report"]
    weights_report = pymc_stein.stein_weights(idata, model, 20).attrs["report"]
    zvcv_report = str(pm.zvcv(idata, model))
    caplog.clear()
    thinning_report = pm.stein_thin(idata, model, 50).posterior.attrs["report"]
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    idata.to_netcdf(tmp_path / "saved.nc")
    stored_reports = [
        xr.load_dataset(tmp_path / "saved.nc", group=group).attrs["report"]
        for group in ("zvcv", "thinned_posterior")
    ]
    comparison_report = pymc_stein.summary(idata, kind="compare").attrs["report"]
    for text in (
        summary_report,
        weights_report,
        zvcv_report,
        thinning_report,
        record.getMessage(),
        comparison_report,
        *stored_reports,
    ):
        assert expected in text
        assert "No problems" not in text


def test_report_lists_skipped_checks(rng, normal_model, caplog):
    idata = make_idata({"x": 0.7 * rng.normal(size=2000)})
    pm.stein_thin(idata, normal_model, 20, method="greedy")
    for text in (str(pm.zvcv(idata, normal_model, order=2, penalty=None)), caplog.text):
        assert "Not checked: burn-in, stuck chains, bias" in text
        assert "No problems" not in text


def test_report_states_when_stored_scores_override_model(rng, normal_model):
    idata = make_idata({"x": rng.normal(size=2000)})
    assert "stored scores" not in str(pm.zvcv(idata, normal_model))
    pymc_stein.compute_scores(idata, normal_model)
    assert "and not those of the model passed" in str(pm.zvcv(idata, normal_model))


@pytest.mark.slow
def test_hooks_log_their_reports(normal_model, caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        idata = pymc_stein.sample(
            300, tune=200, chains=2, cores=1, model=normal_model, progressbar=False
        )
    for name in ("thinned_posterior", "zvcv"):
        assert get_groups(idata)[name].attrs["report"] in caplog.text


def test_report_warns_when_model_differs_from_sampled_model(rng, normal_model):
    x = rng.normal(1, 1, 2000)
    idata = make_container(
        posterior=make_dataset({"x": x}), sample_stats=make_dataset({"lp": -((x - 1) ** 2) / 2})
    )
    assert "not the model that was sampled" in str(pymc_stein.stein_test(idata, normal_model))
    with pytest.warns(UserWarning, match="not the model that was sampled"):
        pymc_stein.ksd(idata, normal_model)
    with pm.Model() as sampled_model:
        pm.Normal("x", 1)
    assert not pymc_stein.stein_test(idata, sampled_model).notes
