"""Random derived quantities of a model's free variables."""

import numpy as np
import pytensor.tensor as pt


def generate_derived_quantities(model, posterior, rng, count_per_kind=2):
    """Return random scalar graphs by name, with scales and signs taken from ``posterior``."""
    elements = pt.concatenate([rv.ravel() for rv in model.free_RVs])
    variable_draws = [posterior[rv.name].values for rv in model.free_RVs]
    variable_draws = [
        draws.reshape(draws.shape[0] * draws.shape[1], -1) for draws in variable_draws
    ]
    values = np.hstack(variable_draws)
    center = np.median(values, axis=0)
    sd = values.std(axis=0)
    # Each variable is as likely to be selected as any other, whatever its size.
    probabilities = np.concatenate(
        [np.full(draws.shape[1], 1 / draws.shape[1]) for draws in variable_draws]
    )
    probabilities /= probabilities.sum()
    constant_sign_indices = np.flatnonzero((values > 0).all(axis=0) | (values < 0).all(axis=0))

    def sample_indices(count):
        return rng.choice(
            len(probabilities), min(count, len(probabilities)), replace=False, p=probabilities
        )

    quantities = {}
    for index in range(count_per_kind):
        i, j = sample_indices(2)
        indices = sample_indices(rng.integers(3, 9))
        denominator_index = rng.choice(constant_sign_indices)
        numerator_index = next(k for k in sample_indices(2) if k != denominator_index)
        quantities[f"contrast {index}"] = elements[i] / sd[i] - elements[j] / sd[j]
        quantities[f"ratio {index}"] = elements[numerator_index] / elements[denominator_index]
        quantities[f"sum {index}"] = elements[indices] @ (
            rng.uniform(0.5, 2, len(indices)) / sd[indices]
        )
        location = model["predictive"][0]
        scale = model["predictive"][1]
        quantities[f"prediction {index}"] = location + rng.normal() * scale
        indices = sample_indices(3)
        proportions = pt.special.softmax(
            (elements[indices] - center[indices]) / sd[indices] * rng.uniform(0.2, 0.7)
        )
        is_simplex = "share" in model.named_vars
        quantities[f"simplex {index}"] = (
            model["share"][rng.integers(5)] if is_simplex else proportions[0]
        )
    return quantities
