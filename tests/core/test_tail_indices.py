"""Detection of infinite variance and of heavy-tailed importance weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_stein import core
from pymc_stein.core.draws import Draws
from pymc_stein.core.stats.tails import (
    estimate_pareto_shape,
    has_heavy_weights,
    has_infinite_variance,
)

SEEDS = st.integers(0, 10**6)


def sample_student_t(rng, sample_count, nu):
    x = rng.standard_t(nu, sample_count)
    return x, Draws.from_arrays(x, -(nu + 1) * x / (nu + x**2))


def sample_lognormal(rng, sample_count, sigma):
    x = rng.normal(0, sigma, sample_count)
    return np.exp(x), Draws.from_arrays(x, -x / sigma**2)


def sample_gamma(rng, sample_count, alpha):
    values = rng.gamma(alpha, size=sample_count)
    return values, Draws.from_arrays(np.log(values), alpha - values)


def sample_pareto(rng, sample_count, alpha):
    values = rng.pareto(alpha, sample_count)
    return 1 + values, Draws.from_arrays(np.log(values), 1 - (alpha + 1) * values / (1 + values))


def sample_poisson(rng, sample_count, rate):
    x = rng.normal(size=sample_count)
    return 1.0 * rng.poisson(rate, sample_count), Draws.from_arrays(x, -x)


def sample_reciprocal(rng, sample_count, mean):
    x = rng.normal(mean, 1, sample_count)
    return 1 / x, Draws.from_arrays(x, mean - x)


@pytest.mark.parametrize(
    ("sample_values", "parameter", "expected"),
    [
        (sample_lognormal, 0.6, [False, False]),
        (sample_gamma, 1, [False, False]),
        (sample_gamma, 0.5, [False, False]),
        (sample_poisson, 1, [False, False]),
        (sample_poisson, 2, [False, False]),
        (sample_student_t, 6, [False, False]),
        (sample_student_t, 4, [False, True]),
        (sample_student_t, 3, [False, True]),
        (sample_pareto, 3, [False, True]),
        (sample_student_t, 2, [True, True]),
        (sample_student_t, 1, [True, True]),
        (sample_pareto, 1.5, [True, True]),
        (sample_reciprocal, 0, [True, True]),
    ],
)
@settings(max_examples=10)
@given(seed=SEEDS)
def test_infinite_variance_matches_distribution(sample_values, parameter, expected, seed):
    values, draws = sample_values(np.random.default_rng(seed), 4000, parameter)
    with_squares = np.column_stack([values, (values - values.mean()) ** 2])
    assert has_infinite_variance(with_squares, draws).tolist() == expected


@given(SEEDS)
def test_infinite_variance_needs_no_scores(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=4000)
    values = np.column_stack([rng.standard_cauchy(4000), (rng.exponential(size=4000) - 1) ** 2])
    assert has_infinite_variance(values, Draws.from_arrays(x, -x)).tolist() == [True, False]


@pytest.mark.parametrize("shape", [-0.5, 0, 0.25])
def test_pareto_shape_matches_scipy_quantiles(shape):
    values = stats.genpareto(shape, 7, 3).ppf((np.arange(40_000) + 0.5) / 40_000)
    assert estimate_pareto_shape(values, 4000) == pytest.approx(shape, abs=0.01)


@pytest.mark.parametrize(
    ("target", "score", "expected"),
    [
        (stats.t(4), lambda x: -5 * x / (4 + x**2), True),
        (stats.norm(0, 2), lambda x: -x / 4, True),
        (stats.norm(0, 1.2), lambda x: -x / 1.2**2, False),
        (stats.norm(0, 0.5), lambda x: -4 * x, False),
        (stats.norm(1, 1), lambda x: 1 - x, False),
    ],
)
@given(seed=SEEDS)
def test_heavy_weights_match_target(target, score, expected, seed):
    x = np.random.default_rng(seed).normal(size=4000)
    weights = target.pdf(x) / stats.norm.pdf(x)
    assert (
        has_heavy_weights(replace(Draws.from_arrays(x, score(x)), weights=weights[None]))
        == expected
    )


def test_heavy_weights_are_detected_in_several_dimensions(rng):
    x = rng.normal(size=(4000, 3))
    weights = np.exp(0.4 * (x**2).sum(axis=1))
    assert has_heavy_weights(replace(Draws.from_arrays(x, -0.2 * x), weights=weights[None]))


def test_heavy_weights_give_infinite_mcse(rng):
    x = rng.normal(size=4000)
    weights = stats.t(4).pdf(x) / stats.norm.pdf(x)
    assert np.isinf(core.zvcv(abs(x) > 2, x, -5 * x / (4 + x**2), weights=weights).mcse)
