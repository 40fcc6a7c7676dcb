"""Quantiles and HDIs of marginals with gaps, point masses, lattices and up to three modes.

With --smooth, the gains over the plain estimates on smooth marginals instead.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.report import compute_geometric_mean, print_table, report_target
from pymc_stein import SteinError
from tests.support.generated_marginals import IRREGULAR, SMOOTH, measure_errors

EPSILON = 1e-9
# Quantities in a call. Up to 60 quantiles are refined in a second round, and more are not.
QUANTITY_COUNTS = (4, 20)
DRAW_COUNTS = (1000, 100)


def summarize_errors(errors):
    """Compute the coverage, and compare the errors with the plain ones, for rows of one kind.

    A few jumps across a gap dominate the squared errors, so their paired differences are tested
    both as they are and as fractions of each pair's sum. The larger z-score is reported.
    """
    error = errors["error"].where(errors["error"] > EPSILON, 0)
    plain_error = errors["plain_error"].where(errors["plain_error"] > EPSILON, 0)
    excess = error**2 - plain_error**2
    relative_excess = (excess / (error**2 + plain_error**2)).fillna(0)
    return {
        "entries": len(errors),
        "% beyond 4 MCSE": 100 * (error > 4 * errors["mcse"]).mean(),
        "% within 1.96": 100 * (error <= 1.96 * errors["mcse"]).mean(),
        "MSE / plain": (error**2).sum() / max((plain_error**2).sum(), EPSILON),
        "z of excess": max(
            differences.mean() / max(differences.sem(), EPSILON)
            for differences in (excess, relative_excess)
        ),
    }


def report_irregular(replicate_count, seed):
    frames = []
    settings = product(
        range(replicate_count), IRREGULAR, QUANTITY_COUNTS, DRAW_COUNTS, (False, True)
    )
    for index, (_, kind, quantity_count, draw_count, is_autocorrelated) in enumerate(settings):
        rng = np.random.default_rng([seed, index])
        try:
            errors = measure_errors(
                IRREGULAR[kind], rng, quantity_count, draw_count, 1, is_autocorrelated
            )
        except SteinError as error:
            print(
                f"Rejected: {kind}, {quantity_count=}, {draw_count=}, "
                f"{is_autocorrelated=}: {error!s:.50}"
            )
            continue
        frames.append(errors.assign(kind=kind, length=draw_count, autocorrelated=is_autocorrelated))
    errors = pd.concat(frames, ignore_index=True)
    tables = [
        print_table(
            f"By {keys}",
            {key: summarize_errors(group) for key, group in errors.groupby(keys)},
            mean=False,
        )
        for keys in ("kind", ["kind", "statistic"], ["length", "autocorrelated"])
    ]
    miss_percentages = tables[0]["% beyond 4 MCSE"]
    report_target(
        f"under 0.5% beyond 4 MCSE (mean {miss_percentages.mean():.2f}%, "
        f"worst kind {miss_percentages.max():.2f}%)",
        miss_percentages.max() < 0.5,
    )
    report_target(
        "no kind worse than the plain estimate beyond noise", tables[1]["z of excess"].max() < 3
    )
    return errors


def report_smooth(replicate_count, seed):
    rows = {}
    for index, (draw_count, kind) in enumerate(product(DRAW_COUNTS, SMOOTH)):
        rng = np.random.default_rng([seed, index])
        errors = measure_errors(SMOOTH[kind], rng, QUANTITY_COUNTS[0], draw_count, replicate_count)
        squares = errors[["error", "plain_error"]] ** 2
        totals = squares.groupby([errors["statistic"], errors["entry"]]).sum()
        gains = (
            (totals["plain_error"] / totals["error"])
            .groupby("statistic")
            .agg(compute_geometric_mean)
        )
        coverage = (errors["error"] <= 1.96 * errors["mcse"]).mean()
        rows[f"{kind}, 4 x {draw_count}"] = {**gains, "coverage": coverage}
    print_table("The plain estimate's squared error over ours", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--smooth", action="store_true")
    options = parser.parse_args()
    (report_smooth if options.smooth else report_irregular)(options.replicates, options.seed)
