"""Default thinning of draws that are biased, start far away, have several modes or mix slowly."""

import numpy as np
import pymc as pm

import pymc_stein
from benchmarks.report import print_table, report_target
from pymc_stein import core
from tests.support.helpers import compute_normal_logp, evaluate_mixture, run_metropolis

REPLICATE_COUNT = 20
THINNED_COUNT = 100
RUN_SHAPE = (4, 1000)


def thin_draws(x, score, logp):
    return x.reshape(-1, x.shape[-1])[core.thin(x, score, THINNED_COUNT, logp=logp)]


def compute_max_errors(standardized_subsets):
    subsets = np.array(standardized_subsets)
    return {
        "mean error": np.abs(subsets.mean(axis=1)).max(),
        "sd error": np.abs(subsets.std(axis=1) - 1).max(),
    }


def measure_gaussian_errors(make_draws):
    chains = (make_draws() for _ in range(REPLICATE_COUNT))
    return compute_max_errors([thin_draws(x, -x, compute_normal_logp(x)) for x in chains])


def measure_warmup_errors(dim):
    """Thin NUTS runs on Gamma(5, 1) variables that start 50 standard deviations away."""
    with pm.Model():
        pm.Gamma("rate", 5, 1, shape=dim)
        step = pm.NUTS()
        subsets = []
        for seed in range(REPLICATE_COUNT):
            idata = pm.sample(
                500,
                tune=500,
                chains=4,
                cores=1,
                step=step,
                initvals={"rate": np.full(dim, 5 + 50 * 5**0.5)},
                discard_tuned_samples=False,
                random_seed=seed,
                quiet=True,
                progressbar=False,
                compute_convergence_checks=False,
            )
            thinned = pymc_stein.stein_thin(idata, draws=THINNED_COUNT, include_warmup=True)
            subsets.append((thinned.posterior["rate"].values[0] - 5) / 5**0.5)
    return compute_max_errors(subsets)


def report_biased_draws(rng):
    rows = {}
    for dim in (1, 3, 10):
        rows[f"NUTS with warm-up, {dim} dims"] = measure_warmup_errors(dim)
        start = np.full((4, dim), 50 / dim**0.5)
        rows[f"Metropolis from 50 sd, {dim} dims"] = measure_gaussian_errors(
            lambda start=start, dim=dim: run_metropolis(
                compute_normal_logp, start, 2.4 / dim**0.5, 1000, rng
            )
        )
        for width in (0.7, 0.85, 1.2, 1.5):
            rows[f"{width} times as wide, {dim} dims"] = measure_gaussian_errors(
                lambda width=width, dim=dim: width * rng.normal(size=(*RUN_SHAPE, dim))
            )
    table = print_table(
        "Worst error over replicates and coordinates, in posterior sds", rows, mean=False
    )
    report_target("means within 0.1 and sds within 10%", (table < 0.1).all(axis=None))


def report_mode_weights(rng):
    rows = {}
    for dim in (1, 10):
        for label in ("well mixed", "two chains in each"):
            fractions = []
            for _ in range(REPLICATE_COUNT):
                x = rng.normal(size=(*RUN_SHAPE, dim))
                mode_centers = rng.choice([-4, 4], RUN_SHAPE, p=[0.2, 0.8])
                x[..., 0] += mode_centers if label == "well mixed" else [[-4], [-4], [4], [4]]
                logp, score = evaluate_mixture(x)
                fractions.append((thin_draws(x, score, logp)[:, 0] < 0).mean())
            rows[f"{label}, {dim} dims"] = {"min": min(fractions), "max": max(fractions)}
    table = print_table("Fraction of the thinned draws in the 20% mode", rows, mean=False)
    report_target("within 0.03", (abs(table - 0.2) < 0.0301).all(axis=None))


def report_slow_chains(rng):
    rows = {}
    for step in (0.05, 0.15, 0.33):
        thinned_subsets = []
        random_subsets = []
        for _ in range(REPLICATE_COUNT):
            x = run_metropolis(compute_normal_logp, rng.normal(size=(4, 50)), step, 1000, rng)
            thinned_subsets.append(thin_draws(x, -x, compute_normal_logp(x)))
            random_subsets.extend(x.reshape(-1, 50)[rng.integers(4000, size=(10, THINNED_COUNT))])
        means, sds = (
            [
                np.mean((statistic(subsets, axis=1) - truth) ** 2)
                for subsets in (random_subsets, thinned_subsets)
            ]
            for statistic, truth in ((np.mean, 0), (np.std, 1))
        )
        rows[f"step {step}"] = {"means": means[0] / means[1], "sds": sds[0] / sds[1]}
    table = print_table(
        "Metropolis in 50 dims: error of a random subset over ours", rows, mean=False
    )
    report_target("no worse than a random subset", (table >= 1).all(axis=None))


def main():
    rng = np.random.default_rng(0)
    for report in (report_mode_weights, report_slow_chains, report_biased_draws):
        report(rng)


if __name__ == "__main__":
    main()
