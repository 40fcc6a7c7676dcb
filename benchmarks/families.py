"""Model families in the style of PyMC's gallery, Bambi and pymc-marketing, on simulated data.

Each entry of ``FAMILIES`` takes a random generator, which determines the sizes and the data, and
returns the object that a user would pass as ``model``.
"""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit, softmax

from tests.support import marketing_models

FAMILIES = {}


def register_family(build=None, *, requires="pymc"):
    """Add ``build`` to ``FAMILIES`` if the package ``requires`` is installed."""

    def register(build):
        if find_spec(requires):
            FAMILIES[build.__name__.removeprefix("build_")] = build
        return build

    return register(build) if build else register


def register_model_body(build):
    """Register a function that adds variables to the model on the context stack."""

    def build_model(rng):
        with pm.Model() as model:
            build(rng)
        return model

    build_model.__name__ = build.__name__
    return register_family(build_model)


def sample_size(rng, low, high):
    """Sample an integer log-uniformly between ``low`` and ``high``."""
    return int(np.exp(rng.uniform(np.log(low), np.log(high))))


def simulate_design(rng, low, high):
    """Return a random design matrix and its true linear predictor."""
    x = rng.normal(size=(sample_size(rng, low, high), sample_size(rng, 3, 12)))
    return x, x @ rng.normal(0, 0.4, x.shape[1])


def simulate_curve(rng, low, high):
    x = np.sort(rng.uniform(0, 10, sample_size(rng, low, high)))[:, None]
    return x, np.sin(x[:, 0]) + 0.4 * np.cos(2.3 * x[:, 0])


def build_matern_covariance():
    length_scale = pm.InverseGamma("length", mu=1.5, sigma=0.6)
    amplitude = pm.HalfNormal("height", 2)
    return amplitude**2 * pm.gp.cov.Matern52(1, length_scale)


def build_scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


@register_model_body
def build_robust_regression(rng):
    x, effect = simulate_design(rng, 1000, 8000)
    mean = pm.Normal("intercept") + pm.Data("x", x) @ pm.Normal("beta", shape=x.shape[1])
    nu = pm.Gamma("nu", 2, 0.1)
    sigma = pm.HalfNormal("sigma")
    pm.StudentT("y", nu=nu, mu=mean, sigma=sigma, observed=effect + rng.standard_t(4, len(x)))


@register_model_body
def build_logistic_regression(rng):
    x, effect = simulate_design(rng, 3000, 30_000)
    logit = pm.Normal("intercept") + x @ pm.Normal("beta", shape=x.shape[1])
    pm.Bernoulli("y", p=pm.math.invlogit(logit), observed=rng.binomial(1, expit(effect)))


@register_model_body
def build_ordered_probit(rng):
    x, effect = simulate_design(rng, 400, 2500)
    level_count = sample_size(rng, 4, 8)
    true_values = np.linspace(-1.3, 1.3, level_count - 1)
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cuts", true_values, 2, transform=ordered, initval=true_values)
    y = true_values.searchsorted(effect + rng.normal(size=len(x)))
    eta = x @ pm.Normal("beta", shape=x.shape[1])
    pm.OrderedProbit("y", eta=eta, cutpoints=cutpoints, compute_p=False, observed=y)


@register_model_body
def build_zero_inflated_counts(rng):
    x, effect = simulate_design(rng, 500, 4000)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + effect))) * (rng.random(len(x)) < 0.75)
    mean = pt.exp(pm.Normal("intercept") + x @ pm.Normal("beta", shape=x.shape[1]))
    psi = pm.Beta("psi", 2, 2)
    alpha = pm.Gamma("alpha", 2, 0.5)
    pm.ZeroInflatedNegativeBinomial("y", psi=psi, mu=mean, alpha=alpha, observed=y)


@register_model_body
def build_marginal_gp(rng):
    x, truth = simulate_curve(rng, 50, 130)
    gp = pm.gp.Marginal(cov_func=build_matern_covariance())
    y = rng.normal(truth, 0.3)
    gp.marginal_likelihood("y", X=x, y=y, sigma=pm.HalfNormal("sigma"))


@register_model_body
def build_latent_gp(rng):
    x, truth = simulate_curve(rng, 20, 45)
    f = pm.gp.Latent(cov_func=build_matern_covariance()).prior("f", X=x)
    pm.Bernoulli("y", logit_p=f, observed=rng.binomial(1, expit(2 * truth)))


@register_model_body
def build_hilbert_space_gp(rng):
    x, truth = simulate_curve(rng, 150, 600)
    f = pm.gp.HSGP(m=[sample_size(rng, 20, 50)], c=1.5, cov_func=build_matern_covariance()).prior(
        "f", X=x
    )
    pm.Normal("y", f, pm.HalfNormal("sigma"), observed=rng.normal(truth, 1))


@register_model_body
def build_lkj_normal(rng):
    dim = sample_size(rng, 3, 9)
    y = rng.normal(size=(sample_size(rng, 200, 1500), dim)) @ (
        np.eye(dim) + rng.random((dim, dim)) / 3
    )
    cholesky, _, _ = pm.LKJCholeskyCov("root", n=dim, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mu", shape=dim), chol=cholesky, observed=y)


@register_model_body
def build_normal_mixture(rng):
    centers = 4.0 * np.arange(sample_size(rng, 2, 6))
    y = rng.normal(rng.choice(centers, sample_size(rng, 400, 2500)))
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", centers, 1, transform=ordered, initval=centers)
    weights = pm.Dirichlet("weights", np.full(len(centers), 5))
    sigma = pm.LogNormal("sigma", 0, 0.3, shape=len(centers))
    pm.NormalMixture("y", w=weights, mu=mu, sigma=sigma, observed=y)


@register_model_body
def build_garch(rng):
    y = [0.0]
    variance = 1.0
    for shock in rng.normal(size=sample_size(rng, 200, 1000)):
        variance = 0.2 + 0.25 * y[-1] ** 2 + 0.55 * variance
        y.append(shock * variance**0.5)
    alpha = pm.Beta("alpha", 2, 4)
    beta = pm.Deterministic("beta", (1 - alpha) * pm.Beta("share", 4, 2))
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, initial_vol=1.0, observed=np.array(y))


@register_model_body
def build_autoregression(rng):
    y = [0.0] * 6
    order = sample_size(rng, 2, 6)
    for shock in rng.normal(size=sample_size(rng, 300, 3000)):
        y.append(0.6 * y[-1] - 0.3 * y[-2] + shock)
    rho = pm.Normal("rho", shape=order + 1)
    initial = pm.Normal.dist(0, 10)
    pm.AR("y", rho, pm.HalfNormal("sigma"), constant=True, init_dist=initial, observed=np.array(y))


@register_model_body
def build_stochastic_volatility(rng):
    truth = np.cumsum(rng.normal(0, 0.2, sample_size(rng, 200, 600)))
    walk = pm.HalfNormal("step", 0.3) * pm.Normal("shocks", shape=len(truth)).cumsum()
    scale = pt.exp((pm.Normal("level") + walk) / 2)
    y = np.exp(truth / 2) * rng.standard_t(8, len(truth))
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=scale, observed=y)


@register_model_body
def build_kalman_filter(rng):
    """Build a local linear trend, with the states marginalized by a Kalman filter."""
    shocks = rng.normal(size=(3, sample_size(rng, 50, 120)))
    y = np.cumsum(np.cumsum(0.2 * shocks[0]) + 0.5 * shocks[1]) + shocks[2]
    sigma = pm.Gamma("sigma", 3, 5, shape=3)
    transition = np.array([[1.0, 1], [0, 1]])

    def update_state(y, mean, covariance, sigma):
        mean = pt.dot(transition, mean)
        covariance = transition @ covariance @ transition.T + pt.diag(sigma[:2] ** 2)
        variance = covariance[0, 0] + sigma[2] ** 2
        error = y - mean[0]
        gain = covariance[:, 0] / variance
        logp = -(pt.log(variance) + error**2 / variance) / 2
        return mean + gain * error, covariance - pt.outer(gain, gain) * variance, logp

    initial = [pt.zeros(2), pt.as_tensor(10 * np.eye(2)), None]
    pm.Potential("y", build_scan(update_state, pt.as_tensor(y), initial, sigma)[2].sum())


@register_model_body
def build_hidden_markov(rng):
    centers = 3.0 * np.arange(sample_size(rng, 2, 4))
    state_count = len(centers)
    y = rng.normal(centers[np.cumsum(rng.random(sample_size(rng, 100, 300)) < 0.15) % state_count])
    transitions = pm.Dirichlet("moves", 1 + 4 * np.eye(state_count))
    mu = pm.Normal("mu", centers, 0.5)
    sigma = pm.LogNormal("sigma", 0, 0.3)
    emission_logp = pm.logp(pm.Normal.dist(mu, sigma), y[:, None])
    forward = build_scan(
        lambda emission, log_forward, transitions: (
            emission + pt.logsumexp(log_forward[:, None] + transitions, axis=0)
        ),
        emission_logp[1:],
        emission_logp[0],
        pt.log(transitions),
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


@register_model_body
def build_predator_and_prey(rng):
    """Build a Lotka-Volterra ODE, integrated by Euler's method."""
    true_values = np.array([0.55, 0.028, 0.8, 0.024])
    step_count = 10 * sample_size(rng, 12, 30)

    def advance_state(prey, predators, rates):
        return (
            prey + 0.05 * prey * (rates[0] - rates[1] * predators),
            predators + 0.05 * predators * (rates[3] * prey - rates[2]),
        )

    trajectory = [(34.0, 6.0)]
    for _ in range(step_count):
        trajectory.append(advance_state(*trajectory[-1], true_values))
    rates, initial = (
        pm.LogNormal(name, np.log(values), 0.1)
        for name, values in (("rates", true_values), ("start", trajectory[0]))
    )
    solution = pt.stack(
        build_scan(advance_state, None, [initial[0], initial[1]], rates, n_steps=step_count), axis=1
    )
    y = rng.lognormal(np.log(trajectory[10::10]), 0.25)
    pm.LogNormal("y", pt.log(solution[9::10]), pm.HalfNormal("sigma"), observed=y)


@register_model_body
def build_ode_solver(rng):
    """Build an ODE that SciPy solves at each draw. It is sampled without gradients."""
    times = np.linspace(0.5, 4, sample_size(rng, 6, 12))
    solver = pm.ode.DifferentialEquation(
        lambda y, _, p: 2 * p[1] - p[0] * y[0], times, n_states=1, n_theta=2, t0=0
    )
    theta = [pm.LogNormal("drag", -1, 0.3), pm.Normal("gravity", 9.8, 0.3)]
    y = rng.normal(49 - 51 * np.exp(-0.4 * times), 2)[:, None]
    pm.Normal("y", solver(y0=[-2], theta=theta), pm.LogNormal("sigma", 0.7, 0.3), observed=y)


@register_model_body
def build_weibull_survival(rng):
    x, effect = simulate_design(rng, 500, 4000)
    times = np.exp(effect) * rng.weibull(1.5, len(x))
    censoring_times = rng.uniform(0.5, 3, len(x))
    scale = pt.exp(pm.Normal("intercept") + x @ pm.Normal("beta", shape=x.shape[1]))
    lifetime = pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale)
    pm.Censored(
        "y",
        lifetime,
        lower=None,
        upper=censoring_times,
        observed=np.minimum(times, censoring_times),
    )


@register_model_body
def build_item_response(rng):
    person_count = sample_size(rng, 150, 500)
    item_count = sample_size(rng, 10, 25)
    y = rng.binomial(1, expit(rng.normal(size=(person_count, 1)) - rng.normal(size=item_count)))
    ability = pm.Normal("ability", shape=person_count)
    difficulty = pm.Normal("difficulty", shape=item_count)
    slope = pm.LogNormal("discrimination", 0, 0.4, shape=item_count)
    pm.Bernoulli("y", logit_p=slope * (ability[:, None] - difficulty), observed=y)


@register_model_body
def build_imputation(rng):
    x, effect = simulate_design(rng, 200, 800)
    masked_x = np.ma.masked_where(rng.random(x.shape) < 0.05, x)
    imputed_x = pm.Normal("x", pm.Normal("centre", shape=x.shape[1]), 1, observed=masked_x)
    mean = pm.Normal("intercept") + imputed_x @ pm.Normal("beta", shape=x.shape[1])
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(effect))


@register_model_body
def build_varying_slopes(rng):
    group_count = sample_size(rng, 30, 120)
    group = rng.integers(group_count, size=12 * group_count)
    x = rng.normal(size=12 * group_count)
    true_values = rng.multivariate_normal([1, 0.5], [[1, 0.3], [0.3, 0.5]], group_count)[group]
    cholesky, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    offsets = (cholesky @ pm.Normal("z", shape=(2, group_count))).T
    effects = pm.Deterministic("effects", pm.Normal("mu", shape=2) + offsets)[group]
    y = rng.normal(true_values[:, 0] + true_values[:, 1] * x)
    pm.Normal("y", effects[:, 0] + effects[:, 1] * x, pm.HalfNormal("sigma"), observed=y)


def add_count_hierarchy(rng, group_count, rows_per_group=5):
    group = rng.integers(group_count, size=rows_per_group * group_count)
    y = rng.poisson(np.exp(rng.normal(0.5, 0.5, group_count))[group])
    effect = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", shape=group_count)
    pm.Poisson("y", pt.exp(effect[group]), observed=y)


@register_model_body
def build_large_hierarchy(rng):
    add_count_hierarchy(rng, sample_size(rng, 2000, 5000))


@register_model_body
def build_many_predictions(rng):
    """Build a model with few parameters and a Deterministic element for each row."""
    x, effect = simulate_design(rng, 2000, 5000)
    logit = pm.Normal("intercept") + x @ pm.Normal("beta", shape=x.shape[1])
    pm.Bernoulli(
        "y", pm.Deterministic("p", pt.sigmoid(logit)), observed=rng.binomial(1, expit(effect))
    )


@register_model_body
def build_spatial_counts(rng):
    side = sample_size(rng, 8, 16)
    coordinates = np.array(list(np.ndindex(side, side)))
    neighbors = (np.abs(coordinates[:, None] - coordinates).sum(axis=-1) == 1).astype(int)
    y = rng.poisson(10 * np.exp(np.sin(coordinates / 2).sum(axis=1) / 2))
    field = pm.HalfNormal("sigma") * pm.ICAR("phi", W=neighbors, zero_sum_stdev=0.05)
    pm.Poisson("y", pt.exp(pm.Normal("intercept", 2) + field), observed=y)


@register_family(requires="bambi")
def build_bambi_mixed_counts(rng):
    import bambi

    group_count = sample_size(rng, 20, 80)
    rows = pd.DataFrame({"g": rng.integers(group_count, size=15 * group_count)}).astype("category")
    rows["x"] = rng.normal(1, 1, len(rows))
    offset, slope = rng.normal([0.5, 0.3], [0.5, 0.3], (group_count, 2))[rows["g"]].T
    rows["y"] = rng.negative_binomial(4, 4 / (4 + np.exp(offset + slope * rows["x"])))
    model = bambi.Model("y ~ x + (x | g)", rows, family="negativebinomial")
    model.build()
    return model


@register_family(requires="bambi")
def build_bambi_categorical(rng):
    import bambi

    rows = pd.DataFrame(rng.normal(size=(sample_size(rng, 300, 1500), 2)), columns=["a", "b"])
    probabilities = softmax(rows.to_numpy() @ rng.normal(size=(2, sample_size(rng, 3, 6))), axis=1)
    rows["y"] = [f"kind {rng.choice(len(p), p=p)}" for p in probabilities]
    model = bambi.Model("y ~ a * b", rows, family="categorical")
    model.build()
    return model


@register_family(requires="pymc_marketing")
def build_media_mix(rng):
    channels = [f"channel_{k}" for k in range(sample_size(rng, 3, 7))]
    return marketing_models.build_media_mix(
        *marketing_models.simulate_weekly_sales(rng, sample_size(rng, 100, 220), channels)
    )


@register_family(requires="pymc_marketing")
def build_lifetime_value(rng):
    from pymc_marketing.clv import BetaGeoModel

    model = BetaGeoModel()
    model.build_model(marketing_models.simulate_customers(rng, sample_size(rng, 1000, 5000)))
    return model


@register_family(requires="pymc_extras")
def build_structural_time_series(rng):
    from pymc_extras.statespace import structural

    shocks = rng.normal(size=(3, sample_size(rng, 40, 80)))
    y = np.cumsum(np.cumsum(0.2 * shocks[0]) + 0.5 * shocks[1]) + shocks[2]
    trend = getattr(structural, "LevelTrend", None) or structural.LevelTrendComponent
    components = trend(name="trend", order=2) + structural.MeasurementError(name="noise")
    statespace = components.build(verbose=False)
    with pm.Model(coords=statespace.coords) as model:
        pm.Deterministic("P0", pm.Gamma("start", 10, 2) * pt.eye(2), dims=("state", "state_aux"))
        pm.Normal("initial_trend", dims="state_trend")
        pm.Gamma("sigma_trend", 3, 5, dims="shock_trend")
        pm.Gamma("sigma_noise", 3, 3)
        dates = pd.date_range("2020", periods=len(y), freq="MS")
        statespace.build_statespace_graph(pd.DataFrame({"data": y}, dates))
    return model


def get_pymc_model(model):
    if isinstance(model, pm.Model):
        return model
    return model.backend.model if hasattr(model, "backend") else model.model


def sample_family(name, model, seed, sample=pm.sample, draws=1000, tune=500):
    """Sample four chains of the family ``name``, with Bambi's ``fit`` for a Bambi model."""
    options = {"draws": draws, "chains": 4, "cores": 2, "random_seed": seed, "progressbar": False}
    options |= {"tune": tune, "compute_convergence_checks": False}
    if name == "ode_solver":
        return sample(model=model, step=pm.DEMetropolisZ(model=model), **options)
    if hasattr(model, "backend"):
        return model.fit(inference_method="nutpie", **options)
    return sample(model=get_pymc_model(model), nuts_sampler="nutpie", **options)
