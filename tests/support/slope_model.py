"""A conjugate regression with one slope, for tests that change its pm.Data after sampling."""

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special

from pymc_stein.groups.container import replace_groups
from tests.support.helpers import make_container, make_dataset

X, NOISE = np.random.default_rng(0).normal(size=(2, 12))
Y = 0.5 * X + NOISE
PRECISION = 1 + X @ X
EXPECTED_SLOPE = X @ Y / PRECISION


def build_model(prior_scale=1.0, noise_scale=1.0):
    with pm.Model(coords={"row": range(len(X))}) as model:
        slope = pm.Normal("slope", 0, prior_scale, initval=0.1)
        mu = pm.Deterministic("mu", slope * pm.Data("x", X, dims="row"), dims="row")
        pm.Normal("y", mu, noise_scale, observed=pm.Data("y_data", Y, dims="row"), dims="row")
    return model


def build_data_groups(x, y):
    coords = {"row": np.arange(len(x))}
    return {
        "constant_data": xr.Dataset({"x": ("row", np.array(x))}, coords),
        "observed_data": xr.Dataset({"y": ("row", np.array(y))}, coords),
    }


def build_idata(has_logp=True):
    """Draw exactly from the default model, and store what a sampler would."""
    slope = np.random.default_rng(1).normal(EXPECTED_SLOPE, PRECISION**-0.5, 1000)
    groups = build_data_groups(X, Y)
    if has_logp:
        groups["sample_stats"] = make_dataset(
            {"lp": -PRECISION * (slope - EXPECTED_SLOPE) ** 2 / 2}
        )
    return make_container(posterior=make_dataset({"slope": slope}), **groups)


def set_new_rows(model, row_count=5):
    x = np.linspace(1, 2, row_count)
    data = {"x": x, "y_data": np.zeros(row_count)}
    pm.set_data(data, model, coords={"row": range(100, 100 + row_count)})
    return x


def overwrite_stored_data(idata, model):
    """Overwrite the data groups, as posterior prediction with extend_inferencedata=True does."""
    replace_groups(idata, build_data_groups(model["x"].get_value(), model["y_data"].get_value()))


def build_compound_fit():
    """Run a Gibbs sampler that stores zeros as its log density, as a compound step does."""
    with pm.Model(coords={"row": range(len(X))}) as model:
        mu = pm.Normal("slope") * pm.Data("x", X, dims="row") + pm.Bernoulli("z", 0.5, dims="row")
        pm.Normal("y", mu, 1, observed=pm.Data("y_data", Y, dims="row"), dims="row")
    rng = np.random.default_rng(0)
    z = np.zeros(len(X), int)
    draws = {"slope": [], "z": []}
    for _ in range(800):
        slope = rng.normal(X @ (Y - z) / PRECISION, PRECISION**-0.5)
        z = rng.binomial(1, special.expit(Y - slope * X - 0.5))
        draws["slope"].append(slope)
        draws["z"].append(z)
    draws = {name: np.array(values) for name, values in draws.items()}
    sample_stats = make_dataset({"lp": np.zeros(800)})
    groups = build_data_groups(X, Y)
    return model, make_container(
        posterior=make_dataset(draws, model), sample_stats=sample_stats, **groups
    )
