"""The draws of every sampler give correct estimates or raise a SteinError.

Samplers from other packages are tested only if they are installed: see the `samplers` extra.
"""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_stein
from pymc_stein import SteinError

QUIET_OPTIONS = {"progressbar": False, "random_seed": 1}
MCMC_OPTIONS = {
    "chains": 2,
    "cores": 1,
    "tune": 500,
    "compute_convergence_checks": False,
    **QUIET_OPTIONS,
}
EXACT_POSTERIORS = {"rate": stats.gamma(23, scale=1 / 5), "mu": stats.norm([0.5, -1.0], 0.5**0.5)}


def build_conjugate_model(prior_rate=1.0):
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 3, prior_rate), observed=[4, 6, 3, 7])
        pm.Normal("y", pm.Normal("mu", shape=2), 1, observed=[1.0, -2.0])
    return model


def make_optional_sampler(name, sampler):
    """Return a function that imports the package ``name``, or skips, and calls ``sampler``."""
    return lambda: sampler(pytest.importorskip(name))


def make_nuts_sampler(name):
    return make_optional_sampler(name, lambda _: pm.sample(nuts_sampler=name, **MCMC_OPTIONS))


SAMPLERS = {
    "pymc": make_nuts_sampler("pymc"),
    "nutpie": make_nuts_sampler("nutpie"),
    "numpyro": make_nuts_sampler("numpyro"),
    "blackjax": make_nuts_sampler("blackjax"),
    "metropolis": lambda: pm.sample(4000, step=pm.Metropolis(), **MCMC_OPTIONS),
    "slice": lambda: pm.sample(step=pm.Slice(), **MCMC_OPTIONS),
    "demetropolis_z": lambda: pm.sample(5000, step=pm.DEMetropolisZ(), **MCMC_OPTIONS),
    "compound": lambda: pm.sample(
        2000, step=pm.Metropolis(pm.modelcontext(None)["rate"]), **MCMC_OPTIONS
    ),
    "smc": lambda: pm.sample_smc(1000, chains=2, cores=1, **QUIET_OPTIONS),
    "advi": lambda: pm.fit(20_000, **QUIET_OPTIONS).sample(4000, random_seed=1),
    "laplace": make_optional_sampler(
        "pymc_extras", lambda pmx: pmx.fit_laplace(draws=4000, **QUIET_OPTIONS)
    ),
    "pathfinder": make_optional_sampler(
        "pymc_extras", lambda pmx: pmx.fit(method="pathfinder", **QUIET_OPTIONS)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_zvcv_and_stein_thin_match_exact_posterior(name):
    with build_conjugate_model():
        idata = SAMPLERS[name]()
        estimate = pm.zvcv(
            idata, fn={"high": lambda rate: rate > 5}, var_names=list(EXACT_POSTERIORS)
        )
        thinned = pm.stein_thin(idata, draws=100).posterior
    assert abs(estimate.mean["high"] - EXACT_POSTERIORS["rate"].sf(5)) < 4 * estimate.mcse["high"]
    for variable, exact in EXACT_POSTERIORS.items():
        error = np.abs(estimate.mean[variable].values - exact.mean())
        assert np.all(error < np.minimum(4 * estimate.mcse[variable].values, 1e-3))
        draws = thinned[variable].values[0]
        np.testing.assert_allclose(draws.mean(axis=0), exact.mean(), atol=0.03)
        np.testing.assert_allclose(draws.std(axis=0), exact.std(), rtol=0.05)
    if name in ("pymc", "nutpie", "numpyro", "blackjax"):
        with pytest.raises(SteinError, match="not the one that the sampler stored"):
            pm.zvcv(idata, build_conjugate_model(prior_rate=1.2))


@pytest.mark.slow
def test_scores_match_nutpie_gradients(model):
    nutpie = pytest.importorskip("nutpie")
    idata = nutpie.sample(
        nutpie.compile_pymc_model(model),
        draws=50,
        chains=2,
        seed=1,
        store_gradient=True,
        progress_bar=False,
    )
    scores = pymc_stein.compute_scores(idata, model)
    np.testing.assert_allclose(scores["score"], idata.sample_stats["gradient"], atol=1e-9)


@pytest.mark.slow
def test_compound_step_with_discrete_variable_is_supported():
    with pm.Model():
        pm.Normal("x", pm.Bernoulli("z", 0.3))
        idata = pm.sample(2000, nuts_sampler="pymc", **MCMC_OPTIONS)
        estimate = pm.zvcv(idata)
        thinned = pm.stein_thin(idata, draws=100).posterior
    assert (abs(estimate.mean - 0.3) < 4 * estimate.mcse).to_dataarray().all()
    assert estimate.variance_reduction["x"] > 2
    assert abs(thinned["z"].mean() - 0.3) < 0.04


@pytest.mark.slow
def test_mean_field_advi_on_correlated_posterior_is_rejected():
    with pm.Model():
        pm.Normal("b", pm.Normal("a"), 0.05)
        idata = pm.fit(10_000, **QUIET_OPTIONS).sample(4000, random_seed=1)
        for function in (pm.zvcv, pm.stein_thin):
            with pytest.raises(SteinError, match=r"ADVI.*pm\.sample"):
                function(idata)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
@pytest.mark.parametrize("step", [pm.NUTS, pm.Metropolis])
def test_sampler_check_accepts_reparameterized_model(step):
    with pm.Model():
        angle = pm.VonMises("angle", 0.5, 4)
        scale = pm.Gamma("scale", 16, 8, default_transform=None)
        pm.Normal("y", pm.Data("offset", 1.0) + 0 * angle, 1, observed=[0.3, np.nan])
        pm.Deterministic("double", 2 * scale)
        estimate = pm.zvcv(pm.sample(step=step(), **MCMC_OPTIONS))
    assert not estimate.conditioned
    assert abs(estimate.mean["double"] - 4) < 4 * estimate.mcse["double"]
    np.testing.assert_allclose(estimate.mean["y"], [0.3, 1.0], atol=1e-3)
