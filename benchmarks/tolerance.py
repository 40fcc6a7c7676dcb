"""Whether thinning to a tolerance meets it, on posteriors with exact moments."""

import argparse
import logging
import time

import numpy as np
import pandas as pd
import pymc as pm
from scipy import optimize, special

import pymc_stein
from benchmarks.report import report_target
from tests.support.generated_pairs import FAMILIES, ModelQuantityPairs

TOLERANCES = (0.01, 0.02, 0.05)
DIMS = (1, 3, 10, 30, 100)


def generate_posterior(rng, dim):
    """Generate marginals with finite fourth moments, so that each sd has a finite error."""
    distributions = {}
    with pm.Model() as model:
        while len(distributions) < dim:
            kind, arguments, distribution = FAMILIES[rng.choice(list(FAMILIES))](rng)
            if distribution.stats("k") < 6:
                name = f"x{len(distributions)}"
                distributions[name] = distribution
                kind(name, *arguments)
    return ModelQuantityPairs(model, distributions, rng.choice([0, 0, 0.4]), "", {}, {})


def compute_required_random_draws(distributions, tolerance):
    """Return the number of independent draws that meet ``tolerance`` with probability 95%."""
    kurtosis = np.array([marginal.stats("k") for marginal in distributions]) + 3
    unit_errors = np.append(np.ones_like(kurtosis), np.sqrt(kurtosis - 1) / 2)

    def compute_excess_probability(sample_count):
        return special.erf(tolerance * np.sqrt(sample_count / 2) / unit_errors).prod() - 0.95

    return optimize.brentq(compute_excess_probability, 1, 1e9)


def measure_run(pairs, tolerance, rng):
    idata = pairs.sample_idata(4, 1000, rng)
    exact = pairs.distributions
    options = {"progressbar": False, "extend_inferencedata": False}

    def time_thinning(**request):
        start_time = time.perf_counter()
        thinned = pymc_stein.stein_thin(idata.copy(), pairs.model, **request, **options).posterior
        seconds = time.perf_counter() - start_time
        differences = [
            np.abs(
                [thinned[name].mean() - marginal.mean(), thinned[name].std(ddof=1) - marginal.std()]
            )
            / marginal.std()
            for name, marginal in exact.items()
        ]
        return thinned, np.max(differences, axis=0), seconds

    try:
        thinned, errors, seconds = time_thinning(tolerance=tolerance)
    except pymc_stein.SteinError:
        return {"raised": 1}
    thinned_count = thinned.sizes["draw"]
    fixed_size, fixed_size_errors, fixed_size_seconds = time_thinning(draws=thinned_count)
    reported = fixed_size.attrs["largest_mean_error"], fixed_size.attrs["largest_sd_error"]
    return {
        "raised": 0,
        "held": float(errors.max() <= tolerance),
        "kept": thinned_count,
        "fraction of random": thinned_count
        / compute_required_random_draws(exact.values(), tolerance),
        "time / one thinning": seconds / fixed_size_seconds,
        "reported / true error": max(reported) / fixed_size_errors.max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10, help="for each number of dimensions")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    logging.getLogger("pymc.stein").setLevel("ERROR")
    rows = pd.DataFrame(
        {"dims": dim, "tolerance": tolerance, **measure_run(pairs, tolerance, rng)}
        for dim in DIMS
        for pairs in (generate_posterior(rng, dim) for _ in range(options.models))
        for tolerance in TOLERANCES
    )
    aggregations = dict.fromkeys(rows.columns[2:], "median") | {"raised": "mean", "held": "mean"}
    print(rows.groupby(["dims", "tolerance"]).agg(aggregations).round(3).to_string())
    completed = rows.dropna()
    print(completed.describe().round(3).to_string())
    report_target("the tolerance holds in 95% of runs", completed["held"].mean() >= 0.95)
    report_target(
        "at most a tenth of a random subset's draws", (completed["fraction of random"] <= 0.1).all()
    )
    report_target("at most three times one thinning", (completed["time / one thinning"] <= 3).all())


if __name__ == "__main__":
    main()
