"""Every backend returns the same results as the default backend."""

import sys
from importlib.util import find_spec

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_stein
from pymc_stein import SteinError, core
from pymc_stein.graphs.evaluate.jax_backend import DeviceFunction, use_jax_float64
from tests.support.helpers import make_idata, sample_log_gamma
from tests.support.model_table import CASES

requires_jax = pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
JAX_OPTIONS = pytest.param({"backend": "jax"}, marks=requires_jax)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"backend": "numba"}, {"compile_kwargs": {"mode": "FAST_COMPILE"}}, JAX_OPTIONS],
    ids=str,
)
def test_zvcv_and_stein_thin_match_default_backend(idata, model, options):
    fn = {"product": lambda beta, sigma: beta * sigma}
    default = pm.zvcv(idata, model, fn)
    other = pm.zvcv(idata, model, fn, **options)
    xr.testing.assert_allclose(default.mean, other.mean, rtol=1e-8)
    default = pm.stein_thin(idata, model, 30, method="greedy")
    other = pm.stein_thin(idata, model, 30, method="greedy", **options)
    np.testing.assert_array_equal(default.posterior["source_draw"], other.posterior["source_draw"])


@pytest.mark.slow
@requires_jax
@pytest.mark.parametrize(
    "options",
    [
        {"method": "greedy", "preconditioner": "smpcov"},
        {"method": "greedy", "kernel": "matern"},
        {"method": "balanced"},
        {"method": "gradient_free"},
        {"method": "regularized", "curvature": np.ones((700, 3))},
    ],
    ids=lambda options: options["method"],
)
def test_jax_thinning_selects_same_draws(rng, options):
    x, score = sample_log_gamma(rng, (700, 3))
    options = options | {"logp": (3 * x - np.exp(x)).sum(axis=1)}
    np.testing.assert_array_equal(
        core.thin(x, score, 40, backend="jax", **options), core.thin(x, score, 40, **options)
    )


@pytest.mark.slow
@requires_jax
@pytest.mark.parametrize(
    "compute_result",
    [
        core.ksd,
        lambda x, score, **options: core.stein_weights(x, score, 20, **options),
        lambda x, score, **options: core.stein_test(x, score, **options).statistic,
        lambda x, score, **options: (
            core.zvcv(np.sin(x), x, score, order=2, penalty=None, **options).mean
        ),
        lambda x, score, **options: (
            core.zvcv(x, x, score, method="cf", preconditioner=0.5, stein_order=2, **options).mean
        ),
    ],
)
def test_jax_core_functions_match_default_backend(rng, compute_result):
    x, score = sample_log_gamma(rng, (300, 3))
    np.testing.assert_allclose(
        compute_result(x, score, backend="jax"), compute_result(x, score), rtol=1e-8
    )


@requires_jax
@pytest.mark.parametrize(
    "name", ["scan", "boundary_between_two_variables", "simplex", "latent_counts"]
)
def test_jax_scores_and_discontinuities_match_default_backend(rng, name):
    model, sample_draws = CASES[name].build_model()
    idata = make_idata(sample_draws(400, rng), model)
    default_scores = pymc_stein.compute_scores(idata, model, backend=None)
    jax_scores = pymc_stein.compute_scores(idata, model, backend="jax")
    xr.testing.assert_allclose(default_scores, jax_scores, rtol=1e-9)


@requires_jax
def test_jax_rejects_unsupported_op(rng):
    model, sample_draws = CASES["black_box"].build_model()
    with pytest.raises(SteinError, match=r"JAX cannot run this model.*Leave out backend"):
        pm.stein_thin(make_idata(sample_draws(400, rng)), model, backend="jax")


def test_unknown_or_missing_backend_is_rejected(idata, model, monkeypatch):
    with pytest.raises(SteinError, match="backend='cuda' is unknown"):
        pm.zvcv(idata, model, backend="cuda")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(SteinError, match=r"pymc-stein\[jax\]"):
        pm.zvcv(idata, model, backend="jax")


@requires_jax
def test_jax_multiplies_float32_matrices_at_full_precision(rng):
    x = pt.fmatrix(shape=(3, 3))
    function = DeviceFunction([x], [x @ x.T])
    with use_jax_float64():
        program = function.function.lower(rng.normal(size=(4, 3, 3)).astype("float32")).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
