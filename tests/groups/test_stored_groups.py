"""Stored groups after saving, reloading, slicing and rearranging."""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_stein
from pymc_stein import SteinError
from tests.support.helpers import USES_DATATREE, copy_groups, get_groups, make_container


def open_netcdf(path):
    return xr.load_datatree(path) if USES_DATATREE else az.from_netcdf(path)


def round_trip_netcdf(idata, directory):
    idata.to_netcdf(directory / "fit.nc")
    return open_netcdf(directory / "fit.nc")


def round_trip_zarr(idata, directory):
    # ArviZ 0.23 writes Zarr 3 only through a DataTree.
    (idata if USES_DATATREE else idata.to_datatree()).to_zarr(directory / "fit.zarr")
    tree = xr.load_datatree(directory / "fit.zarr", engine="zarr")
    return tree if USES_DATATREE else az.InferenceData.from_datatree(tree)


def assert_same_results(idata, model, expected, atol=1e-9):
    thinned, estimate = expected
    thinned_sigma = pm.stein_thin(idata, model, 20).posterior["sigma"]
    np.testing.assert_allclose(thinned_sigma, thinned.posterior["sigma"], atol=atol)
    np.testing.assert_allclose(
        pm.zvcv(idata, model).mean["sigma"], estimate.mean["sigma"], atol=atol
    )


def compute_results(idata, model):
    return pm.stein_thin(idata, model, 20), pm.zvcv(idata, model)


@pytest.mark.filterwarnings("ignore::Warning:zarr")
@pytest.mark.parametrize("round_trip", [round_trip_netcdf, round_trip_zarr])
def test_groups_round_trip_through_file_and_remain_usable(idata, model, tmp_path, round_trip):
    pymc_stein.compute_scores(idata, model, include_warmup=True)
    expected = compute_results(idata, model)
    loaded = round_trip(idata, tmp_path)
    for name in ("stein_scores", "thinned_posterior", "thinned_sample_stats", "zvcv"):
        xr.testing.assert_equal(get_groups(loaded)[name], get_groups(idata)[name])
        assert loaded[name].attrs["format_version"] == 1
    xr.testing.assert_equal(
        get_groups(pymc_stein.thinned(loaded))["posterior"], get_groups(expected[0])["posterior"]
    )
    assert_same_results(loaded, None, expected)
    (tmp_path / "second_round_trip").mkdir()
    assert round_trip(loaded, tmp_path / "second_round_trip").thinned_posterior.sizes["draw"] == 20


def test_groups_saved_in_format_1_still_open():
    idata = open_netcdf(Path(__file__).parents[1] / "data" / "format_1.nc")
    assert pymc_stein.thinned(idata).posterior["mu"].shape == (1, 10, 2)
    np.testing.assert_allclose(idata.zvcv["mu"].sel(statistic="mean"), [1, 3])
    np.testing.assert_allclose(pm.zvcv(idata, fn=lambda mu: mu**2).mean["fn"], [5, 13])


def transform_groups(idata, transform):
    groups = copy_groups(idata)
    changed = {name: transform(groups[name]) for name in ("posterior", "sample_stats")}
    return make_container(**groups | changed)


REARRANGEMENTS = {
    "transposed": lambda group: group.transpose(*reversed(list(group.dims))),
    "relabeled": lambda group: group.assign_coords(chain=["a", "b"], draw=group["draw"] * 3 + 7),
    "reversed": lambda group: group.isel(dict.fromkeys(group.dims, slice(None, None, -1))),
    "stacked": lambda group: group.stack(sample=["chain", "draw"]),
    "unlabeled": lambda group: group.drop_vars(list(group.coords)),
    "renamed": lambda group: group.rename(
        {dim: dim.upper() for dim in group.dims if dim == "predictor"}
    ),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearranged_draws_give_same_results(idata, model, name):
    assert_same_results(
        transform_groups(idata, REARRANGEMENTS[name]), model, compute_results(idata, model)
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda group: group.astype("float32"),
        lambda group: group.isel(draw=slice(50, None, 3)),
        lambda group: group.sel(chain=1),
        lambda group: group.sel(chain=[1]),
    ],
)
def test_subset_of_draws_agrees_with_full_posterior(idata, model, transform):
    subset = transform_groups(idata, transform)
    actual = pm.zvcv(subset, model)
    expected = pm.zvcv(idata, model)
    assert (
        (abs(actual.mean - expected.mean) < 4 * np.hypot(actual.mcse, expected.mcse))
        .to_dataarray()
        .all()
    )
    assert abs(actual.mean["sigma"] - expected.mean["sigma"]) < 2e-3
    thinned_sigma = pm.stein_thin(subset, model, 40).posterior["sigma"]
    assert abs(thinned_sigma.mean() - expected.mean["sigma"]) < 2e-3


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("posterior", lambda group: group.isel(draw=slice(10, None))),
        ("posterior", lambda group: group.assign(sigma=group["sigma"] * 1.001)),
        ("stein_groups", lambda group: group.isel(draw=slice(5, None))),
        ("stein_groups", lambda group: group.isel(draw=[0] * group.sizes["draw"])),
        ("stein_groups", lambda group: group.drop_vars(next(iter(group)))),
        ("stein_groups", lambda group: group.assign_attrs(format_version=99)),
    ],
)
def test_sliced_or_stale_group_is_not_reused(idata, model, name, transform):
    pymc_stein.compute_scores(idata, model)
    pm.stein_thin(idata, draws=20)
    groups = copy_groups(idata)
    names = ["stein_scores", "thinned_posterior"] if name == "stein_groups" else [name]
    stale = make_container(**groups | {name: transform(groups[name]) for name in names})
    with pytest.raises(SteinError, match="no model"):
        pm.zvcv(stale)
    with pytest.raises(SteinError, match=r"Call pm\.stein_thin again"):
        pymc_stein.thinned(stale)
