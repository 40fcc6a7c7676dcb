"""Thinning against a random subset, on generated quantities that it does not optimize."""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

import pymc_stein
from benchmarks.report import compute_geometric_mean, report_target
from tests.support.generated_extremes import CASE_KINDS, ExtremesCase
from tests.support.helpers import make_idata

SAMPLE_COUNT = 4000
MAX_ERROR_RATIO = 1.25


def measure_error_ratios(case, replicate_count, rng):
    errors = []
    for _ in range(replicate_count):
        draws = case.sample_draws(SAMPLE_COUNT, rng)
        thinned = pymc_stein.stein_thin(
            make_idata(draws), case.model, case.thinned_count, progressbar=False
        )
        errors.append(
            case.compute_relative_errors(
                {name: thinned.posterior[name].values[0] for name in draws}
            )
        )
    for quantity, ratio, noise in zip(
        case.quantities, np.mean(errors, axis=0), case.noise, strict=True
    ):
        # The p-value of the ratio, under the null hypothesis that it equals MAX_ERROR_RATIO.
        shape = replicate_count / noise
        pvalue = stats.gamma(shape, scale=MAX_ERROR_RATIO / shape).sf(ratio)
        yield case.kind, case.dim, case.thinned_count, quantity.kind, ratio, pvalue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriors", type=int, default=48)
    parser.add_argument("--replicates", type=int, default=30)
    parser.add_argument("--seed", type=int, default=int(np.random.default_rng().integers(10**6)))
    options = parser.parse_args()
    rows = []
    print(f"The posteriors come from --seed {options.seed}.")
    for index in range(options.posteriors):
        rng = np.random.default_rng([options.seed, index])
        rows += measure_error_ratios(
            ExtremesCase.from_rng(rng, CASE_KINDS[index % len(CASE_KINDS)]), options.replicates, rng
        )
    table = pd.DataFrame(rows, columns=["posterior", "dims", "kept", "quantity", "ratio", "pvalue"])
    print("Squared error over a random subset's; ratios under 0.001 count as that in the means")
    for by in ("quantity", "posterior"):
        ratios = table["ratio"].clip(1e-3).groupby(table[by])
        print(f"\n{ratios.agg(['size', compute_geometric_mean, 'max']).round(3).to_string()}")
    print(f"\n{table.nsmallest(8, 'pvalue').round(4).to_string(index=False)}")
    exceedance_count = (table["ratio"] > MAX_ERROR_RATIO).sum()
    description = (
        f"none of {len(table)} over {MAX_ERROR_RATIO} beyond noise "
        f"({exceedance_count} are over it as measured)"
    )
    report_target(description, table["pvalue"].min() > 0.05 / len(table))


if __name__ == "__main__":
    main()
