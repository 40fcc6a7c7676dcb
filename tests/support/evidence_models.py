"""Models with a known evidence. Each builder returns the model and its log evidence."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats


def build_regression(x, y, prior_mean, precision, shape, rate):
    """Build a normal-gamma regression; ``precision`` is relative to that of the noise."""
    with pm.Model() as model:
        tau = pm.Gamma("tau", shape, rate)
        beta = pm.Normal("beta", prior_mean, tau=precision * tau, shape=x.shape[1])
        pm.Normal("y", x @ beta, tau=tau, observed=y)
    scale = rate / shape * (np.eye(len(y)) + x / precision @ x.T)
    location = x @ (prior_mean + np.zeros(x.shape[1]))
    return model, stats.multivariate_t(location, scale, 2 * shape).logpdf(y)


def build_random_regression(rng, predictor_count):
    x = rng.normal(size=(3 * predictor_count + 10, predictor_count)) + rng.normal(
        size=(3 * predictor_count + 10, 1)
    )
    return build_regression(
        x, x @ rng.normal(size=predictor_count) + rng.normal(size=len(x)), 0.0, 0.5, 3, 3
    )


def build_poisson_rates(rng, rate_count):
    y = rng.poisson(rng.gamma(2, 2, rate_count))
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 0.5, shape=rate_count), observed=y)
    return model, stats.nbinom(2, 1 / 3).logpmf(y).sum()


def build_dirichlet_multinomial(rng, category_count):
    y = rng.multinomial(8 * category_count, rng.dirichlet(np.full(category_count, 2)))
    alpha = np.full(category_count, 1.5)
    with pm.Model() as model:
        pm.Multinomial("y", y.sum(), pm.Dirichlet("probabilities", alpha), observed=y)
    return model, stats.dirichlet_multinomial(alpha, y.sum()).logpmf(y)


def build_hierarchy(y, standard_errors, is_centered):
    """Build an eight-schools model. Only ``tau`` needs numerical integration."""
    y = np.asarray(y, float)
    standard_errors = np.asarray(standard_errors, float)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        effect = pm.Normal("effect", *((mu, tau) if is_centered else (0, 1)), shape=len(y))
        pm.Normal("y", effect if is_centered else mu + tau * effect, standard_errors, observed=y)
    log_tau = np.linspace(-20, 12, 8001)
    variances = standard_errors**2 + np.exp(2 * log_tau)[:, None]
    precision = 1 / 25 + (1 / variances).sum(axis=1)
    weighted_sum = (y / variances).sum(axis=1)
    deviance = (y**2 / variances + np.log(2 * np.pi * variances)).sum(
        axis=1
    ) - weighted_sum**2 / precision
    log_prior = (
        stats.halfcauchy(scale=5).logpdf(np.exp(log_tau))
        + log_tau
        + np.log(log_tau[1] - log_tau[0])
    )
    return model, special.logsumexp(log_prior - (deviance + np.log(25 * precision)) / 2)


def build_random_hierarchy(rng, group_count, is_centered=True):
    standard_errors = rng.uniform(0.5, 2, group_count)
    return build_hierarchy(
        rng.normal(1, np.hypot(2, standard_errors)), standard_errors, is_centered
    )


def build_mixture(rng):
    """Build a mixture with ordered means and known weights and scales; integrate on a grid."""
    y = rng.normal(rng.choice([-1.0, 1.2], 40))
    with pm.Model() as model:
        means = pm.Normal(
            "means", 0, 3, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=y)
    grid = np.linspace(-15, 15, 601)
    component_densities = stats.norm.pdf(y, grid[:, None]) / 2
    log_prior = stats.norm(0, 3).logpdf(grid) + np.log(0.05)
    return model, special.logsumexp(
        np.log(component_densities + component_densities[:, None]).sum(axis=2)
        + log_prior
        + log_prior[:, None]
    )


def build_funnel():
    """Build the funnel from Jia and Seljak's paper on Gaussianized bridge sampling."""
    with pm.Model() as model:
        scale = pm.Uniform("scale", -4, 4)
        x = pm.Uniform("x", -30, 30, shape=15)
        conditional = pm.Normal.dist(0, pt.exp(scale / 2))
        pm.Potential("funnel", pm.logp(pm.Normal.dist(), scale) + pm.logp(conditional, x).sum())
    return model, -63.4988


def build_ring():
    """Build the ring from Jia and Seljak's paper on Gaussianized bridge sampling."""
    with pm.Model() as model:
        x = pm.Uniform("x", -5, 5, shape=64)
        pm.Potential("ring", -((x**2 + pt.roll(x, 1) ** 2 - 2) ** 2).sum())
    return model, -114.492
