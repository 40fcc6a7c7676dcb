"""zvcv and stein_thin on hierarchical models of 1,000 parameters, against quadrature."""

import time
from itertools import product

import numpy as np
import pymc as pm
from scipy import special
from scipy.spatial.distance import cdist

import pymc_stein
from benchmarks.posteriors import Posterior
from benchmarks.reference import compute_correlations, flatten_chains, stack_variables
from benchmarks.report import compute_geometric_mean, print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments

GROUP_COUNT = 996
THINNED_COUNT = 100
EFFECT_GRID = np.linspace(-6, 6, 97)


class Hierarchy:
    """Groups of 3 to 12 rows, with an intercept each and one shared slope."""

    def __init__(self, likelihood, is_centered):
        rng = np.random.default_rng(7)
        self.likelihood = likelihood
        self.is_centered = is_centered
        self.group = np.repeat(np.arange(GROUP_COUNT), rng.integers(3, 13, GROUP_COUNT))
        self.covariate = rng.normal(size=len(self.group)) + rng.normal(size=GROUP_COUNT)[self.group]
        location = rng.normal(0.4, 1, GROUP_COUNT)[self.group] + 0.5 * self.covariate
        is_gaussian = likelihood == "gaussian"
        self.y = rng.normal(location) if is_gaussian else rng.binomial(1, special.expit(location))
        self.hyperparameters = ["mu", "beta", "tau"]
        if is_gaussian:
            self.hyperparameters.append("sigma")
        with pm.Model() as self.model:
            mu = pm.Normal("mu")
            beta = pm.Normal("beta")
            tau = pm.HalfNormal("tau")
            if is_centered:
                effect = pm.Normal("effect", mu, tau, shape=GROUP_COUNT)
            else:
                effect = mu + tau * pm.Normal("effect", 0, 1, shape=GROUP_COUNT)
            location = effect[self.group] + beta * self.covariate
            if is_gaussian:
                pm.Normal("y", location, pm.HalfNormal("sigma"), observed=self.y)
            else:
                pm.Bernoulli("y", logit_p=location, observed=self.y)

    def compute_moments(self, draws):
        """Compute the means and sds of the hyperparameters, then the effects, by quadrature.

        The mean and covariance of the hyperparameter ``draws`` position the nodes.
        """
        nodes, node_weights = np.polynomial.hermite_e.hermegauss(5)
        cholesky = np.linalg.cholesky(np.cov(draws.T))
        log_weights = []
        values = []
        for index in map(list, product(range(5), repeat=len(cholesky))):
            point = draws.mean(axis=0) + cholesky @ nodes[index]
            log_likelihood, effect_moments = self.integrate_effects(*point)
            log_prior = -point @ point / 2
            log_weights.append(
                np.log(node_weights[index]).sum()
                + (nodes[index] ** 2).sum() / 2
                + log_prior
                + log_likelihood
            )
            values.append(np.hstack([[point, point**2], effect_moments]))
        mean, second_moment = np.tensordot(special.softmax(log_weights), values, 1)
        return mean, np.sqrt(second_moment - mean**2)

    def integrate_effects(self, mu, beta, tau, sigma=None):
        """Return the marginal log likelihood, and the effects' first two conditional moments."""
        theta = mu + tau * EFFECT_GRID
        location = theta + beta * self.covariate[:, None]
        y = self.y[:, None]
        if sigma is None:
            row_logp = special.log_expit((2 * y - 1) * location)
        else:
            row_logp = -((y - location) ** 2) / (2 * sigma**2) - np.log(sigma)
        group_logp = (
            np.add.reduceat(row_logp, np.searchsorted(self.group, range(GROUP_COUNT)))
            - EFFECT_GRID**2 / 2
        )
        effect = theta if self.is_centered else EFFECT_GRID
        moments = np.array([effect, effect**2]) @ special.softmax(group_logp, axis=1).T
        return special.logsumexp(group_logp, axis=1).sum(), moments


MODELS = {
    f"{likelihood}_{'centred' if is_centered else 'non_centred'}": (likelihood, is_centered)
    for likelihood, is_centered in product(("gaussian", "logistic"), (True, False))
}


def compute_subset_errors(selected, reference_draws):
    """Compute the errors of the standardized draws ``selected``.

    ``reference_draws``, from other replicates, are the reference where quadrature gives none.
    """
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    is_below = selected[..., None] < np.quantile(reference_draws, levels, axis=0).T
    reference_sample = reference_draws[:: len(reference_draws) // 2000]
    mean_distance = cdist(reference_sample[::2], reference_sample[1::2]).mean()
    return {
        "means": np.mean(selected.mean(axis=0) ** 2),
        "sds": np.mean((selected.std(axis=0) - 1) ** 2),
        "probabilities": np.mean((is_below.mean(axis=0) - levels) ** 2),
        "energy": 2 * cdist(selected, reference_sample).mean()
        - cdist(selected, selected).mean()
        - mean_distance,
        "correlations": np.mean(
            (compute_correlations(selected) - compute_correlations(reference_draws)) ** 2
        ),
    }


def measure_accuracy(hierarchy, runs, seeds):
    names = [*hierarchy.hyperparameters, "effect"]
    hyperparameter_count = len(hierarchy.hyperparameters)
    replicates = [runs.load_replicate(seed) for seed in seeds]
    draws = [flatten_chains(stack_variables(idata, names)) for idata in replicates]
    mean, sd = hierarchy.compute_moments(np.vstack(draws)[:, :hyperparameter_count])
    errors = []
    mcse = []
    seconds = []
    thinned_errors = []
    random_errors = []
    for index, idata in enumerate(replicates):
        start_time = time.perf_counter()
        estimate = pymc_stein.zvcv(idata, runs.model, var_names=names, progressbar=False)
        zvcv_end_time = time.perf_counter()
        thinned = pymc_stein.stein_thin(idata.copy(), runs.model, THINNED_COUNT, progressbar=False)
        seconds.append([zvcv_end_time - start_time, time.perf_counter() - zvcv_end_time])
        table = estimate.summary()
        errors.append([(table[name] - mean) / sd for name in ("mean", "plain_mean")])
        mcse.append(table["mcse"] / sd)
        reference_draws = (np.vstack([*draws[index + 1 :], *draws[:index]][:3]) - mean) / sd
        subset = np.random.default_rng(index).choice(draws[index], THINNED_COUNT, replace=False)
        for record, selected in (
            (thinned_errors, flatten_chains(stack_variables(thinned, names))),
            (random_errors, subset),
        ):
            record.append(compute_subset_errors((selected - mean) / sd, reference_draws))
    zvcv_mse, plain_mse = np.mean(np.square(errors), axis=0)
    gains = {
        "overall": plain_mse.mean() / zvcv_mse.mean(),
        "typical": compute_geometric_mean(plain_mse / zvcv_mse),
        **dict(zip(names, (plain_mse / zvcv_mse)[:hyperparameter_count], strict=False)),
        "coverage": np.mean(np.abs(errors)[:, 0] < 1.96 * np.array(mcse)),
        "seconds": np.median(seconds, axis=0)[0],
    }
    ratios = {
        metric: sum(entry[metric] for entry in random_errors)
        / sum(entry[metric] for entry in thinned_errors)
        for metric in thinned_errors[0]
    }
    return gains, ratios | {"seconds": np.median(seconds, axis=0)[1]}


def main():
    arguments = parse_arguments(__doc__, replicates=12, models=MODELS)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    gains = {}
    ratios = {}
    for name in arguments.models:
        hierarchy = Hierarchy(*MODELS[name])
        runs = CachedRuns(name, None, arguments.cache, Posterior(hierarchy.model))
        gains[name], ratios[name] = measure_accuracy(hierarchy, runs, seeds)
    table = print_table("Squared error of the plain mean over that of zvcv", gains, mean=False)
    report_target("50 times overall", (table["overall"] >= 50).all())
    min_gain = table.filter(["mu", "beta", "tau", "sigma"]).min(axis=None)
    report_target("3 times on each hyperparameter", min_gain >= 3)
    report_target("under 3 s, scores included", (table["seconds"] < 3).all())
    table = print_table("Error of a random subset over that of thinning", ratios, mean=False)
    report_target("better on every measure", (table.drop(columns="seconds") > 1).all(axis=None))


if __name__ == "__main__":
    main()
