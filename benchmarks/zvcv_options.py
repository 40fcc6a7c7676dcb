"""Squared error and coverage of zvcv with a custom basis and with importance weights."""

import numpy as np
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.report import print_table, report_target
from pymc_stein import core

SAMPLE_COUNT = 4000
REPLICATE_COUNT = 30


def summarize_estimates(estimates, truth):
    means = np.array([estimate.mean for estimate in estimates])
    mcse = np.array([estimate.mcse for estimate in estimates])
    return {
        "squared error": np.mean((means - truth) ** 2),
        "coverage": np.mean(np.abs(means - truth) <= 1.96 * mcse),
    }


def build_fourier_basis(x):
    angle = 4 * x.sum()
    return [pt.sin(angle), pt.cos(angle)]


def report_custom_basis(rng):
    """Estimate the mean of cos(4 Σx), for three log-gamma coordinates."""
    truth = ((special.gamma(8 + 4j) / special.gamma(8)) ** 3).real
    runs = [np.log(rng.gamma(8, size=(SAMPLE_COUNT, 3))) for _ in range(REPLICATE_COUNT)]
    methods = {"order=4": {"order": 4}, "default": {}, "basis": {"basis": build_fourier_basis}}
    rows = {
        name: summarize_estimates(
            [core.zvcv(np.cos(4 * x.sum(1)), x, 8 - np.exp(x), **options) for x in runs], truth
        )
        for name, options in methods.items()
    }
    table = print_table("An oscillating quantity", rows, mean=False)
    errors = table["squared error"]
    report_target(
        "the basis has 10 times less", (errors.drop("basis") > 10 * errors["basis"]).all()
    )
    report_target("coverage of at least 90%", table.loc["basis", "coverage"] >= 0.9)


def report_importance_weights(rng):
    """Estimate two moments of three log-gamma coordinates from weighted Student-t draws."""
    mean = special.digamma(3)
    proposal = stats.t(5, 0.8, 0.8)
    truth = np.repeat([mean, special.polygamma(1, 3) + mean**2], 3)
    methods = {"default": {}, "order=2, penalty=None": {"order": 2, "penalty": None}}
    estimates = {name: [] for name in methods}
    for _ in range(REPLICATE_COUNT):
        x = proposal.rvs((SAMPLE_COUNT, 3), random_state=rng)
        weights = special.softmax((3 * x - np.exp(x) - proposal.logpdf(x)).sum(axis=1))
        for name, options in methods.items():
            estimates[name].append(
                core.zvcv(np.hstack([x, x**2]), x, 3 - np.exp(x), weights=weights, **options)
            )
    rows = {name: summarize_estimates(estimates[name], truth) for name in methods}
    table = print_table("With importance weights", rows, mean=False)
    report_target("coverage of at least 90%", (table["coverage"] >= 0.9).all())


if __name__ == "__main__":
    for part in (report_importance_weights, report_custom_basis):
        part(np.random.default_rng(0))
