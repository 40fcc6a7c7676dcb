"""Estimate the posterior means from each chain with each method, and summarize the errors."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_stein
from admissions_study.regression import Regression

THINNED_COUNTS = (50, 100, 200)
THINNING_METHODS = {"greedy thinning": "greedy", "default thinning": "balanced"}
GROUP_COLUMNS = ["warmup", "method", "kept", "parameter"]


class ChainEstimate(NamedTuple):
    """One method's estimate from one chain.

    Attributes
    ----------
    include_warmup
        Whether the warm-up draws were used.
    method
        The method's label in the tables.
    thinned_count
        The number of draws selected, or ``"all"``.
    means
        The estimated intercept and slopes, with shape (coefficient,).
    """

    include_warmup: bool
    method: str
    thinned_count: str
    means: np.ndarray


def sample_chains(model: pm.Model, chain_count: int, iteration_count: int, seed: int):
    """Sample one chain per replicate, with the first half of the iterations as warm-up."""
    return pm.sample(
        iteration_count // 2,
        tune=iteration_count // 2,
        chains=chain_count,
        cores=1,
        model=model,
        discard_tuned_samples=False,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
    )


def get_coefficients(draws: xr.Dataset) -> np.ndarray:
    """Return the intercept and slopes, with shape (draw, coefficient)."""
    alpha = draws["alpha"].values.reshape(-1, 1)
    return np.hstack([alpha, draws["beta"].values.reshape(len(alpha), -1)])


def stack_draws(
    chain, include_warmup: bool, get_columns: Callable[[xr.Dataset], np.ndarray]
) -> np.ndarray:
    """Stack the (draw, column) arrays of the warm-up, if included, and of the posterior."""
    groups = ["warmup_posterior", "posterior"] if include_warmup else ["posterior"]
    return np.vstack([get_columns(chain[group]) for group in groups])


def estimate_means(chain, model: pm.Model) -> Iterator[ChainEstimate]:
    """Yield each method's estimate from one chain, without and then with the warm-up."""
    pymc_stein.compute_scores(chain, model, include_warmup=True, progressbar=False)
    for include_warmup in (False, True):
        draws = stack_draws(chain, include_warmup, get_coefficients)
        options = {"include_warmup": include_warmup, "extend_inferencedata": False}
        yield ChainEstimate(include_warmup, "plain mean", "all", draws.mean(axis=0))
        for count in THINNED_COUNTS:
            # Stride from the end; otherwise the chain's initial point would always be selected.
            stride = len(draws) // count
            means = draws[::-stride][:count].mean(axis=0)
            yield ChainEstimate(include_warmup, "every k-th draw", str(count), means)
        for (label, method), count in product(THINNING_METHODS.items(), THINNED_COUNTS):
            thinned = pm.stein_thin(chain, draws=count, method=method, **options)
            means = get_coefficients(thinned.posterior).mean(axis=0)
            yield ChainEstimate(include_warmup, label, str(count), means)
        result = pm.zvcv(chain, var_names=["alpha", "beta"], **options)
        yield ChainEstimate(include_warmup, "ZVCV", "all", get_coefficients(result.mean)[0])


def estimate_means_with_wrong_scores(chain, regression: Regression) -> Iterator[ChainEstimate]:
    """Reproduce the thesis, which passes ``sigma`` to a gradient that expects ``log sigma``."""
    for include_warmup in (False, True):
        coefficients = stack_draws(chain, include_warmup, get_coefficients)
        sigma = stack_draws(chain, include_warmup, lambda draws: draws["sigma"].values.T)
        position = np.hstack([coefficients, sigma])
        score = regression.compute_score(position)
        indices = pymc_stein.core.thin(position, score, 100, method="greedy", preconditioner="id")
        means = coefficients[indices].mean(axis=0)
        yield ChainEstimate(include_warmup, "greedy, wrong scores", "100", means)
        result = pymc_stein.core.zvcv(coefficients, position, score, order=2, penalty=None)
        yield ChainEstimate(include_warmup, "ZVCV, wrong scores", "all", result.mean)


def compute_errors(
    idata, model: pm.Model, regression: Regression, true_means: pd.Series
) -> pd.DataFrame:
    """Tabulate estimate minus true mean, for each chain and combination of ``GROUP_COLUMNS``."""
    rows = []
    for replicate in idata.posterior["chain"].values:
        chain = idata.sel(chain=[replicate])
        estimates = [
            *estimate_means(chain, model),
            *estimate_means_with_wrong_scores(chain, regression),
        ]
        estimates.sort(key=lambda estimate: estimate.include_warmup)
        for include_warmup, method, thinned_count, means in estimates:
            for parameter, error in (means - true_means).items():
                rows.append((include_warmup, method, thinned_count, parameter, replicate, error))
    return pd.DataFrame(rows, columns=[*GROUP_COLUMNS, "replicate", "error"])


def summarize_errors(errors: pd.DataFrame) -> pd.DataFrame:
    """Compute the bias, variance and mean squared error ``bias² + variance`` over replicates."""
    grouped_errors = errors.groupby(GROUP_COLUMNS, sort=False)["error"]
    bias = grouped_errors.mean()
    variance = grouped_errors.var(ddof=0)
    return pd.DataFrame({"bias": bias, "variance": variance, "mse": bias**2 + variance})
