"""Generated marginals with known quantile functions, and the errors of ``summary`` on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_stein
from tests.support.helpers import make_idata

PROBABILITY = 0.94
LEVELS = {"eti": [0.03, 0.97], "median": [0.5], "further": [0.1, 0.75, 0.99]}
GRID = (np.arange(100_000) + 0.5) / 100_000


class Marginals(NamedTuple):
    """A vector of independent quantities, each an increasing function of one element of ``x``.

    ``ppf`` maps (draw, element) levels to ``x``. ``transform`` maps ``x``, as an array or a graph,
    to the quantities.
    """

    ppf: Callable
    transform: Callable = lambda x: x


def sample_locations(rng, size):
    """Draw normal quantiles, half of them within Monte Carlo error of a level that is estimated."""
    near_levels = rng.choice(np.concatenate(list(LEVELS.values())), size)
    near_levels = special.ndtri(near_levels) + rng.normal(0, 0.04, size)
    return np.where(rng.random(size) < 0.5, near_levels, rng.uniform(-2.5, 2.5, size))


def sample_log_uniform(rng, low, high, size):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def build_gap(rng, size):
    pm.Normal("x", shape=size)
    location = sample_locations(rng, size)
    jump = sample_log_uniform(rng, 0.05, 10, size)
    return Marginals(special.ndtri, lambda x: x + jump * (x > location))


def build_point_mass(rng, size):
    pm.Normal("x", shape=size)
    width = sample_log_uniform(rng, 0.02, 1.5, size)
    low = sample_locations(rng, size) - width * rng.choice([0, 0.5, 1], size)
    high = low + width
    return Marginals(special.ndtri, lambda x: (x - low) * (x < low) + (x - high) * (x > high))


def build_lattice(rng, size):
    pm.Normal("x", shape=size)
    step = sample_log_uniform(rng, 0.003, 1, size)
    offset = rng.random(size)
    return Marginals(special.ndtri, lambda x: step * np.floor(x / step + offset))


def build_count(rng, size):
    rate = sample_log_uniform(rng, 0.02, 100, size)
    pm.Poisson("x", rate)
    cdf = stats.poisson(rate).cdf(np.arange(250)[:, None])
    return Marginals(
        lambda u: np.column_stack([cdf[:, k].searchsorted(u[:, k]) for k in range(size)])
    )


def build_modes(rng, size, mode_count):
    weights = sample_log_uniform(rng, 0.01, 0.7, (size, mode_count))
    weights[np.arange(size), rng.integers(mode_count, size=size)] = 1
    weights /= weights.sum(axis=1, keepdims=True)
    means = rng.uniform(2, 12, (size, mode_count)).cumsum(axis=1)
    scales = sample_log_uniform(rng, 0.4, 1.5, (size, mode_count))
    pm.NormalMixture("x", weights, means, scales, shape=size)
    points = np.linspace(-8, 46, 20_000)
    cdf = (weights * special.ndtr((points[:, None, None] - means) / scales)).sum(axis=-1)
    return Marginals(
        lambda u: np.column_stack([np.interp(u[:, k], cdf[:, k], points) for k in range(size)])
    )


IRREGULAR = {
    "gap": build_gap,
    "point mass": build_point_mass,
    "lattice": build_lattice,
    "count": build_count,
    "two modes": lambda rng, size: build_modes(rng, size, 2),
    "three modes": lambda rng, size: build_modes(rng, size, 3),
}


def build_smooth(distribution, reference, *parameters):
    """Build from a PyMC ``distribution`` and its SciPy ``reference``, tabulated for speed."""
    distribution(*parameters)
    probits = np.linspace(-6, 6, 1500)
    table = reference(*parameters).ppf(special.ndtr(probits)[:, None]).T

    def ppf(levels):
        pairs = zip(special.ndtri(levels).T, table, strict=True)
        return np.column_stack([np.interp(z, probits, row) for z, row in pairs])

    return Marginals(ppf)


SMOOTH = {
    "Gaussian": lambda rng, size: build_smooth(
        lambda mean: pm.Normal("x", mean), stats.norm, rng.normal(size=size)
    ),
    "gamma": lambda rng, size: build_smooth(
        lambda shape: pm.Gamma("x", shape, 1), stats.gamma, sample_log_uniform(rng, 2, 20, size)
    ),
    "Student-t": lambda rng, size: build_smooth(
        lambda nu: pm.StudentT("x", nu), stats.t, sample_log_uniform(rng, 3, 20, size)
    ),
    "beta": lambda rng, size: build_smooth(
        lambda a, b: pm.Beta("x", a, b), stats.beta, *sample_log_uniform(rng, 2, 20, (2, size))
    ),
}


def sample_levels(rng, draw_count, size, is_autocorrelated):
    """Draw four chains of exactly uniform levels, optionally autocorrelated with rejections."""
    probits = rng.normal(size=(draw_count, 4, size))
    if is_autocorrelated:
        is_rejected = rng.random((draw_count, 4, 1)) < 0.3
        for index in range(1, draw_count):
            proposal = 0.6 * probits[index - 1] + 0.8 * probits[index]
            probits[index] = np.where(is_rejected[index], probits[index - 1], proposal)
    return special.ndtr(probits.swapaxes(0, 1).reshape(-1, size))


def compute_entries(values):
    """Compute the plain quantiles and HDI of (draw, element) values, with shape (entry, element).

    Of several equally short intervals on a lattice, the HDI is the one with the most probability.
    """
    ordered = np.sort(values.T.astype(float))
    span = int(PROBABILITY * len(values))
    intervals = []
    for row in ordered:
        widths = row[span:] - row[:-span]
        starts = np.flatnonzero(widths <= widths.min() * (1 + 1e-9))
        counts = row.searchsorted(row[starts + span], "right") - row.searchsorted(row[starts])
        intervals.append(row[starts[counts.argmax()] + np.array([0, span])])
    ranks = np.ceil(np.concatenate(list(LEVELS.values())) * len(values) - 1e-9).astype(int) - 1
    return np.hstack([ordered[:, ranks], intervals]).T


def measure_errors(
    build_marginals, rng, size, draw_count, replicate_count=1, is_autocorrelated=False
):
    """Run ``summary`` on ``size`` generated marginals, and return a row for each entry."""
    with pm.Model() as model:
        marginals = build_marginals(rng, size)
    expected = compute_entries(marginals.transform(marginals.ppf(np.tile(GRID[:, None], size))))
    levels = np.concatenate(list(LEVELS.values()))
    names = [f"q{100 * level:g}" for level in levels]
    statistics = [name for name, group in LEVELS.items() for _ in group] + ["hdi"] * 2
    frames = []
    for _ in range(replicate_count):
        x = marginals.ppf(sample_levels(rng, draw_count, size, is_autocorrelated))
        table = pymc_stein.summary(
            make_idata({"x": x}),
            model,
            marginals.transform(model["x"]),
            ci_prob=PROBABILITY,
            ci_kind="hdi",
            quantiles=levels,
            progressbar=False,
        )
        estimate = table[[*names, "hdi94_lb", "hdi94_ub"]].values.T
        mcse = table[[f"mcse_{name}" for name in [*names, "lb", "ub"]]].values.T
        values = marginals.transform(x)
        columns = {
            "statistic": np.repeat(statistics, size),
            "entry": np.arange(expected.size),
            "error": np.abs(estimate - expected),
            "plain_error": np.abs(compute_entries(values) - expected),
            "mcse": mcse,
            "is_drawn": np.isclose(estimate[:, None], values, rtol=1e-12, atol=0).any(axis=1),
        }
        frames.append(pd.DataFrame({name: np.ravel(column) for name, column in columns.items()}))
    return pd.concat(frames, ignore_index=True)
