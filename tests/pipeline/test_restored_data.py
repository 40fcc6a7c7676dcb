"""Functions that need the log density itself use the data stored in idata, and report that."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_stein
from pymc_stein import SteinError
from tests.support.slope_model import (
    X,
    Y,
    build_compound_fit,
    build_idata,
    build_model,
    overwrite_stored_data,
    set_new_rows,
)

DATA_NOTE = "uses the values stored in idata"


def test_log_evidence_uses_the_stored_data():
    model = build_model()
    before = pymc_stein.log_evidence(build_idata(), model, random_seed=0)
    set_new_rows(model)
    after = pymc_stein.log_evidence(build_idata(), model, random_seed=0)
    expected = stats.multivariate_normal(cov=np.eye(len(X)) + np.outer(X, X)).logpdf(Y)
    assert after.value == pytest.approx(expected, abs=4 * after.mcse + 1e-9)
    assert after.observations == before.observations
    assert DATA_NOTE in str(after.report)
    assert DATA_NOTE not in str(before.report)


def test_log_evidence_rejects_data_change_detected_by_stored_scores():
    model = build_model()
    idata = build_idata(has_logp=False)
    pymc_stein.compute_scores(idata, model)
    set_new_rows(model)
    overwrite_stored_data(idata, model)
    with pytest.raises(SteinError, match="put the data back"):
        pymc_stein.log_evidence(idata, model)


def test_rao_blackwell_uses_the_stored_data():
    model, idata = build_compound_fit()
    expected = pymc_stein.rao_blackwell(idata, model).mean["z"]
    pymc_stein.compute_scores(idata, model)
    set_new_rows(model)
    result = pymc_stein.rao_blackwell(idata, model)
    np.testing.assert_allclose(result.mean["z"], expected)
    assert DATA_NOTE in str(result.report)


def test_reports_name_the_restored_data():
    model = build_model()
    idata = build_idata()
    set_new_rows(model)
    assert DATA_NOTE in str(pm.zvcv(idata, model).report)
    assert DATA_NOTE in str(pymc_stein.stein_test(idata, model, random_seed=0))
    pymc_stein.compute_scores(idata, model)
    thinned = pm.stein_thin(idata, model, 10, method="regularized")
    assert DATA_NOTE in thinned["posterior"].attrs["report"]


def test_comparison_of_stored_results_rejects_another_prior():
    idata = build_idata()
    pm.zvcv(idata, build_model())
    pm.stein_thin(idata, build_model())
    with pytest.raises(SteinError, match="Pass the model that was sampled"):
        pymc_stein.summary(idata, build_model(prior_scale=0.3), kind="compare")


def test_stored_deterministics_keep_their_accuracy_after_the_data_change():
    model = build_model()
    idata = build_idata()
    pm.Deterministic("exceeds", model["mu"].sum() > 0.5 * X.sum(), model)
    idata["posterior"]["exceeds"] = idata["posterior"]["slope"] * X.sum() > 0.5 * X.sum()
    expected = pm.zvcv(idata, model).mcse["exceeds"]
    set_new_rows(model)
    assert float(pm.zvcv(idata, model).mcse["exceeds"]) == pytest.approx(float(expected))
