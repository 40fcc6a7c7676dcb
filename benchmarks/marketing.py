"""Return on ad spend, a budget and lifetime values with pymc-marketing, each against a long run."""

import argparse
import copy
import time
import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
from pymc_marketing import clv

import pymc_stein
from tests.support.marketing_models import (
    build_media_mix,
    compute_return_on_spend,
    simulate_customers,
    simulate_weekly_sales,
)

THINNED_COUNT = 100
DRAW_COUNT = 1000
FITTED_CUSTOMER_COUNT = 2500
SAMPLE_DIMS = ["chain", "draw"]


def split_runs(model, run_count):
    """Split one long fit into ``run_count`` runs of 4 × 1,000 draws."""
    for start_time in range(0, run_count * DRAW_COUNT, DRAW_COUNT):
        yield model.idata.isel(
            draw=slice(start_time, start_time + DRAW_COUNT), missing_dims="ignore"
        )


def copy_with_draws(model, idata):
    model = copy.copy(model)
    model.idata = idata
    return model


def make_subset_selectors(idata, model):
    """Return a closure for each way to select draws, so that the selection can be timed."""
    return {
        "all 4,000": lambda: idata,
        "every 40th": lambda: idata.isel(
            draw=slice(None, None, 4 * DRAW_COUNT // THINNED_COUNT), missing_dims="ignore"
        ),
        "100 kept": lambda: pm.stein_thin(idata, model, THINNED_COUNT, extend_inferencedata=False),
    }


def compare_subsets(title, evaluate, runs, truth, scale):
    """Print the error, time and memory of ``evaluate`` for each way to select draws.

    ``runs`` holds, for each run, the selectors of each model that ``evaluate`` takes.
    """
    rows = []
    for run in runs:
        for name in run[0]:
            start_time = time.perf_counter()
            draws = [selectors[name]() for selectors in run]
            selection_end_time = time.perf_counter()
            error = (evaluate(*draws) - truth) / scale
            seconds = {
                "selection": selection_end_time - start_time,
                "evaluation": time.perf_counter() - selection_end_time,
            }
            rows.append({"draws": name, "error": np.mean(error**2), **seconds})
    table = pd.DataFrame(rows).groupby("draws", sort=False)
    table = table.median().assign(error=table["error"].mean() ** 0.5)
    for name in table.index:
        draws = [selectors[name]() for selectors in runs[0]]
        tracemalloc.start()
        evaluate(*draws)
        table.loc[name, "MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    print(f"\n{title}\n{table.to_string(float_format='{:.3g}'.format)}", flush=True)


def report_media_mix(rng, run_count):
    x, y = simulate_weekly_sales(rng)
    mmm = build_media_mix(x, y)
    mmm.fit(
        x,
        y,
        draws=DRAW_COUNT * run_count,
        chains=4,
        target_accept=0.95,
        random_seed=0,
        progressbar=False,
    )
    runs = list(split_runs(mmm, run_count))

    def estimate_plain(idata):
        spend = idata.constant_data["channel_data"]
        roas = compute_return_on_spend(
            idata.posterior["channel_contribution_original_scale"], spend
        )
        bounds = roas.quantile([0.03, 0.97], SAMPLE_DIMS).transpose("quantile", ...)
        return np.vstack([roas.mean(SAMPLE_DIMS), bounds]), roas.std(SAMPLE_DIMS).values

    def estimate_zvcv(idata):
        table = pymc_stein.summary(
            idata, mmm, {"roas": compute_return_on_spend}, ci_prob=0.94, ci_kind="eti"
        )
        return table[["mean", "eti94_lb", "eti94_ub"]].values.T

    truth, sd = estimate_plain(mmm.idata)
    estimates = {"ours": [estimate_zvcv(run) for run in runs]}
    estimates["plain"] = [estimate_plain(run)[0] for run in runs]
    print(
        "Return on ad spend: mean and interval bounds, from the long run", truth.round(3), sep="\n"
    )
    for name, values in estimates.items():
        relative_sd = np.std(values, axis=0, ddof=1) / sd
        bias = (np.mean(values, axis=0) - truth) / sd
        print(
            name,
            "sd",
            np.sqrt((relative_sd**2).mean(axis=1)).round(4),
            "bias",
            np.sqrt((bias**2).mean(axis=1)).round(4),
        )

    def optimize_budget(idata):
        optimizer = copy_with_draws(mmm, idata).budget_optimizer("2024-07-01", "2024-09-23")
        return optimizer.allocate_budget(total_budget=300).budgets.values

    reference_budget = optimize_budget(mmm.idata)
    compare_subsets(
        "Budget, error in %",
        optimize_budget,
        [[make_subset_selectors(run, mmm)] for run in runs],
        reference_budget,
        reference_budget / 100,
    )


def report_lifetime_value(rng, run_count, customer_count):
    data = simulate_customers(rng, customer_count)
    purchases = clv.BetaGeoModel()
    spend = clv.GammaGammaModel()
    options = {"draws": DRAW_COUNT * run_count, "chains": 4, "random_seed": 0, "progressbar": False}
    fitted = data.head(FITTED_CUSTOMER_COUNT)
    purchases.fit(fitted, **options)
    spend.fit(fitted[fitted["frequency"] > 0], **options)

    def estimate_lifetime_value(purchase_fit, spend_fit):
        purchase_fit = copy_with_draws(purchases, purchase_fit)
        spend_fit = copy_with_draws(spend, spend_fit)
        estimates = spend_fit.expected_customer_lifetime_value(
            purchase_fit, data.copy(), future_t=1, time_unit="W"
        )
        return estimates.mean(SAMPLE_DIMS).values

    runs = list(zip(split_runs(purchases, run_count), split_runs(spend, run_count), strict=True))
    truth = np.mean([estimate_lifetime_value(*run) for run in runs], axis=0)
    runs = [
        [make_subset_selectors(purchase_run, purchases), make_subset_selectors(spend_run, spend)]
        for purchase_run, spend_run in runs
    ]
    compare_subsets("Lifetime value, error in %", estimate_lifetime_value, runs, truth, truth / 100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--customers", type=int, default=25_000)
    parser.add_argument("--parts", nargs="+", default=["media", "lifetime"])
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    if "media" in options.parts:
        report_media_mix(rng, options.runs)
    if "lifetime" in options.parts:
        report_lifetime_value(rng, options.runs, options.customers)


if __name__ == "__main__":
    main()
