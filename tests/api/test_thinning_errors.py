"""The errors that thinning reports on slow chains, and the tolerance that it suggests."""

import re

import numpy as np
import pymc as pm
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_stein import SteinError
from pymc_stein.core.draws import Draws
from pymc_stein.core.thinning.thin import ThinningInputs, ThinningRequest
from tests.support.helpers import make_idata


def sample_slow_funnel(rng, draw_count, ess, dim=10):
    """Return stationary chains and scores of a funnel whose log scale alone has this ``ess``."""
    rho = (4 * draw_count - ess) / (4 * draw_count + ess)
    noise = rng.normal(size=(4, draw_count))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    log_scale = 0.5 * scipy.signal.lfilter([1], [1, -rho], noise)[..., None]
    z = rng.normal(size=(4, draw_count, dim))
    score = -4 * log_scale + (z**2 - 1).sum(axis=-1, keepdims=True)
    scale = np.exp(log_scale)
    return np.dstack([log_scale, z * scale]), np.dstack([score, -z / scale])


def thin_with_errors(x, score, scale=1.0):
    """Return 50 thinned draws, and the largest errors reported when marginals are scaled."""
    inputs = ThinningInputs(Draws.from_arrays(x, score), lambda: (x, x.shape[2:]), None, None)
    thinning = ThinningRequest.from_arguments("balanced", 50)
    indices, _ = thinning(inputs)
    thinned = x.reshape(-1, x.shape[2])[indices]
    inputs.get_marginals = lambda: (scale * x, x.shape[2:])
    return thinned, thinning.compute_reference_moments(inputs, 0).estimate_max_errors(
        scale * thinned
    )


def compute_error_ratios(ess, seeds):
    """Return the true largest errors over the reported ones, as (seed, mean or sd)."""
    sd = np.array([0.5, *[np.exp(0.25)] * 10])
    ratios = []
    for seed in seeds:
        thinned, reported = thin_with_errors(
            *sample_slow_funnel(np.random.default_rng(seed), 250, ess)
        )
        actual = np.abs([thinned.mean(axis=0) / sd, thinned.std(axis=0) / sd - 1]).max(axis=1)
        ratios.append(actual / reported)
    return np.array(ratios)


@pytest.mark.parametrize("ess", [30, 100])
def test_reported_errors_cover_slow_chains(ess):
    ratios = compute_error_ratios(ess, range(12))
    assert ratios.max() < 2.5
    assert (np.median(ratios, axis=0) > 0.25).all()
    assert (np.median(ratios, axis=0) < 1.2).all()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_reported_errors_are_scale_invariant(rng, scale):
    chains = sample_slow_funnel(rng, 250, 500)
    np.testing.assert_allclose(thin_with_errors(*chains, scale)[1], thin_with_errors(*chains)[1])


@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([1e-9, 1e-4, 2e-3]), st.floats(1, 3))
def test_suggested_tolerance_is_attainable(seed, tolerance, factor):
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        pm.Exponential("wait", 1, shape=2)
        pm.LogNormal("size", 0, 0.6)
        pm.Poisson("count", 2)
    draws = {"wait": rng.exponential(size=(600, 2)), "size": rng.lognormal(0, 0.6, 600)}
    idata = make_idata(draws | {"count": rng.poisson(2, 600)})
    with pytest.raises(SteinError, match="best that can be reached") as error_info:
        pm.stein_thin(idata, model, tolerance=tolerance)
    suggested = float(re.search(r"about ([\d.e-]+),", str(error_info.value))[1])
    for requested in (suggested, factor * suggested):
        thinned = pm.stein_thin(idata, model, tolerance=requested).posterior
        assert abs(thinned["wait"].mean("draw") - 1).max() < requested < 2
