"""Thinned draws are no worse than a random subset on quantities that are not optimized."""

import numpy as np
import pymc as pm
import pytest

from pymc_stein import stein_thin
from tests.support.generated_extremes import ExtremesCase
from tests.support.helpers import make_idata


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dim", "thinned_count"),
    [("student", 120, 25), ("indicators", 150, 100), ("centred", 130, 80)],
)
def test_thinning_matches_or_beats_random_subset_on_generated_quantities(
    rng, kind, dim, thinned_count
):
    case = ExtremesCase.from_rng(rng, kind, dim, thinned_count, reference_draws=20_000)
    errors = []
    for _ in range(6):
        draws = case.sample_draws(2000, rng)
        posterior = stein_thin(make_idata(draws), case.model, thinned_count).posterior
        errors.append(
            case.compute_relative_errors({name: posterior[name].values[0] for name in draws})
        )
    ratios = np.mean(errors, axis=0)
    assert np.median(ratios) < 0.5
    assert (ratios < 1.25 * (1 + 2 * np.sqrt(case.noise / len(errors)))).all()


def test_thinning_preserves_rare_indicator_frequency(rng):
    with pm.Model() as model:
        pm.Bernoulli("z", 0.002, shape=200)
        pm.Normal("x", shape=5)
    draws = {"z": rng.binomial(1, 0.002, (4000, 200)), "x": rng.normal(size=(4000, 5))}
    thinned = stein_thin(make_idata(draws), model).posterior["z"].values
    assert thinned.sum(axis=-1).mean() == pytest.approx(draws["z"].sum(axis=-1).mean(), abs=0.02)


@pytest.mark.slow
def test_thinning_prioritizes_scalar_over_vector_elements(rng):
    with pm.Model() as model:
        pm.Normal("scalar")
        pm.Normal("vector", shape=200)
    errors = []
    for _ in range(8):
        draws = {"scalar": rng.normal(size=2000), "vector": rng.normal(size=(2000, 200))}
        thinned = stein_thin(make_idata(draws), model, 50).posterior.mean(["chain", "draw"])
        errors.append([(thinned[name] ** 2).mean() for name in draws])
    scalar_error, vector_error = np.mean(errors, axis=0)
    assert 4 * scalar_error < vector_error < 1 / 50 / 4
