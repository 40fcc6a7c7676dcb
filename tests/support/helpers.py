"""Containers for the installed PyMC version, reference samplers, and shared assertions."""

import copy

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import optimize
from stein_thinning.kernel import make_imq

USES_DATATREE = int(pm.__version__.split(".")[0]) >= 6


def make_container(**groups):
    return xr.DataTree.from_dict(groups) if USES_DATATREE else az.InferenceData(**groups)


def get_groups(idata):
    if USES_DATATREE:
        return {name: child.to_dataset() for name, child in idata.children.items()}
    return dict(idata.items())


def make_dataset(draws, model=None, chains=4):
    """Split arrays of draws into chains, with the dims and labels that PyMC would give them."""
    variables = {}
    coords = {}
    for name, values in draws.items():
        model_dims = model.named_vars_to_dims.get(name) if model else None
        dims = model_dims or [f"{name}_dim_{axis}" for axis in range(values.ndim - 1)]
        for dim, length in zip(dims, values.shape[1:], strict=True):
            coords[dim] = list((model and model.coords.get(dim)) or range(length))
        variables[name] = (["chain", "draw", *dims], np.array(np.split(values, chains)))
        coords |= {"chain": range(chains), "draw": range(len(values) // chains)}
    return xr.Dataset(variables, coords)


def make_idata(draws, model=None, chains=4):
    return make_container(posterior=make_dataset(draws, model, chains))


def copy_groups(idata):
    return copy.deepcopy(get_groups(idata))


def assert_same_groups(idata, expected):
    actual = get_groups(idata)
    assert actual.keys() == expected.keys()
    for name, group in expected.items():
        xr.testing.assert_identical(actual[name], group)


def run_metropolis(logp, start, step_size, draw_count, rng):
    """Run random-walk chains from ``start`` (chain, dim), and return (chain, draw, dim) draws."""
    x = np.array(start, dtype=float)
    draws = []
    current_logp = logp(x)
    for _ in range(draw_count):
        draws.append(x)
        proposal = x + step_size * rng.normal(size=x.shape)
        proposal_logp = logp(proposal)
        is_accepted = np.log(rng.random(len(x))) < proposal_logp - current_logp
        x = np.where(is_accepted[:, None], proposal, x)
        current_logp = np.where(is_accepted, proposal_logp, current_logp)
    return np.stack(draws, axis=1)


def sample_log_gamma(rng, size, shape=3.0):
    """Sample the logarithm of a gamma variable, and return the draws and their scores."""
    x = np.log(rng.gamma(shape, size=size))
    return x, shape - np.exp(x)


def assert_covers(estimate, truth, z=4):
    """Assert that ``estimate.mean`` is within ``z`` times its MCSE of ``truth``."""
    assert np.all(np.abs(estimate.mean - truth) <= z * estimate.mcse)


def compute_normal_logp(x):
    return -0.5 * (x**2).sum(axis=-1)


def evaluate_mixture(x, share=0.2, distance=4.0):
    """Return the log density and score of two unit Gaussians at ∓``distance`` on axis 0.

    ``share`` is the weight of the component at ``-distance``.
    """
    centers = np.zeros((2, x.shape[-1]))
    centers[:, 0] = -distance, distance
    component_logp = compute_normal_logp(x[..., None, :] - centers) + np.log([share, 1 - share])
    logp = np.logaddexp(component_logp[..., 0], component_logp[..., 1])
    return logp, np.exp(component_logp - logp[..., None]) @ centers - x


def compute_min_ksd(x, score, length_scale=1):
    """Compute the minimum KSD over weights, with the kernel of the stein-thinning package."""
    i, j = np.indices((len(x), len(x))).reshape(2, -1)
    kernel = make_imq(x, str(length_scale**2))(x[i], x[j], score[i], score[j]).reshape(len(x), -1)
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    system = np.vstack([np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T, np.ones(len(x))])
    weights = optimize.nnls(system, np.append(np.zeros(len(x)), 1), maxiter=100 * len(x))[0]
    return np.sqrt(weights @ kernel @ weights) / weights.sum()
