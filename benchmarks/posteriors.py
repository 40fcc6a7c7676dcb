"""The benchmark models. Each has a nonlinear Deterministic and a Normal predictive."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import stats


@dataclass(frozen=True)
class ExactPosterior:
    """The SciPy marginal of each free element, and a joint sampler ``sample(size, rng)``."""

    marginals: list
    sample: object


@dataclass(frozen=True)
class Posterior:
    model: pm.Model
    exact: ExactPosterior | None = None


def add_validation_quantities(nonlinear, location, scale):
    """Add Deterministics that thinning does not optimize, to measure its error on them."""
    pm.Deterministic("nonlinear", pt.stack(nonlinear))
    pm.Deterministic("predictive", pt.stack([location, scale]))


def read_admissions(path):
    table = pd.read_csv(path).rename(columns=str.strip)
    research = table.pop("Research").astype(str).str.lower().isin(["yes", "1"])
    return ((table - table.mean()) / table.std()).assign(Research=research.astype(float))


def build_admissions(directory, predictor_count):
    table = read_admissions(directory / "admissions.csv")
    design = table[["CGPA", "Research", "LOR", "University Rating"][:predictor_count]].to_numpy()
    with pm.Model() as model:
        alpha = pm.Flat("alpha")
        beta = pm.StudentT("beta", nu=3, mu=0, sigma=0.5, shape=predictor_count)
        sigma = pm.HalfFlat("sigma")
        pm.Normal("y", alpha + design @ beta, sigma, observed=table["Chance of Admit"].to_numpy())
        add_validation_quantities(
            [beta[0] / beta[1], pt.exp(alpha) * sigma], alpha + beta.sum(), sigma
        )
    return Posterior(model)


def read_posteriordb(directory, name):
    data = json.loads((directory / "posteriordb" / f"{name}.json").read_text())
    return {key: np.asarray(value) for key, value in data.items()}


def build_kilpisjarvi(directory):
    data = read_posteriordb(directory, "kilpisjarvi_mod")
    with pm.Model() as model:
        alpha = pm.Normal("alpha", data["pmualpha"], data["psalpha"])
        beta = pm.Normal("beta", data["pmubeta"], data["psbeta"])
        sigma = pm.HalfFlat("sigma")
        pm.Normal("y", alpha + beta * data["x"], sigma, observed=data["y"])
        last_prediction = alpha + beta * data["x"][-1]
        add_validation_quantities(
            [beta / sigma, pt.sigmoid((last_prediction - 10) / sigma)], last_prediction, sigma
        )
    return Posterior(model)


def build_eight_schools(directory):
    data = read_posteriordb(directory, "eight_schools")
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        theta = mu + tau * pm.Normal("z", shape=8)
        pm.Normal("y", theta, data["sigma"], observed=data["y"])
        add_validation_quantities([theta[0], theta.max()], mu, tau)
    return Posterior(model)


def build_gp_pois_regr(directory):
    data = read_posteriordb(directory, "gp_pois_regr")
    squared_distances = np.subtract.outer(data["x"], data["x"]) ** 2.0
    with pm.Model() as model:
        rho = pm.Gamma("rho", 25, 4)
        alpha = pm.HalfNormal("alpha", 2)
        covariance = alpha**2 * pt.exp(-0.5 * squared_distances / rho**2) + 1e-10 * np.eye(11)
        f = pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=11)
        pm.Poisson("k", pt.exp(f), observed=data["k"])
        add_validation_quantities(
            [pt.exp(f[0]), pt.exp(f[5]), alpha / rho], pt.exp(f[8]), pt.exp(f[8] / 2)
        )
    return Posterior(model)


def build_radon(directory):
    data = read_posteriordb(directory, "radon_mn")
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10)
        beta = pm.Normal("beta", 0, 10)
        s_a = pm.HalfNormal("s_a", 1)
        s_y = pm.HalfNormal("s_y", 1)
        county = mu + s_a * pm.Normal("z", shape=85)
        location = county[data["county_idx"] - 1] + beta * data["floor_measure"]
        pm.Normal("log_radon", location, s_y, observed=data["log_radon"])
        add_validation_quantities(
            [s_a**2 / (s_a**2 + s_y**2), pt.exp(county[0]), county.max()], county[1], s_y
        )
    return Posterior(model)


def build_conjugate_regression(_directory):
    """Build a normal-inverse-gamma regression of 30 rows on five correlated predictors."""
    rng = np.random.default_rng(1)
    design = rng.normal(size=(30, 5)) + rng.normal(size=(30, 1))
    y = design @ [1, -1, 0.5, 0, 2] + rng.normal(size=30)
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", 3, 2)
        sigma = pt.sqrt(variance)
        beta = pm.Normal("beta", 0, 2 * sigma, shape=5)
        pm.Normal("y", design @ beta, sigma, observed=y)
        add_validation_quantities(
            [beta[0] * beta[1], pt.sqrt((beta**2).sum()) / sigma], beta.sum(), sigma
        )
    unscaled_covariance = np.linalg.inv(design.T @ design + np.eye(5) / 4)
    center = unscaled_covariance @ design.T @ y
    shape = 3 + 15
    scale = 2 + (y @ y - center @ design.T @ y) / 2
    variance_marginal = stats.invgamma(shape, scale=scale)
    scales = np.sqrt(np.diag(unscaled_covariance) * scale / shape)

    def sample(size, rng):
        variance = variance_marginal.rvs(size, random_state=rng)
        offsets = rng.multivariate_normal(np.zeros(5), unscaled_covariance, size)
        return {"variance": variance, "beta": center + np.sqrt(variance)[:, None] * offsets}

    coefficients = [stats.t(2 * shape, c, w) for c, w in zip(center, scales, strict=True)]
    return Posterior(model, ExactPosterior([variance_marginal, *coefficients], sample))


def build_poisson_rates(_directory):
    """Build six gamma posteriors, from very skewed to nearly symmetric."""
    counts = np.array([0, 1, 2, 4, 9, 25])
    with pm.Model() as model:
        rate = pm.Gamma("rate", 1.5, 0.5, shape=6)
        pm.Poisson("y", rate, observed=counts)
        add_validation_quantities([rate[0] / rate.sum(), rate[:4].max()], rate[3], pt.sqrt(rate[3]))

    def sample(size, rng):
        return {"rate": rng.gamma(counts + 1.5, 1 / 1.5, (size, 6))}

    return Posterior(
        model, ExactPosterior([stats.gamma(c + 1.5, scale=1 / 1.5) for c in counts], sample)
    )


def build_dirichlet_shares(_directory):
    """Build a Dirichlet posterior on a simplex of five proportions."""
    counts = np.array([2, 3, 7, 12, 20])
    with pm.Model() as model:
        proportions = pm.Dirichlet("share", np.ones(5))
        pm.Multinomial("y", 44, proportions, observed=counts)
        entropy = -(proportions * pt.log(proportions)).sum()
        add_validation_quantities(
            [entropy, proportions[0] / proportions[4]],
            44 * proportions[3],
            pt.sqrt(44 * proportions[3]),
        )

    def sample(size, rng):
        return {"share": rng.dirichlet(counts + 1, size)}

    return Posterior(model, ExactPosterior([stats.beta(c + 1, 48 - c) for c in counts], sample))


def build_logistic_regression(_directory):
    """Build a regression on eight correlated predictors, with a skewed posterior."""
    rng = np.random.default_rng(2)
    design = (rng.normal(size=(120, 8)) + rng.normal(size=(120, 1))) / 1.5
    y = rng.random(120) < 1 / (1 + np.exp(-design @ rng.normal(size=8)))
    with pm.Model() as model:
        intercept = pm.Normal("intercept", 0, 2)
        beta = pm.Normal("beta", 0, 2, shape=8)
        pm.Bernoulli("y", logit_p=intercept + design @ beta, observed=y)
        probability = pt.sigmoid(intercept + design[0] @ beta)
        add_validation_quantities(
            [probability, pt.exp(beta[0])], intercept + design[1] @ beta, pt.exp(beta[1] / 4)
        )
    return Posterior(model)


def build_weibull_survival(_directory):
    """Build a survival model with three arms and a third of the times censored."""
    rng = np.random.default_rng(3)
    arm = np.arange(90) % 3
    times = np.minimum(np.array([1.0, 1.4, 2.0])[arm] * rng.weibull(1.5, 90), 1.6)
    with pm.Model() as model:
        shape = pm.Gamma("shape", 2, 1)
        scale = pm.LogNormal("scale", 0, 1, shape=3)
        pm.Censored("t", pm.Weibull.dist(shape, scale[arm]), None, 1.6, observed=times)
        survival = pt.exp(-((1 / scale) ** shape))
        add_validation_quantities(
            [survival[0], (scale[0] / scale[2]) ** shape], survival[2], scale[1]
        )
    return Posterior(model)


def build_count_hierarchy(_directory):
    """Build a model of overdispersed counts with twenty centered group effects."""
    rng = np.random.default_rng(4)
    group = np.arange(400) % 20
    dose = rng.normal(size=400)
    mean = np.exp(1.5 + 0.6 * rng.normal(size=20)[group] + 0.3 * dose)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        tau = pm.HalfNormal("tau", 1)
        effect = pm.Normal("effect", mu, tau, shape=20)
        slope = pm.Normal("slope")
        alpha = pm.Gamma("alpha", 2, 0.2)
        counts = rng.negative_binomial(5, 5 / (5 + mean))
        pm.NegativeBinomial("y", pt.exp(effect[group] + slope * dose), alpha, observed=counts)
        add_validation_quantities(
            [pt.exp(mu + tau**2 / 2), effect.max()], pt.exp(effect[0] + slope), tau
        )
    return Posterior(model)


POSTERIORS = {
    "admissions_2": lambda directory: build_admissions(directory, 2),
    "admissions_4": lambda directory: build_admissions(directory, 4),
    "kilpisjarvi": build_kilpisjarvi,
    "eight_schools": build_eight_schools,
    "gp_pois_regr": build_gp_pois_regr,
    "radon": build_radon,
    "conjugate_regression": build_conjugate_regression,
    "poisson_rates": build_poisson_rates,
    "dirichlet_shares": build_dirichlet_shares,
}
# The benchmark of derived quantities uses three additional models.
EXTENDED_POSTERIORS = POSTERIORS | {
    "logistic_regression": build_logistic_regression,
    "weibull_survival": build_weibull_survival,
    "count_hierarchy": build_count_hierarchy,
}
