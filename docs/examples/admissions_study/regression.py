"""The regression model and its exact posterior, computed without MCMC or scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

PRIOR_NU = 3
PRIOR_SCALE = 0.5
NODE_COUNT = 10


@dataclass(frozen=True)
class Regression:
    """``y ~ Normal(alpha + x beta, sigma)``, with a Student-t prior on ``beta`` and the rest flat.

    Attributes
    ----------
    x
        The predictors, with shape (observation, predictor).
    y
        The response, with shape (observation,).
    """

    x: pd.DataFrame
    y: pd.Series

    @property
    def parameter_names(self) -> list[str]:
        return ["intercept", *self.x.columns]

    def build_model(self) -> pm.Model:
        with pm.Model(coords={"predictor": list(self.x.columns)}) as model:
            alpha = pm.Flat("alpha")
            beta = pm.StudentT("beta", nu=PRIOR_NU, sigma=PRIOR_SCALE, dims="predictor")
            sigma = pm.HalfFlat("sigma")
            pm.Normal("y", alpha + self.x.to_numpy() @ beta, sigma, observed=self.y.to_numpy())
        return model

    def compute_true_means(self, node_count: int = NODE_COUNT) -> pd.Series:
        """Compute the coefficients' posterior means by Gauss-Hermite quadrature.

        The grid has ``node_count`` nodes along ``sigma`` and along each coefficient.
        """
        nodes, node_weights = special.roots_hermitenorm(node_count)
        dimension = len(self.parameter_names) + 1
        grid = np.indices([node_count] * dimension).reshape(dimension, -1).T
        uniforms = stats.norm.cdf(nodes)[grid[:, 0]]
        coefficients = self._transform_to_flat_posterior(uniforms, nodes[grid[:, 1:]])
        weights = node_weights[grid].prod(axis=1) * compute_prior_ratio(coefficients)
        return pd.Series(weights @ coefficients / weights.sum(), self.parameter_names)

    def sample_exact(self, draw_count: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw independent coefficients from the posterior, by rejection sampling."""
        accepted: list[np.ndarray] = []
        while sum(map(len, accepted)) < draw_count:
            normals = rng.normal(size=(draw_count, len(self.parameter_names)))
            proposals = self._transform_to_flat_posterior(rng.random(draw_count), normals)
            accepted.append(proposals[rng.random(draw_count) < compute_prior_ratio(proposals)])
        return pd.DataFrame(np.concatenate(accepted)[:draw_count], columns=self.parameter_names)

    def compute_score(self, position: np.ndarray) -> np.ndarray:
        """Compute the gradient of the log density at each row ``(alpha, beta, log sigma)``."""
        design = self._build_design_matrix()
        coefficients = position[:, :-1]
        precision = np.exp(-2 * position[:, -1:])
        residuals = self.y.to_numpy() - coefficients @ design.T
        coefficient_score = precision * (residuals @ design)
        beta = coefficients[:, 1:]
        coefficient_score[:, 1:] -= (PRIOR_NU + 1) * beta / (PRIOR_NU * PRIOR_SCALE**2 + beta**2)
        rss = (residuals**2).sum(axis=1, keepdims=True)
        log_sigma_score = precision * rss - len(design) + 1
        return np.hstack([coefficient_score, log_sigma_score])

    def _build_design_matrix(self) -> np.ndarray:
        return np.column_stack([np.ones(len(self.y)), self.x])

    def _transform_to_flat_posterior(self, uniforms: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Transform standard variates to coefficients from the posterior under a flat prior.

        With ``beta`` flat too, ``RSS / sigma²`` is chi-squared, and the coefficients are normal
        given ``sigma``. ``uniforms`` has shape (draw,); ``normals`` and the result have shape
        (draw, coefficient).
        """
        design = self._build_design_matrix()
        ols_coefficients, (rss,), *_ = np.linalg.lstsq(design, self.y)
        degrees_of_freedom = len(design) - len(ols_coefficients) - 1
        unique_uniforms, inverse = np.unique(uniforms, return_inverse=True)
        sigma = np.sqrt(rss / stats.chi2.ppf(unique_uniforms, degrees_of_freedom))[inverse]
        cholesky = np.linalg.cholesky(np.linalg.inv(design.T @ design))
        return ols_coefficients + sigma[:, None] * (normals @ cholesky.T)


def compute_prior_ratio(coefficients: np.ndarray) -> np.ndarray:
    """Compute the prior density relative to its maximum, for each row ``(alpha, beta)``."""
    squared_slopes = (coefficients[:, 1:] / PRIOR_SCALE) ** 2
    return ((1 + squared_slopes / PRIOR_NU) ** (-(PRIOR_NU + 1) / 2)).prod(axis=1)
