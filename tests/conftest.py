"""The Hypothesis profile, and fixtures for a regression model and its draws."""

import copy
import os

import numpy as np
import pymc as pm
import pytest
from hypothesis import HealthCheck, settings

# The workers of pytest-xdist inherit this. They already occupy every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_regression(slope_scale=2.0):
    """Build a regression whose prior depends on pm.Data, which a thinned result must keep."""
    x = np.random.default_rng(0).normal(size=(30, 2))
    y = x @ [1.5, -0.5] + np.random.default_rng(1).normal(scale=0.5, size=30)
    with pm.Model(coords={"predictor": ["dose", "age"], "row": range(30)}) as model:
        center = pm.Data("center", [0.0, 0.0], dims="predictor")
        beta = pm.Normal("beta", center, slope_scale, dims="predictor")
        sigma = pm.HalfNormal("sigma", 1)
        mu = pm.Deterministic("mu", pm.Data("x", x, dims=("row", "predictor")) @ beta, dims="row")
        pm.Normal("y", mu, sigma, observed=pm.Data("y_data", y, dims="row"), dims="row")
    return model


@pytest.fixture
def build_model():
    return build_regression


@pytest.fixture
def model():
    return build_regression()


@pytest.fixture(scope="session")
def sampled():
    """Sample the regression once per session. Tests that modify the result use ``idata``."""
    return pm.sample(
        400,
        tune=300,
        chains=2,
        cores=1,
        model=build_regression(),
        nuts_sampler="pymc",
        discard_tuned_samples=False,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )


@pytest.fixture
def idata(sampled):
    return copy.deepcopy(sampled)
