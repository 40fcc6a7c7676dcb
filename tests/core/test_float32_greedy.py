"""Greedy selection in float32 selects the same draws as in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pymc_stein import core
from pymc_stein.core.kernel.base_kernel import resolve_kernel
from pymc_stein.core.kernel.cpu import backend as cpu_backend
from pymc_stein.core.kernel.preconditioner import build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.core.thinning.marginal_loops import compute_mean_distances
from tests.support.helpers import sample_log_gamma


def add_near_duplicates(rng, x, score):
    """Append a copy of each draw that is distinct in float64 but not in float32."""
    return (
        np.vstack([array, array * (1 + 1e-8 * rng.normal(size=array.shape))])
        for array in (x, score)
    )


def split_into_distant_modes(rng, x, score):
    return x + 1e4 * rng.integers(2, size=(len(x), 1)), score


def add_outliers(_rng, x, score):
    x[0] = 1e25
    score[1] = 1e25
    return x, score


PERTURBATIONS = [
    add_near_duplicates,
    split_into_distant_modes,
    add_outliers,
    lambda _, x, score: (x + 1e6, score),
    lambda _, x, score: (x, score + 30),
    lambda _, x, score: (x, score * 1e-30),
    lambda _, x, score: (x.repeat(7, axis=0), score.repeat(7, axis=0)),
]


def run_reference_greedy(x, score, thinned_count, kernel, length_scale):
    stein_kernel = create_stein_kernel(
        build_kernel_space(x, score, length_scale), resolve_kernel(kernel)
    )
    objective = stein_kernel.diagonal.copy()
    indices = []
    for _ in range(thinned_count):
        indices.append(objective.argmin())
        objective += 2 * stein_kernel.compute_rows(np.array(indices[-1:]))[0]
    return indices


@pytest.mark.slow
@pytest.mark.parametrize("perturb", PERTURBATIONS)
@given(st.integers(100, 900), st.integers(4, 70), st.floats(0.3, 30), st.booleans())
def test_float32_greedy_matches_float64_reference(perturb, sample_count, dim, length_scale, is_imq):
    rng = np.random.default_rng(sample_count)
    kernel = "imq" if is_imq else "matern"
    x, score = perturb(rng, *sample_log_gamma(rng, (sample_count, dim)))
    indices = core.thin(x, score, 60, method="greedy", kernel=kernel, preconditioner=length_scale)
    np.testing.assert_array_equal(indices, run_reference_greedy(x, score, 60, kernel, length_scale))


def test_near_ties_are_resolved_without_restart(rng, monkeypatch):
    x, score = add_near_duplicates(rng, *sample_log_gamma(rng, (3000, 10)))
    monkeypatch.setattr(cpu_backend, "COST_PER_CALL", 1e6)
    space = build_kernel_space(x, score, 2.0)
    float32_kernel = cpu_backend.CpuKernel(space, resolve_kernel("imq"), np.float32)
    expected = run_reference_greedy(x, score, 100, "imq", 2.0)
    assert (
        list(float32_kernel.run_greedy_loop(space, 100, 1e-6))
        == expected
        != list(float32_kernel.run_greedy_loop(space, 100, 0.0))
    )


@pytest.mark.parametrize("kind", ["normal", "counts", "spike"])
def test_binned_distances_match_exact_distances(rng, kind):
    values = rng.poisson(2, 50_000) if kind == "counts" else rng.normal(size=50_000)
    if kind == "spike":
        values = values * np.where(rng.random(len(values)) < 0.5, 1e-6, 1)
    weights = rng.dirichlet(np.ones(len(values)))
    candidate_indices = np.array([values.argmin(), values.argmax(), *range(50)])
    values = values - weights @ values
    distances = np.empty(len(candidate_indices))
    compute_mean_distances(
        values, weights, np.empty((2**15, 4)), values[candidate_indices], distances
    )
    np.testing.assert_allclose(
        distances, np.abs(values[candidate_indices, None] - values) @ weights, atol=2e-6
    )
