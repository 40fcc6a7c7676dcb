"""Error and coverage of every entry of the summary table, on generated quantities."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from scipy import stats

import pymc_stein
from benchmarks.derived import generate_derived_quantities
from benchmarks.posteriors import EXTENDED_POSTERIORS
from benchmarks.reference import ReferenceValue
from benchmarks.report import compute_geometric_mean, print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs

MAX_GAIN = 10_000
CI_PROB = 0.94
REFERENCE_DRAW_COUNT = 25_000
BATCH_COUNT = 40
TARGETS = {"probability": 100, "sd": 200, "correlation": 200, "median": 200, "eti": 50, "hdi": 20}


def select_first_draws(idata, count):
    posterior = idata["posterior"].to_dataset().isel(draw=slice(count))
    return xr.DataTree.from_dict({"posterior": posterior})


def compute_hdi(values):
    ordered = np.sort(values, axis=0)
    span = int(CI_PROB * len(values))
    lower_index = (ordered[span:] - ordered[:-span]).argmin(axis=0)
    return np.take_along_axis(ordered, np.array([lower_index, lower_index + span]), axis=0)


class QuantitySet:
    """Random derived quantities, and one element of each of up to four free variables."""

    def __init__(self, runs, long_run, rng):
        self.model = runs.model
        derived = generate_derived_quantities(runs.model, long_run["posterior"], rng)
        elements = [rv.ravel()[rng.integers(rv.size.eval())] for rv in runs.model.free_RVs[:4]]
        self.derived = pt.stack(list(derived.values()))
        self.quantities = pt.concatenate([self.derived, pt.stack(elements)])
        self.thresholds = np.quantile(
            self.evaluate_draws(long_run)[:, : len(derived)], [0.05, 0.95], axis=0
        )
        self.pairs = np.triu_indices(len(derived) + len(elements), 1)

    def evaluate_draws(self, idata):
        posterior = idata["posterior"].to_dataset()
        return QuantityGraphs(self.model, {"q": self.quantities}, posterior).evaluate_draws()["q"]

    def estimate_plain(self, values):
        is_above = values[:, None, : self.thresholds.shape[1]] > self.thresholds
        return {
            "probability": is_above.mean(axis=0).ravel(),
            "sd": values.std(axis=0, ddof=1),
            "correlation": np.corrcoef(values.T)[self.pairs],
            "median": np.median(values, axis=0),
            "eti": np.quantile(values, [(1 - CI_PROB) / 2, (1 + CI_PROB) / 2], axis=0).ravel(),
            "hdi": compute_hdi(values).ravel(),
        }

    def estimate_zvcv(self, idata):
        """Return the estimates and their MCSEs, keyed by statistic."""
        pymc_stein.compute_scores(idata, self.model, progressbar=False)
        arguments = idata, self.model, self.quantities
        probabilities = pymc_stein.zvcv(idata, self.model, self.derived > self.thresholds).summary()
        matrix = pymc_stein.correlation(*arguments)
        estimates = {
            "probability": probabilities[["mean", "mcse"]].values.T,
            "correlation": [
                m["correlation"].values[self.pairs] for m in (matrix.mean, matrix.mcse)
            ],
        }
        for kind in ("hdi", "eti"):
            table = pymc_stein.summary(*arguments, ci_prob=CI_PROB, ci_kind=kind)
            columns = [f"{kind}94_lb", f"{kind}94_ub", "mcse_lb", "mcse_ub"]
            estimates[kind] = table[columns].values.T.reshape(2, -1)
        return estimates | {
            kind: table[[kind, f"mcse_{kind}"]].values.T for kind in ("sd", "median")
        }


def measure_accuracy(runs, seeds, draw_count, quantity_seed):
    """Return a table of gain and coverage, with one column per statistic.

    The reference is the ZVCV estimate from 100,000 independent draws. It is checked against the
    plain estimate from 400,000 draws.
    """
    long_run = runs.load_long_run()
    quantity_set = QuantitySet(
        runs, long_run, np.random.default_rng([quantity_seed, len(runs.name)])
    )
    path = runs.directory / f"derived-{quantity_seed}.npz"
    if not path.exists():
        np.savez(
            path, **quantity_set.estimate_zvcv(select_first_draws(long_run, REFERENCE_DRAW_COUNT))
        )
    reference = np.load(path)
    values = quantity_set.evaluate_draws(long_run)
    long_run_estimates = quantity_set.estimate_plain(values)
    batches = [quantity_set.estimate_plain(batch) for batch in np.split(values, BATCH_COUNT)]
    replicates = [select_first_draws(runs.load_replicate(seed), draw_count) for seed in seeds]
    zvcv_estimates = [quantity_set.estimate_zvcv(idata) for idata in replicates]
    plain_estimates = [
        quantity_set.estimate_plain(quantity_set.evaluate_draws(idata)) for idata in replicates
    ]
    rows = {}
    for kind in TARGETS:
        value, reference_mcse = reference[kind]
        estimates, mcse = np.moveaxis([estimate[kind] for estimate in zvcv_estimates], 1, 0)
        # Exclude quantities with infinite variance, and constants, which have no error.
        is_comparable = np.isfinite(reference_mcse) & (reference_mcse > 1e-9 * np.abs(value))
        is_comparable |= np.isfinite(reference_mcse) & (kind in ("sd", "median"))
        value, reference_mcse, estimates, mcse = (
            array[..., is_comparable] for array in (value, reference_mcse, estimates, mcse)
        )
        truth = ReferenceValue.from_exact(value)
        mse = truth.compute_mse(estimates) + 1e-300
        gain = np.minimum(
            truth.compute_mse([plain[kind][is_comparable] for plain in plain_estimates]) / mse,
            MAX_GAIN,
        )
        convergence_rate = 1 / 3 if kind == "hdi" else 1 / 2
        long_run_mcse = (
            np.std([batch[kind][is_comparable] for batch in batches], axis=0)
            / BATCH_COUNT**convergence_rate
        )
        rows[kind] = {
            "gain": compute_geometric_mean(gain),
            "min gain": gain.min(),
            "coverage": (np.abs(estimates - value) <= 1.96 * np.hypot(mcse, reference_mcse)).mean(),
            "MCSE / real error": np.median(np.median(mcse, axis=0) / np.sqrt(mse)),
            "reference's z": np.abs(
                (value - long_run_estimates[kind][is_comparable])
                / np.hypot(long_run_mcse, reference_mcse)
            ).max(),
        }
    return pd.DataFrame(rows)


def main():
    options = parse_arguments(__doc__, 20, EXTENDED_POSTERIORS, draws=1000, quantities=0)
    seeds = range(options.first_seed, options.first_seed + options.replicates)
    tables = {
        name: measure_accuracy(
            CachedRuns(name, options.data, options.cache), seeds, options.draws, options.quantities
        )
        for name in options.models
    }

    def select_row(row):
        return {name: table.loc[row] for name, table in tables.items()}

    is_full_length = options.draws >= 1000
    title = "The plain estimate's squared error over ours"
    gains = print_table(title, select_row("gain"), targets=TARGETS if is_full_length else None)
    if is_full_length:
        report_target("no model under 10 on probabilities", gains["probability"].min() >= 10)
    rows = "min gain", "coverage", "MCSE / real error", "reference's z"
    min_gain, coverage, ratio, _ = (print_table(row, select_row(row), mean=False) for row in rows)
    min_gain_threshold = stats.f(len(seeds), len(seeds)).ppf(0.001)
    report_target(
        "no entry worse than its plain estimate, beyond noise",
        (min_gain > min_gain_threshold).all(axis=None),
    )
    report_target(
        "coverage of at least 90% for each kind and model", (coverage >= 0.9).all(axis=None)
    )
    max_mcse_ratio = 3 if is_full_length else 5
    report_target(
        f"MCSE typically under {max_mcse_ratio} times the real error",
        (ratio < max_mcse_ratio).all(axis=None),
    )


if __name__ == "__main__":
    main()
