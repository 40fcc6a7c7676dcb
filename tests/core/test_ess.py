"""The effective sample size against ArviZ."""

import arviz as az
import numpy as np
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from pymc_stein.core.ess import compute_ess


@settings(max_examples=80)
@given(
    chain_count=st.integers(1, 4),
    draw_count=st.integers(4, 30) | st.integers(31, 600),
    correlation=st.floats(-0.9, 0.999),
    seed=st.integers(0, 1000),
)
def test_ess_matches_arviz(chain_count, draw_count, correlation, seed):
    noise = np.random.default_rng(seed).normal(size=(chain_count, draw_count, 4))
    values = signal.lfilter([1], [1, -correlation], noise, axis=1)
    values[..., 1] += 3 * np.arange(chain_count)[:, None]
    values[..., 2] = 7.0
    expected = az.ess(xr.Dataset({"v": (("chain", "draw", "k"), values)}), method="mean")["v"]
    np.testing.assert_allclose(compute_ess(values), expected, rtol=1e-8)
    np.testing.assert_allclose(compute_ess(1e-30 * values), expected, rtol=1e-8)
