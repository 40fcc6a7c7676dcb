"""An element that is not finite at some draw gets a NaN estimate, and affects no other."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_stein
from pymc_stein.core.control_variates import estimators
from pymc_stein.groups import chunked
from tests.support.helpers import make_container, make_dataset, make_idata

LOCATIONS = np.array([1.0, 9.0])
UNDEFINED_ROWS = ["log_x[0]", "root"]


@pytest.fixture
def non_finite_fit(rng):
    with pm.Model() as model:
        x = pm.Normal("x", LOCATIONS)
        pm.Deterministic("log_x", pm.math.log(x))
        pm.Deterministic("root", pm.math.switch(x[0] > 0, x[0] ** 0.5, np.inf))
    x = rng.normal(LOCATIONS, size=(2000, 2))
    with np.errstate(invalid="ignore"):
        draws = {"x": x, "log_x": np.log(x), "root": np.where(x[:, 0] > 0, x[:, 0] ** 0.5, np.inf)}
    return make_idata(draws), model


@pytest.mark.parametrize("options", [{}, {"ci_kind": "hdi"}, {"kind": "compare"}])
def test_summary_has_nan_rows_and_names_them(non_finite_fit, options):
    table = pymc_stein.summary(*non_finite_fit, **options)
    assert table.loc[UNDEFINED_ROWS].isna().all(axis=None)
    assert table.drop(UNDEFINED_ROWS).notna().all(axis=None)
    assert "'log_x', in 1 of 2 elements, is NaN" in table.attrs["report"]
    assert "'root' is NaN" in table.attrs["report"]
    np.testing.assert_allclose(table.filter(regex="^(zvcv_)?mean").iloc[:2, 0], LOCATIONS)


def test_zvcv_result_can_be_printed_plotted_and_transformed(non_finite_fit):
    estimate = pm.zvcv(
        *non_finite_fit, fn={"log": lambda x: pm.math.log(x)}, var_names=["log_x", "root"]
    )
    np.testing.assert_allclose(estimate.mean["log"], [np.nan, 2.19093], atol=1e-4)
    assert "nan ± nan" in str(estimate)
    doubled = estimate.apply(lambda log_x: 2 * log_x[1])
    assert doubled.mcse["fn"] == pytest.approx(2 * estimate.mcse["log_x"][1].item(), rel=0.01)
    assert pymc_stein.plot_zvcv(non_finite_fit[0], backend="none").data.sizes["row"] == 5


def test_correlation_has_nan_rows_and_columns(non_finite_fit):
    estimate = pymc_stein.correlation(*non_finite_fit)
    matrix = estimate.mean["correlation"].to_pandas()
    assert matrix.loc[UNDEFINED_ROWS].isna().all(axis=None)
    assert matrix.drop(index=UNDEFINED_ROWS, columns=UNDEFINED_ROWS).notna().all(axis=None)
    assert "'root' is NaN" in str(estimate)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["none", "matplotlib"])
def test_marginal_plot_leaves_undefined_panels_empty(non_finite_fit, caplog, backend):
    data = pymc_stein.plot_marginals(*non_finite_fit, backend=backend).data
    assert data["root"].isnull().all()
    assert data["log_x"].isnull().all(["chain", "draw"]).values.tolist() == [True, False]
    assert "'root' is NaN" in caplog.text


@settings(max_examples=6)
@given(st.sets(st.integers(0, 3), min_size=1), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_other_elements_keep_their_estimates(indices, value):
    with pm.Model() as model:
        pm.Normal("x")
    x = np.random.default_rng(0).normal(size=800)
    derived = np.column_stack([np.cos(x), x > 1, np.exp(x), np.round(x)])
    expected = pm.zvcv(make_idata({"x": x, "derived": derived}), model).summary()
    derived[17, list(indices)] = value
    actual = pm.zvcv(make_idata({"x": x, "derived": derived}), model).summary()
    expected.iloc[[1 + index for index in indices]] = np.nan
    np.testing.assert_allclose(actual["mean"], expected["mean"], atol=1e-9)


def test_chunked_zvcv_detects_nan_outside_fitted_subset(rng, monkeypatch):
    monkeypatch.setattr(chunked, "MAX_EAGER_BYTES", 10_000)
    monkeypatch.setattr(chunked, "PARTITION_BYTES", 50_000)
    monkeypatch.setattr(estimators, "MAX_FITTED_DRAWS", 2000)
    with pm.Model() as model:
        pm.Normal("x")
    x = rng.normal(size=8000)
    square = np.column_stack([x**2, x**2])
    square[1001, 0] = np.nan
    estimate = pm.zvcv(
        make_container(posterior=make_dataset({"x": x, "square": square}).chunk()), model
    )
    np.testing.assert_allclose(estimate.mean["square"], [np.nan, 1], atol=1e-6)
    assert "'square', in 1 of 2 elements" in str(estimate)


def test_comparison_reuses_stored_nan_estimates(non_finite_fit):
    idata, model = non_finite_fit
    pm.zvcv(idata, model)
    pm.stein_thin(idata, model, 20)
    table = pymc_stein.summary(idata, kind="compare")
    assert list(table.index[table["zvcv_mean"].isna()]) == UNDEFINED_ROWS
