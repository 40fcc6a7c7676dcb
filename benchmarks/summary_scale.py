"""The time of summary beside ArviZ's, and the gain on a sum over 10,000 parameters."""

from functools import partial

import arviz as az
import numpy as np
import pymc as pm

import pymc_stein
from benchmarks.posteriors import POSTERIORS
from benchmarks.report import compute_geometric_mean, measure_min_time, print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments
from tests.support.helpers import make_idata

SAMPLE_COUNT = 4000
PARAMETER_COUNT = 10_000


def build_gammas(dim, rng):
    """Add a variable to the model; return it, the exact mean of its sum, and a sampler."""
    shapes = rng.uniform(1, 10, dim)
    return (
        pm.Gamma("x", shapes, 1),
        shapes.sum(),
        lambda: {"x": rng.gamma(shapes, size=(SAMPLE_COUNT, dim))},
    )


def build_betas(dim, rng):
    a, b = rng.uniform(1, 20, (2, dim))
    return (
        pm.Beta("x", a, b),
        (a / (a + b)).sum(),
        lambda: {"x": rng.beta(a, b, (SAMPLE_COUNT, dim))},
    )


def build_lognormals(dim, rng):
    scales = rng.uniform(0.05, 0.4, dim)
    mean = np.exp(scales**2 / 2).sum()
    return (
        pm.LogNormal("x", 0, scales),
        mean,
        lambda: {"x": rng.lognormal(0, scales, (SAMPLE_COUNT, dim))},
    )


def build_students(dim, rng):
    degrees_of_freedom = rng.uniform(5, 30, dim)
    return (
        pm.StudentT("x", degrees_of_freedom),
        0,
        lambda: {"x": rng.standard_t(degrees_of_freedom, (SAMPLE_COUNT, dim))},
    )


def build_hierarchy(dim, rng):
    """Build a centered hierarchy whose hyperpriors are as narrow as a typical posterior."""
    sd = dim**-0.5
    x = pm.Normal("x", pm.Normal("mu", 0, sd), pm.LogNormal("tau", 0, sd), shape=dim)

    def sample_draws():
        mu = sd * rng.normal(size=SAMPLE_COUNT)
        tau = rng.lognormal(0, sd, SAMPLE_COUNT)
        return {
            "mu": mu,
            "tau": tau,
            "x": rng.normal(mu[:, None], tau[:, None], (SAMPLE_COUNT, dim)),
        }

    return x, 0, sample_draws


def report_sum_gains(replicate_count, rng):
    rows = {}
    for family in (build_gammas, build_betas, build_lognormals, build_students, build_hierarchy):
        with pm.Model() as model:
            x, truth, sample_draws = family(PARAMETER_COUNT, rng)
        runs = [
            pm.zvcv(make_idata(sample_draws()), model, x.sum(), progressbar=False).summary().iloc[0]
            for _ in range(replicate_count)
        ]
        mean, mcse, _, plain_mcse, _ = np.transpose(runs)
        # The draws are independent, so the plain mean's MCSE is its real error.
        rows[family.__name__.removeprefix("build_")] = {
            "gain": min(np.mean(plain_mcse**2) / np.mean((mean - truth) ** 2), 10_000),
            "claimed gain": min(np.median(plain_mcse / mcse) ** 2, 10_000),
            "coverage": np.mean(np.abs(mean - truth) < 1.96 * mcse),
        }
    gains = print_table(f"A sum over {PARAMETER_COUNT:,} parameters", rows, mean=False)["gain"]
    report_target(
        f"a gain of 100 (geometric mean {compute_geometric_mean(gains):.0f})",
        compute_geometric_mean(gains) >= 100,
    )


def report_times(options, rng):
    cases = {}
    for name in options.models:
        runs = CachedRuns(name, options.data, options.cache)
        cases[name] = runs.load_replicate(options.first_seed), runs.model
    for dim in (100, *rng.integers([1000, 2000], [2000, 4000])):
        with pm.Model() as model:
            cases[f"{dim:,} gammas"] = make_idata(build_gammas(dim, rng)[2]()), model
    rows = {}
    for name, (idata, model) in cases.items():
        pymc_stein.compute_scores(idata, model, progressbar=False)
        stein_seconds, table = measure_min_time(partial(pymc_stein.summary, idata, model))
        rows[name] = {
            "elements": len(table),
            "eti (s)": stein_seconds,
            "ArviZ (s)": measure_min_time(partial(az.summary, idata))[0],
        }
        if len(table) <= 100:
            rows[name]["hdi (s)"] = measure_min_time(
                partial(pymc_stein.summary, idata, model, ci_kind="hdi")
            )[0]
    table = print_table("summary, with cached scores", rows, mean=False)
    small = table[table["elements"] <= 100]
    large = table[table["elements"] >= 1000]
    for kind in ("eti", "hdi"):
        report_target(
            f"up to 100 elements in under a second, {kind}", small[f"{kind} (s)"].max() < 1
        )
    report_target(
        "thousands in twice ArviZ's time", (large["eti (s)"] < 2 * large["ArviZ (s)"]).all()
    )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, 8, POSTERIORS)
    generator = np.random.default_rng(arguments.first_seed)
    report_times(arguments, generator)
    if arguments.replicates:
        report_sum_gains(arguments.replicates, generator)
