"""Any key of ``fn`` can be saved, and row labels are those of ``az.summary``."""

import datetime
import importlib.util
import json

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_stein
from pymc_stein.groups.names import decode_names, encode_names
from tests.support.helpers import (
    USES_DATATREE,
    get_groups,
    make_container,
    make_dataset,
    make_idata,
)

ENGINES = [name for name in ("netCDF4", "h5netcdf", "zarr") if importlib.util.find_spec(name)]
INVALID_KEYS = [
    "% change",
    "a/b",
    "a\\b",
    "b ",
    "",
    ".",
    "statistic",
    "e\u0301",
    "n" * 300,
    7,
    (1, 2),
]
VALID_KEYS = ["change", "a b", "P(a > b)", "σ²", "7", "draw", "group", "group_dim_0"]
DATES = pd.date_range("2020-01-01", periods=2)
COORDS = {
    "dates": DATES,
    "days": DATES.values.astype("datetime64[D]"),
    "nanoseconds": DATES.as_unit("ns"),
    "time zone": DATES.tz_localize("Europe/Paris"),
    "date objects": [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
    "durations": pd.to_timedelta([1, 36], "h"),
    "periods": pd.period_range("2020-01", periods=2, freq="M"),
    "intervals": pd.interval_range(0, 2),
    "categories": pd.CategoricalIndex(["b", "a"]),
    "float32": np.array([0.1, 1e-9], "float32"),
    "floats": [1.0, 1e20],
    "booleans": [True, False],
    "bytes": [b"a", b"b"],
}


def save_and_load(group, directory, engine):
    path = directory / engine
    if engine == "zarr":
        group.to_zarr(path, mode="w", consolidated=False)
        return xr.open_zarr(path, consolidated=False).load()
    group.to_netcdf(path, engine=engine.lower())
    return xr.load_dataset(path, engine=engine.lower())


@settings(max_examples=15)
@given(st.lists(st.text(max_size=6), min_size=1, max_size=4, unique=True))
def test_generated_names_round_trip_through_every_engine(tmp_path_factory, names):
    group = xr.Dataset({name: float(index) for index, name in enumerate(names)})
    for engine in ENGINES:
        loaded = save_and_load(encode_names(group), tmp_path_factory.mktemp("names"), engine)
        xr.testing.assert_equal(decode_names(loaded), group)


def test_estimate_keeps_original_keys_when_group_encodes_them(rng, tmp_path):
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        x = pm.Normal("x", dims="group")
    posterior = make_dataset({"x": rng.normal(size=(400, 2))}, model)
    idata = make_container(posterior=posterior)
    keys = INVALID_KEYS + VALID_KEYS
    estimate = pm.zvcv(idata, model, {key: x + index for index, key in enumerate(keys)})
    assert list(estimate.mean) == keys
    np.testing.assert_allclose(estimate.summary()["mean"][::2], range(len(keys)), atol=1e-9)
    assert "% change[a]" in str(estimate)

    group = get_groups(idata)["zvcv"]
    assert set(VALID_KEYS) <= set(group)
    assert json.loads(group.attrs["original_names"])["change_2"] == "% change"
    for engine in ENGINES:
        reloaded = make_container(posterior=posterior, zvcv=save_and_load(group, tmp_path, engine))
        data = pymc_stein.plot_zvcv(reloaded, var_names=["% change", "a/b"], backend="none").data
        np.testing.assert_allclose(data["zvcv"][0, 0], [0, 0, 1, 1], atol=1e-9)


def test_summary_accepts_any_key(rng):
    with pm.Model() as model:
        x = pm.Normal("x")
    functions = dict.fromkeys(["a/b", "statistic", 7], x)
    table = pymc_stein.summary(make_idata({"x": rng.normal(size=400)}), model, functions)
    assert list(table.index) == ["a/b", "statistic", "7"]


@pytest.mark.parametrize("kind", COORDS)
def test_row_labels_match_arviz(rng, kind):
    if kind == "time zone" and not USES_DATATREE:
        pytest.skip("az.summary of ArviZ 0.23 raises KeyError on dates with a time zone.")
    with pm.Model(coords={"row": COORDS[kind], "column": [5, 3]}) as model:
        x = pm.Normal("x", dims=("row", "column"))
    values = (("chain", "draw", "row", "column"), rng.normal(size=(2, 100, 2, 2)))
    coords = {"chain": [0, 1], "draw": range(100), "row": COORDS[kind], "column": [5, 3]}
    idata = make_container(posterior=xr.Dataset({"x": values}, coords))
    expected = list(az.summary(idata, kind="stats").index)
    estimate = pm.zvcv(idata, model, 2 * x, var_names="x", order=1)
    assert list(estimate.summary().index[4:]) == expected
