"""Random posteriors with exact draws, and quantities that thinning does not optimize."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm

from tests.support.generated_pairs import sample_log_uniform

CASE_KINDS = (
    "normal",
    "student",
    "skewed",
    "correlated",
    "centred",
    "indicators",
    "counts",
    "several",
)


def declare_variables(kind, dim, rng, name="x"):
    """Add variables to the current model, and return their sampler ``(size, rng) -> draws``."""
    if kind == "several":
        part_dims = np.maximum(rng.dirichlet(np.ones(3)) * dim, 1).astype(int)
        kinds = rng.choice(CASE_KINDS[:-1], 3)
        samplers = [
            declare_variables(part_kind, int(part_dim), rng, part_name)
            for part_kind, part_dim, part_name in zip(kinds, part_dims, "xyz", strict=True)
        ]
        return lambda size, rng: {
            key: values for sampler in samplers for key, values in sampler(size, rng).items()
        }
    scales = np.exp(rng.normal(0, rng.choice([0, 0.5]), dim))
    if kind == "normal":
        pm.Normal(name, 0, scales)
        return lambda size, rng: {name: scales * rng.normal(size=(size, dim))}
    if kind == "student":
        nu = rng.uniform(4, 8)
        pm.StudentT(name, nu=nu, sigma=scales)
        return lambda size, rng: {name: scales * rng.standard_t(nu, (size, dim))}
    if kind == "skewed":
        shape = sample_log_uniform(rng, 0.7, 5)
        pm.Gamma(name, shape, 1 / scales)
        return lambda size, rng: {name: scales * rng.gamma(shape, size=(size, dim))}
    if kind == "correlated":
        loadings = rng.normal(0.4, 0.6, (2, dim))
        pm.MvNormal(name, np.zeros(dim), loadings.T @ loadings + np.eye(dim))
        return lambda size, rng: {
            name: rng.normal(size=(size, 2)) @ loadings + rng.normal(size=(size, dim))
        }
    if kind == "centred":
        shape = sample_log_uniform(rng, 2, 20)
        pm.Normal(name, pm.Normal(f"{name}_mu"), pm.Gamma(f"{name}_tau", shape, shape), shape=dim)

        def sample_draws(size, rng):
            mu = rng.normal(size=size)
            tau = rng.gamma(shape, 1 / shape, size)
            effects = mu[:, None] + tau[:, None] * rng.normal(size=(size, dim))
            return {name: effects, f"{name}_mu": mu, f"{name}_tau": tau}

        return sample_draws
    pm.Normal(f"{name}_continuous", shape=3)
    rate = sample_log_uniform(rng, 0.001, 0.05) * (20 if kind == "counts" else 1)
    distribution = pm.Poisson if kind == "counts" else pm.Bernoulli
    distribution(name, rate * scales)

    def sample_draws(size, rng):
        rates = rate * scales
        states = (
            rng.poisson(rates, (size, dim)) if kind == "counts" else rng.random((size, dim)) < rates
        )
        return {name: states.astype(int), f"{name}_continuous": rng.normal(size=(size, 3))}

    return sample_draws


class Quantity(NamedTuple):
    """A scalar summary of the posterior.

    ``function`` maps the (draw, element) table of the variables ``names`` to one value per draw.
    The summary is the quantile of those values at ``level``, or their mean if ``level`` is None.
    """

    kind: str
    names: list
    function: Callable
    level: float | None


def stack_variables(draws, names):
    """Stack the variables ``names`` into one (draw, element) table."""
    return np.column_stack([draws[name] for name in names]).astype(float)


def generate_quantities(reference, rng):
    """Yield random quantities of the variables in the ``reference`` draws."""
    all_names = list(reference)
    largest = max(all_names, key=lambda name: reference[name][0].size)
    name_groups = [all_names, [largest]] if len(all_names) > 1 else [all_names]
    for names in name_groups:
        table = stack_variables(reference, names)
        dim = table.shape[1]
        tail_probability = sample_log_uniform(rng, 0.001, 0.05)
        low, high = np.quantile(table[:10_000], [tail_probability, 1 - tail_probability], axis=0)
        rank = int(rng.integers(dim))
        factor_indices = rng.integers(dim, size=int(rng.integers(2, 4)))
        subset_indices = rng.permutation(dim)[: max(dim // 4, 1)]
        power = rng.choice([1, 2, 4])
        center = table.mean(axis=0)
        direction = rng.normal(size=dim)
        level = rng.choice([0.025, 0.1, 0.5, 0.9, 0.975])
        functions = [
            ("extreme", lambda t: t.max(axis=1), None),
            ("extreme", lambda t: t.min(axis=1), None),
            ("extreme", lambda t, k=subset_indices: np.abs(t[:, k]).max(axis=1), None),
            ("order statistic", lambda t, k=rank: np.partition(t, k)[:, k], None),
            ("order statistic", lambda t: np.sort(t)[:, -3:][:, 0], None),
            ("tail count", lambda t, high=high: (t > high).sum(axis=1), None),
            ("tail count", lambda t, low=low: (t < low).sum(axis=1), None),
            ("tail count", lambda t, high=high: (t > high).sum(axis=1) > 1, None),
            ("sum", lambda t: t.sum(axis=1), None),
            ("sum", lambda t, k=subset_indices: t[:, k].sum(axis=1), None),
            ("product", lambda t, k=factor_indices: t[:, k].prod(axis=1), None),
            ("norm", lambda t, c=center, p=power: np.linalg.norm(t - c, p, axis=1), None),
            ("quantile", lambda t, a=direction: t @ a, level),
            ("quantile", lambda t, k=factor_indices[0]: t[:, k], level),
            ("quantile", lambda t: t.max(axis=1), 1 - level),
        ]
        yield from (Quantity(kind, names, function, level) for kind, function, level in functions)
    for name in [name for name in all_names if reference[name].ndim == 1][:2]:
        yield Quantity("scalar's quantile", [name], lambda t: t[:, 0], 0.975)


def compute_statistic(values, level, axis=-1):
    """Compute the quantile at ``level`` along ``axis``, or the mean if ``level`` is None."""
    values = np.asarray(values, float)
    return values.mean(axis) if level is None else np.quantile(values, level, axis)


@dataclass
class ExtremesCase:
    """A generated model, with quantities and the errors of random subsets for them.

    Attributes
    ----------
    truth : (quantity,) array
        The value of each quantity on the reference draws.
    random_error : (quantity,) array
        The mean squared error of a random subset of ``thinned_count`` draws.
    noise : (quantity,) array
        The variance of the squared error of one random subset, divided by its squared mean.
    """

    kind: str
    dim: int
    thinned_count: int
    model: pm.Model
    sample_draws: object
    quantities: list
    truth: np.ndarray
    random_error: np.ndarray
    noise: np.ndarray

    @classmethod
    def from_rng(cls, rng, kind, dim=None, thinned_count=None, reference_draws=100_000):
        dim = dim or round(sample_log_uniform(rng, 3, 500))
        thinned_count = thinned_count or round(sample_log_uniform(rng, 10, 500))
        with pm.Model() as model:
            sample_draws = declare_variables(kind, dim, rng)
        reference = sample_draws(reference_draws, rng)
        rows = []
        quantities = []
        subsets = rng.integers(reference_draws, size=(2000, thinned_count))
        for quantity in generate_quantities(reference, rng):
            values = quantity.function(stack_variables(reference, quantity.names))
            truth = compute_statistic(values, quantity.level)
            squared_errors = (compute_statistic(values[subsets], quantity.level) - truth) ** 2
            # Skip a quantity for which nearly every subset is exact, such as a minimum of counts.
            if np.mean(squared_errors > 1e-20) > 0.2:
                mse = squared_errors.mean()
                rows.append((truth, mse, squared_errors.var() / mse**2))
                quantities.append(quantity)
        return cls(kind, dim, thinned_count, model, sample_draws, quantities, *np.transpose(rows))

    def compute_relative_errors(self, draws):
        """Compute each quantity's squared error on ``draws``, relative to ``random_error``."""
        estimates = [
            compute_statistic(function(stack_variables(draws, names)), level)
            for _, names, function, level in self.quantities
        ]
        return (estimates - self.truth) ** 2 / self.random_error
