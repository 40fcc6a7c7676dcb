"""The convergence diagnostics ``geweke`` and ``burn_in``."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from pymc_stein import SteinError, burn_in, compute_scores, geweke
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    get_groups,
    make_container,
    make_dataset,
    make_idata,
)


def simulate_ar1_chains(rng, correlation, chain_count, draw_count=1000):
    noise = rng.normal(size=(draw_count + 200, chain_count)) * np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=0)[200:]


def compute_geweke_z(chains, **options):
    return geweke(make_idata({"x": chains}, chains=1), **options)["x"].values[0]


@pytest.fixture
def normal_model():
    with pm.Model() as model:
        pm.Normal("x", shape=2)
    return model


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.5, 0.9])
def test_geweke_rarely_flags_stationary_chain(rng, correlation):
    assert (
        0.03
        < (np.abs(compute_geweke_z(simulate_ar1_chains(rng, correlation, 2000))) > 1.96).mean()
        < 0.08
    )


def test_geweke_flags_initial_drift_with_its_sign(rng):
    drift = 5 * np.exp(-np.arange(1000) / 50)[:, None]
    assert (compute_geweke_z(simulate_ar1_chains(rng, 0.9, 200) - drift) < -1.96).mean() > 0.9


def test_geweke_uses_only_first_and_last_windows(rng):
    chains = rng.normal(size=(1000, 5))
    shifted = chains + 3 * (np.abs(np.arange(1000) - 200) < 100)[:, None]
    np.testing.assert_allclose(compute_geweke_z(shifted), compute_geweke_z(chains))
    assert compute_geweke_z(shifted, first=0.3).min() > 10
    assert compute_geweke_z(shifted, last=0.9).max() < 0


@given(st.floats(-1e4, 1e4), st.integers(-12, 12), st.sampled_from([-1, 1]))
def test_geweke_is_affine_invariant_up_to_sign(shift, exponent, sign):
    chains = simulate_ar1_chains(np.random.default_rng(0), 0.5, 3, 200)
    transformed = sign * 10.0**exponent * (chains + shift)
    np.testing.assert_allclose(
        compute_geweke_z(transformed), sign * compute_geweke_z(chains), atol=1e-6
    )


def test_geweke_handles_constants_rare_events_and_large_drifts(rng):
    index = np.arange(1000)
    columns = [
        np.full(1000, 0.1),
        index == 3,
        index < 100,
        rng.normal(size=1000) + 1e9 * (index < 9),
    ]
    constant, rare, stuck, large_drift = compute_geweke_z(np.column_stack(columns))
    assert constant == 0
    assert 0 < rare < 3
    assert stuck > 0
    assert 10 < large_drift < np.inf


def test_geweke_preserves_labels_in_any_layout(idata):
    before = copy_groups(idata)
    z_scores = geweke(idata, var_names="~mu")
    assert_same_groups(idata, before)
    assert list(z_scores) == [name for name in before["posterior"] if name != "mu"]
    assert z_scores["beta"].dims == ("chain", "predictor")
    assert z_scores["predictor"].values.tolist() == ["dose", "age"]
    shuffled = before["posterior"].isel(draw=slice(None, None, -1)).transpose().astype("f4")
    shuffled_z_scores = geweke(make_container(posterior=shuffled), var_names="~mu")
    xr.testing.assert_allclose(shuffled_z_scores, z_scores, atol=1e-4)
    single_chain_z_scores = geweke(
        make_container(posterior=before["posterior"].sel(chain=[1])), var_names="~mu"
    )
    xr.testing.assert_allclose(single_chain_z_scores, z_scores.sel(chain=[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first": 0.6}, "overlap"),
        ({"last": 0}, "positive"),
        ({"first": "0.1"}, "positive"),
        ({"last": 0.01}, "Sample more"),
        ({"var_names": "gamma"}, "gamma"),
    ],
)
def test_geweke_rejects_invalid_options(idata, options, message):
    with pytest.raises(SteinError, match=message):
        geweke(idata, **options)


def test_geweke_rejects_nan_and_thinned_draws(idata, model):
    with pytest.raises(SteinError, match="thinned draws"):
        geweke(pm.stein_thin(idata, model))
    idata.posterior["sigma"][1, -1] = np.nan
    with pytest.raises(SteinError, match=r"'sigma' has 1 NaN"):
        geweke(idata)


def test_burn_in_matches_draws_dropped_by_zvcv_and_stein_thin(rng, normal_model):
    x = rng.normal(size=(2000, 2))
    assert burn_in(make_idata({"x": x}), normal_model) == 0
    x[500:580, 1] += 9
    idata = make_idata({"x": x})
    burn_in_count = burn_in(idata, normal_model)
    assert list(get_groups(idata)) == ["posterior"]
    assert 80 <= burn_in_count < 95
    assert f"first {burn_in_count} draws" in pm.zvcv(idata, normal_model).notes[0]
    assert pm.stein_thin(idata, normal_model).posterior["source_draw"].min() >= burn_in_count
    with pytest.raises(SteinError, match="model"):
        burn_in(idata)
    compute_scores(idata, normal_model)
    assert burn_in(idata) == burn_in_count


def test_burn_in_counts_warmup_draws_where_logp_overflows(rng, normal_model):
    warmup, posterior = (make_dataset({"x": rng.normal(size=(1200, 2))}) for _ in range(2))
    warmup["x"][0, :30] = 1e200
    warmup["x"][0, 30:50] = 20
    idata = make_container(posterior=posterior, warmup_posterior=warmup)
    assert burn_in(idata, normal_model) == 0
    assert 50 <= burn_in(idata, normal_model, include_warmup=True) < 65
