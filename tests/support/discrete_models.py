"""Models with discrete variables whose posterior is known exactly."""

from itertools import product

import numpy as np
import pymc as pm
from scipy import special, stats


class MixtureCase:
    """A mixture of three unit normals with unknown means ``mu`` and labels ``z``."""

    centers = np.array([-2.0, 0.0, 2.5])
    weights = np.array([0.3, 0.3, 0.4])
    prior_sd = 0.4

    def __init__(self, row_count=30):
        rng = np.random.default_rng(0)
        self.y = rng.normal(rng.choice(self.centers, row_count, p=self.weights))
        with pm.Model(coords={"row": [f"r{i}" for i in range(row_count)]}) as self.model:
            mu = pm.Normal("mu", self.centers, self.prior_sd)
            z = pm.Categorical("z", self.weights, dims="row")
            pm.Normal("y", mu[z], observed=pm.Data("y_data", self.y, dims="row"), dims="row")

    def compute_joint(self, mu):
        """Compute p(y, z | mu) with shape (..., row, 3), for ``mu`` of shape (..., 3)."""
        return self.weights * stats.norm.pdf(self.y[:, None], mu[..., None, :])

    def compute_conditionals(self, mu):
        """Compute p(z | y, mu) with shape (..., row, 3)."""
        joint = self.compute_joint(mu)
        return joint / joint.sum(axis=-1, keepdims=True)

    def compute_exact_probabilities(self, node_count=40):
        """Compute p(z | y) with shape (row, 3), by Gauss-Hermite quadrature over ``mu``."""
        points, weights = special.roots_hermitenorm(node_count)
        grid = np.array(list(product(range(node_count), repeat=3)))
        mu = self.centers + self.prior_sd * points[grid]
        log_likelihood = np.log(self.compute_joint(mu).sum(axis=-1)).sum(axis=1)
        logp = np.log(weights[grid]).sum(axis=1) + log_likelihood
        return np.tensordot(special.softmax(logp), self.compute_conditionals(mu), 1)

    def run_gibbs(self, draw_count, rng, chain_count=4):
        """Run a Gibbs sampler, discard 50 warm-up draws, and concatenate the chains."""
        mu = np.tile(self.centers, (chain_count, 1))
        draws = {"mu": [], "z": []}
        for _ in range(draw_count + 50):
            z = sample_categorical(self.compute_conditionals(mu), rng)
            is_member = z[..., None] == np.arange(3)
            precision = self.prior_sd**-2 + is_member.sum(axis=1)
            total = self.centers / self.prior_sd**2 + self.y @ is_member
            mu = rng.normal(total / precision, precision**-0.5)
            draws["mu"].append(mu)
            draws["z"].append(z)
        return {
            name: np.concatenate(np.stack(values[50:], axis=1)) for name, values in draws.items()
        }


class ChangePointCase:
    """Poisson counts whose rate changes at index ``z``. Both rates have conjugate priors."""

    def __init__(self, row_count=40):
        self.y = np.random.default_rng(1).poisson(
            np.where(np.arange(row_count) < 0.4 * row_count, 3.0, 1.0)
        )
        self.lengths = np.column_stack(
            [np.arange(1, row_count), row_count - np.arange(1, row_count)]
        )
        early_totals = self.y.cumsum()[:-1]
        self.totals = np.column_stack([early_totals, self.y.sum() - early_totals])
        with pm.Model() as self.model:
            z = pm.DiscreteUniform("z", 1, row_count - 1)
            rates = pm.Exponential("rates", 1, shape=2)
            pm.Poisson("y", pm.math.switch(np.arange(row_count) < z, *rates), observed=self.y)

    def compute_exact_probabilities(self):
        logp = special.gammaln(self.totals + 1) - (self.totals + 1) * np.log(self.lengths + 1)
        return special.softmax(logp.sum(axis=1))

    def sample_exact(self, sample_count, rng):
        index = rng.choice(len(self.totals), sample_count, p=self.compute_exact_probabilities())
        rates = rng.gamma(self.totals[index] + 1, 1 / (self.lengths[index] + 1))
        return {"z": index + 1, "rates": rates}


def sample_categorical(probabilities, rng):
    """Sample one index along the last axis of ``probabilities``."""
    uniforms = rng.random((*probabilities.shape[:-1], 1))
    return (uniforms > probabilities.cumsum(axis=-1)[..., :-1]).sum(axis=-1)
