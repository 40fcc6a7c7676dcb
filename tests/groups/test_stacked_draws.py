"""Stacked, subsetted, shuffled and resampled posteriors give estimates with valid MCSEs."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import pymc_stein
from pymc_stein.groups.read import to_standard_layout
from tests.support.helpers import USES_DATATREE, get_groups, make_container, make_dataset


@pytest.fixture
def normal_model():
    with pm.Model() as model:
        pm.Normal("x")
    return model


def simulate_posterior(rng):
    noise = rng.normal(size=(4, 1100)) * np.sqrt(1 - 0.8**2)
    return make_dataset({"x": signal.lfilter([1], [1, -0.8], noise)[:, 100:].ravel()})


def stack_draws(group):
    return group.stack(sample=["chain", "draw"])


@given(st.lists(st.integers(0, 11), min_size=1, max_size=30), st.booleans())
def test_standard_layout_restores_sampling_order(indices, has_index):
    subset = stack_draws(make_dataset({"x": np.arange(12.0)}, chains=3)).isel(sample=indices)
    draws = to_standard_layout(subset if has_index else subset.reset_index("sample"))
    assert draws["x"].dims == ("chain", "draw")
    assert draws["x"].values.ravel().tolist() == sorted(indices)


@pytest.mark.parametrize("selection", ["subset", "resample", "resampled draws"])
def test_plain_mcse_matches_sd_over_replicates(normal_model, rng, selection):
    def select_draws():
        posterior = simulate_posterior(rng)
        if selection == "resampled draws":
            return posterior.isel(draw=rng.choice(1000, 1000))
        indices = rng.choice(4000, 2000, replace=selection == "resample")
        return stack_draws(posterior).isel(sample=indices)

    replicate_sd = np.std([select_draws()["x"].values.mean() for _ in range(150)])
    posterior = select_draws()
    estimate = pm.zvcv(
        make_container(posterior=posterior),
        normal_model,
        pm.math.cos(normal_model.x),
        var_names="x",
    )
    assert estimate.plain_mean["x"] == pytest.approx(posterior["x"].values.mean())
    assert estimate.plain_mcse["x"] == pytest.approx(replicate_sd, rel=0.25)
    assert abs(estimate.mean["fn"] - np.exp(-0.5)) < 4 * estimate.mcse["fn"]


@pytest.mark.parametrize("is_stats_subset", [False, True])
def test_extracted_subset_stays_aligned_with_other_groups(
    normal_model, rng, tmp_path, is_stats_subset
):
    posterior = simulate_posterior(rng)
    sample_stats = xr.Dataset({"lp": -(posterior["x"] ** 2) / 2})
    seed_options = {"random_seed": 0} if USES_DATATREE else {"rng": 0}
    subset = az.extract(
        make_container(posterior=posterior), num_samples=900, keep_dataset=True, **seed_options
    )
    if is_stats_subset:
        sample_stats = stack_draws(sample_stats).sel(sample=subset["sample"].values)
    idata = make_container(posterior=subset, sample_stats=sample_stats)

    table = pymc_stein.summary(idata, normal_model, {"square": subset["x"] ** 2}, var_names="x")
    np.testing.assert_allclose(table["mean"], [1, 0], atol=1e-6)
    assert "against the stored log density" in table.attrs["report"]

    thinned = pm.stein_thin(idata, normal_model, 30)
    groups = get_groups(thinned)
    np.testing.assert_allclose(groups["sample_stats"]["lp"], -(groups["posterior"]["x"] ** 2) / 2)
    chain, draw = map(int, groups["posterior"]["source_draw"].values[0].split(":"))
    assert groups["posterior"]["x"][0, 0] == posterior["x"][chain, draw]
    thinned.to_netcdf(tmp_path / "thinned.nc")

    weights = pymc_stein.stein_weights(idata, normal_model, 30)
    assert weights.dims == ("sample",)
    assert abs((subset["x"] ** 2).weighted(weights).mean() - 1) < 0.05
