"""Probabilities of rare events that are known only as indicators at the draws."""

import numpy as np
import pytest
from scipy import stats

from pymc_stein import core

SAMPLE_SHAPE = (4, 500)
SAMPLE_COUNT = 2000


def estimate_maximum_errors(dim, seeds):
    """Return the errors, in draws, of the probabilities that each coordinate is the largest.

    The coordinates are independent standard normals. The first array holds the errors of ``zvcv``,
    and the second those of the plain mean minus its exact projection on the coordinate. The second
    is unbiased and shares most of the first's noise. Both have shape (seed, dim).
    """
    errors = []
    reference_errors = []
    for seed in seeds:
        x = np.random.default_rng(seed).normal(size=(*SAMPLE_SHAPE, dim))
        is_largest = x == x.max(axis=-1, keepdims=True)
        errors.append(core.zvcv(is_largest, x, -x).mean - 1 / dim)
        conditional_probability = stats.norm.cdf(x) ** (dim - 1)
        reference_errors.append((is_largest - conditional_probability).mean(axis=(0, 1)))
    return SAMPLE_COUNT * np.array(errors), SAMPLE_COUNT * np.array(reference_errors)


@pytest.mark.slow
def test_probabilities_of_being_largest_sum_to_one():
    errors, reference_errors = estimate_maximum_errors(30, range(8))
    total_bias = (errors - reference_errors).sum(axis=1).mean()
    assert abs(total_bias) < 0.006 * SAMPLE_COUNT
    plain_variance = SAMPLE_COUNT * (1 / 30) * (29 / 30)
    assert np.mean(errors**2) < plain_variance / 1.4


def test_probability_is_unbiased_at_ten_expected_events():
    errors, reference_errors = estimate_maximum_errors(200, range(2))
    assert abs(np.mean(errors - reference_errors)) < 0.25


def test_rare_event_intervals_cover():
    x = np.random.default_rng(0).normal(size=(*SAMPLE_SHAPE, 100))
    expected = np.geomspace(0.5, 12, 100) / SAMPLE_COUNT
    estimate = core.zvcv(x > stats.norm.isf(expected), x, -x)
    assert (estimate.mean >= 0).all()
    assert np.mean(np.abs(estimate.mean - expected) < 1.96 * estimate.mcse) >= 0.95


def test_common_event_keeps_variance_reduction():
    x = np.random.default_rng(0).normal(size=(*SAMPLE_SHAPE, 6))
    estimate = core.zvcv(x[..., :2].sum(axis=-1) > np.sqrt(2) * stats.norm.isf(0.05), x, -x)
    plain_mcse = np.sqrt(0.05 * 0.95 / SAMPLE_COUNT)
    assert abs(estimate.mean - 0.05) < 4 * estimate.mcse
    assert estimate.mcse < plain_mcse / 2
