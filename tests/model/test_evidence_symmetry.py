"""A symmetry of the posterior is reported if and only if no draw visits its image."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_stein.model.scores import ModelScores
from pymc_stein.model.symmetry import find_unvisited_symmetry
from tests.support.helpers import make_dataset

DRAW_COUNT = 200


def find_symmetry(model, draws):
    return find_unvisited_symmetry(ModelScores(model, make_dataset(draws), 0))


def build_mixture(component_count, is_scalar, has_labels, prior_means, rng):
    """Return a mixture with free means, scales and weights, and draws near one labeling."""
    means = 6.0 * np.arange(component_count)
    scales = rng.uniform(0.5, 1.5, component_count)
    labels = np.arange(12) % component_count
    draws = {"slope": rng.normal([1, -1], 0.1, (DRAW_COUNT, 2))}

    def add_parameter(name, distribution, locations, centers):
        values = centers * rng.lognormal(0, 0.05, (DRAW_COUNT, component_count)) + 0.1
        if not is_scalar:
            draws[name] = values
            return distribution(name, locations, 10)
        draws.update({f"{name}{k}": column for k, column in enumerate(values.T)})
        return pm.math.stack(
            [distribution(f"{name}{k}", location, 10) for k, location in enumerate(locations)]
        )

    with pm.Model() as model:
        offset = rng.normal(size=(12, 2)) @ pm.Normal("slope", shape=2)
        mu = add_parameter("mu", pm.Normal, prior_means, means)
        sigma = add_parameter("sigma", pm.LogNormal, np.zeros(component_count), scales)
        if is_scalar and component_count == 2:
            first_weight = pm.Beta("w", 2, 2)
            weights = pm.math.stack([first_weight, 1 - first_weight])
            draws["w"] = rng.beta(20, 10, DRAW_COUNT)
        else:
            weights = pm.Dirichlet("w", np.ones(component_count))
            draws["w"] = rng.dirichlet(5 + means, DRAW_COUNT)
        y = rng.normal(means[labels])
        if has_labels:
            z = pm.Categorical("z", weights, shape=12)
            pm.Normal("y", mu[z] + offset, sigma[z], observed=y)
            draws["z"] = np.tile(labels, (DRAW_COUNT, 1))
        else:
            pm.NormalMixture("y", weights, mu + offset[:, None], sigma, observed=y)
    return model, draws


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=4), st.booleans(), st.booleans())
def test_symmetry_is_found_exactly_when_two_components_share_a_prior(means, is_scalar, has_labels):
    rng = np.random.default_rng(0)
    model, draws = build_mixture(len(means), is_scalar, has_labels, np.array(means, float), rng)
    assert (find_symmetry(model, draws) is not None) == (len(set(means)) < len(means))


def test_symmetry_description_names_every_changed_variable(rng):
    assert find_symmetry(*build_mixture(2, True, False, np.zeros(2), rng)) == (
        "subtracting 'w' from 1, and swapping 'mu0' with 'mu1', and swapping 'sigma0' with 'sigma1'"
    )


@pytest.mark.parametrize("is_visited", [False, True])
def test_sign_symmetry_is_reported_unless_visited(is_visited, rng):
    with pm.Model() as model:
        product = pm.Normal("loading") * pm.Normal("factor", shape=3)
        pm.Normal("y", product, 0.1, observed=[1.0, 2.0, 3.0])
    signs = rng.choice([-1, 1], DRAW_COUNT) if is_visited else np.ones(DRAW_COUNT)
    loading = signs * rng.normal(2, 0.2, DRAW_COUNT)
    draws = {"loading": loading, "factor": rng.normal([1, 2, 3], 0.1) / loading[:, None]}
    expected = None if is_visited else "negating 'factor', and negating 'loading'"
    assert find_symmetry(model, draws) == expected


@pytest.mark.parametrize("shape", [(4900,), (20, 50)])
def test_independent_normals_have_no_unvisited_symmetry(shape, rng):
    with pm.Model() as model:
        pm.Normal("x", shape=shape)
    assert find_symmetry(model, {"x": rng.normal(size=(DRAW_COUNT, *shape))}) is None
