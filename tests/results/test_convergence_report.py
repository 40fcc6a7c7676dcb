"""Every report names the least converged element, with the same ESS and R-hat as ArviZ."""

import logging
import re

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

import pymc_stein
from pymc_stein.core.stats.convergence import compute_convergence_diagnostics
from pymc_stein.results.convergence import Trace, describe_convergence
from tests.support.helpers import make_container, make_dataset, make_idata

TRANSFORMS = {
    "normal": lambda x: x,
    "cauchy": lambda x: stats.cauchy.ppf(stats.norm.cdf(x)),
    "counts": lambda x: np.floor(np.exp(x)).astype(int),
    "binary": lambda x: x > 0.5,
    "bimodal": lambda x: x + 10 * (x > 0),
}


def simulate_chains(rng, shape, autocorrelation):
    """Simulate stationary standard normal AR(1) chains of shape (chain, draw, ...)."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], noise, axis=1)


def build_posterior(values):
    return make_dataset({"x": np.concatenate(values)}, chains=len(values))


def describe_posterior(posterior):
    return describe_convergence([Trace(posterior["x"], posterior["x"])])


def format_expected_ess(posterior, name, index):
    ess = az.ess(posterior[[name]].isel({f"{name}_dim_0": index}).astype(float))[name].item()
    return f"the bulk ESS of '{name}[{index}]' is {ess:.0f} "


@given(
    st.integers(0, 99), st.sampled_from(list(TRANSFORMS)), st.integers(2, 5), st.integers(20, 301)
)
def test_diagnostics_match_arviz(seed, kind, chain_count, draw_count):
    chains = simulate_chains(np.random.default_rng(seed), (chain_count, draw_count, 3), 0.6)
    values = TRANSFORMS[kind](chains).astype(float)
    posterior = build_posterior(values)
    actual = compute_convergence_diagnostics(values)
    np.testing.assert_allclose(actual["ess_bulk"], az.ess(posterior)["x"], rtol=1e-6)
    np.testing.assert_allclose(actual["r_hat"], az.rhat(posterior)["x"], rtol=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 399), st.sampled_from(list(TRANSFORMS)), st.booleans())
def test_single_unconverged_element_is_detected_among_many(index, kind, is_shifted):
    rng = np.random.default_rng(index)
    chains = simulate_chains(rng, (4, 600, 400), 0.2)
    if is_shifted:
        chains[0, :, index] += 1.2
    else:
        chains[..., index] = simulate_chains(rng, (4, 600), 0.95)
    posterior = build_posterior(TRANSFORMS[kind](chains))
    assert format_expected_ess(posterior, "x", index) in describe_posterior(posterior)


def test_chains_that_differ_only_in_scale_are_reported(rng):
    chains = rng.normal(size=(4, 600, 400))
    chains[0, :, 77] *= 2.5
    posterior = build_posterior(chains)
    r_hat = az.rhat(posterior.isel(x_dim_0=77))["x"].item()
    assert f"converged: the R-hat of 'x[77]' is {r_hat:.2f} " in describe_posterior(posterior)


@pytest.mark.parametrize("shape", [(4, 1000, 2000), (2, 1000, 2000), (2, 200_000, 2)])
def test_converged_chains_produce_no_warning(rng, shape):
    assert describe_posterior(build_posterior(simulate_chains(rng, shape, 0.3))) is None


@pytest.mark.parametrize("is_chunked", [False, True])
def test_long_chains_are_diagnosed_on_all_draws(rng, is_chunked):
    chains = rng.normal(size=(2, 20_000, 3))
    chains[..., 1] = simulate_chains(rng, (2, 20_000), 0.995)
    posterior = build_posterior(chains)
    values = posterior["x"]
    trace = Trace(values[:, ::7], values.chunk(draw=5000)) if is_chunked else Trace(values, values)
    assert format_expected_ess(posterior, "x", 1) in describe_convergence([trace])


@pytest.fixture
def slow_fit(rng):
    with pm.Model() as model:
        pm.Normal("x", shape=3)
        pm.Bernoulli("z", 0.5)
    chains = rng.normal(size=(4, 500, 3))
    chains[..., 2] = simulate_chains(rng, (4, 500), 0.85)
    posterior = make_dataset({"x": np.concatenate(chains), "z": rng.integers(2, size=2000)})
    return make_container(posterior=posterior), model, format_expected_ess(posterior, "x", 2)


@pytest.mark.slow
def test_every_function_reports_same_diagnostics(slow_fit, caplog):
    idata, model, expected = slow_fit
    table = pymc_stein.summary(idata, model)
    assert f"'x[2]' is {table['ess_bulk'].min():.0f} " in expected
    reports = [
        table.attrs["report"],
        pymc_stein.summary(idata, model, var_names="z").attrs["report"],
        pymc_stein.summary(idata, model, kind="compare").attrs["report"],
        pymc_stein.stein_weights(idata, model, 20).attrs["report"],
        pm.stein_thin(idata, model, 20).posterior.attrs["report"],
        str(pm.zvcv(idata, model)),
        str(pymc_stein.correlation(idata, model)),
        str(pymc_stein.log_evidence(idata, model)),
        str(pymc_stein.rao_blackwell(idata, model)),
    ]
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        pymc_stein.plot_marginals(idata, model, backend="none")
        pymc_stein.plot_zvcv(idata, backend="none")
        pymc_stein.plot_thinned_pair(idata, backend="none")
        pymc_stein.plot_ksd(idata, model, draws=[10], backend="none")
    assert len(caplog.messages) == 4
    lines = {
        re.search("The chains may not have converged.*", text)[0]
        for text in reports + caplog.messages
    }
    assert len(lines) == 1
    assert expected in lines.pop()


def test_slow_quantity_is_reported_when_parameters_converged(rng):
    with pm.Model() as model:
        pm.Normal("x")
    idata = make_idata({"x": rng.normal(size=2000)})
    slow = xr.DataArray(simulate_chains(rng, (4, 500), 0.95), dims=["chain", "draw"])
    assert "bulk ESS of 'slow'" in str(pm.zvcv(idata, model, {"slow": slow}))


@pytest.mark.parametrize("kind", ["stats", "compare"])
def test_summary_of_thinned_draws_has_no_diagnostics(slow_fit, rng, kind):
    slow_idata, model, _ = slow_fit
    converged = make_idata({"x": rng.normal(size=(2000, 3)), "z": rng.integers(2, size=2000)})
    for idata in (converged, slow_idata):
        table = pymc_stein.summary(pm.stein_thin(idata, model), model, kind=kind)
        report = table.attrs["report"]
        assert not table.columns.str.contains("ess|r_hat").any()
        assert not re.search("ESS|R-hat|longer|Increase", report)
        assert "200 thinned draws of 4 parameters" in report
        assert ("may not have converged" in report) == (idata is slow_idata)
