"""How often stein_test rejects correct draws, and how often it catches and names a fault."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm

from benchmarks.false_refusals import TARGET_DISTRIBUTIONS, sample_autoregression
from benchmarks.report import print_table, report_target
from benchmarks.runs import DEFAULT_CACHE_DIRECTORY, CachedRuns, compile_model
from pymc_stein import compute_scores, core
from tests.support.helpers import compute_normal_logp, make_idata, run_metropolis

DIM = 10
CORRELATED_COVARIANCE = np.full((DIM, DIM), 0.5) + 0.5 * np.eye(DIM)


def sample_random_walk(dim, step, rng):
    x = run_metropolis(compute_normal_logp, rng.normal(size=(4, dim)), step, 1000, rng)
    return x, -x


def sample_transformed(transform, dim, correlation, rng):
    return transform(sample_autoregression(rng, 4, 1000, correlation, dim))[:2]


def sample_nuts(model, rng):
    seed = int(rng.integers(2**31))
    options = {"chains": 4, "tune": 400, "target_accept": 0.9, "progress_bar": False}
    scores = compute_scores(nutpie.sample(compile_model(model), seed=seed, **options), model)
    return scores["position"].values, scores["score"].values


def make_correct_samplers(data_directory):
    samplers = {
        f"Metropolis, {dim} dims": partial(sample_random_walk, dim, step)
        for dim, step in ((1, 0.55), (5, 1.0), (10, 0.75))
    }
    for name, (transform, dim) in TARGET_DISTRIBUTIONS.items():
        for rho in (0, 0.9):
            samplers[f"{name}, {dim} dims, lag one {rho}"] = partial(
                sample_transformed, transform, dim, rho
            )
    for name in ("admissions_4", "eight_schools", "poisson_rates") if data_directory else ():
        samplers[f"NUTS, {name}"] = partial(
            sample_nuts, CachedRuns(name, data_directory, DEFAULT_CACHE_DIRECTORY).model
        )
    return samplers


def fit_mean_field():
    """Fit mean-field ADVI, and return a function that samples from the approximation."""
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(DIM), CORRELATED_COVARIANCE)
        fit = pm.fit(30_000, random_seed=0, progressbar=False)
    center = fit.mean.eval()
    sd = fit.std.eval()
    return lambda rng: make_idata({"x": rng.normal(center, sd, (4000, DIM))}, model)


def make_faulty_samplers():
    """Return (sampler, expected fault) by label. Each fault involves coordinate 0."""
    first_axis = np.eye(DIM)[0]
    sample_advi = fit_mean_field()
    samplers = {}
    for label, covariance in (("independent", np.eye(DIM)), ("correlated", CORRELATED_COVARIANCE)):

        def sample_faulty(rng, shift=0.0, scale=1.0, covariance=covariance):
            x = rng.multivariate_normal(np.zeros(DIM), covariance, (4, 1000))
            x = x * scale**first_axis + shift * first_axis
            return x, -x @ np.linalg.inv(covariance)

        samplers[f"shift of 0.2 sd, {label}"] = partial(sample_faulty, shift=0.2), "shifted"
        samplers[f"scale times 0.8, {label}"] = partial(sample_faulty, scale=0.8), "too narrow"
        samplers[f"scale times 1.2, {label}"] = partial(sample_faulty, scale=1.2), "too wide"

    def sample_fitted(rng):
        x = sample_advi(rng).posterior["x"].values
        return x, -x @ np.linalg.inv(CORRELATED_COVARIANCE)

    return samplers | {"mean-field ADVI": (sample_fitted, "correlation missed")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="adds NUTS on the benchmark's models")
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    rows = {}
    for label, sample in make_correct_samplers(arguments.data).items():
        draws = [sample(rng) for _ in range(arguments.replicates)]
        x = draws[0][0][..., 0]
        rows[label] = {
            "lag one": np.corrcoef(x[:, 1:].ravel(), x[:, :-1].ravel())[0, 1],
            "rejected": np.mean(
                [core.stein_test(*arrays, random_seed=rng).pvalue < 0.05 for arrays in draws]
            ),
        }
    table = print_table("Correct runs of 4 × 1,000 draws, at level 0.05", rows, mean=False)
    report_target("2% to 8% rejected", table["rejected"].between(0.02, 0.08).all())
    rows = {}
    for label, (sample, fault) in make_faulty_samplers().items():
        tests = [core.stein_test(*sample(rng), random_seed=rng) for _ in range(100)]
        is_named = [
            any(finding.fault == fault and 0 in finding.coordinates for finding in test.findings)
            for test in tests
        ]
        has_other_findings = [
            any(finding.fault != fault or 0 not in finding.coordinates for finding in test.findings)
            for test in tests
        ]
        rows[label] = {
            "caught": np.mean([test.pvalue < 0.05 for test in tests]),
            "named": np.mean(is_named),
            "also named more": np.mean(has_other_findings),
        }
    table = print_table("Faults in 10 dimensions, 100 runs each", rows, mean=False)
    report_target("caught 95% of the time", (table["caught"] >= 0.95).all())


if __name__ == "__main__":
    main()
