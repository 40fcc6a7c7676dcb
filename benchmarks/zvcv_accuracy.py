"""Error and coverage of default zvcv, beside second-order least squares and the plain mean."""

import json

import numpy as np
import xarray as xr
from scipy import stats

import pymc_stein
from benchmarks.reference import (
    Reference,
    ReferenceValue,
    build_second_order_controls,
    compute_draw_arrays,
    estimate_least_squares_mean,
    flatten_chains,
)
from benchmarks.report import compute_geometric_mean, print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments

MAX_GAIN = 10_000
# Indices into Reference.evaluate_quantities: mean, second moment, and 5% and 95% tails.
QUANTITY_INDICES = [0, 1, 2, 6]
INDICES_BY_KIND = {"means": [0], "squares": [1], "tails": [2, 3]}


def stack_reference_values(reference):
    parts = (reference.mean, reference.square, reference.probability)
    values = np.vstack([part.value for part in parts])
    errors = np.vstack([part.error for part in parts])
    return ReferenceValue(values[QUANTITY_INDICES], errors[QUANTITY_INDICES])


def measure_accuracy(runs, seeds):
    reference = Reference(runs)
    truth = stack_reference_values(reference)
    zvcv_means = []
    mcse = []
    plain_means = []
    second_order_means = []
    for seed in seeds:
        idata = runs.load_replicate(seed)
        values, x, score, _ = compute_draw_arrays(runs, idata)
        quantities = reference.evaluate_quantities(values)[:, :, QUANTITY_INDICES]
        fn = xr.DataArray(quantities, dims=["chain", "draw", "kind", "element"])
        estimate = pymc_stein.zvcv(idata, runs.model, fn)
        zvcv_means.append(estimate.mean["fn"].values)
        mcse.append(estimate.mcse["fn"].values)
        plain_means.append(quantities.mean(axis=(0, 1)))
        # With more cross terms than draws, least squares gets its best case: none of them.
        controls = build_second_order_controls(
            flatten_chains(x), flatten_chains(score), cross_terms=x.shape[-1] < 30
        )
        second_order_means.append(
            estimate_least_squares_mean(quantities.reshape(len(controls), -1), controls)
        )
    zvcv_mse = truth.compute_mse(zvcv_means)
    plain_mse = truth.compute_mse(plain_means)
    second_order_mse = truth.compute_mse(np.reshape(second_order_means, np.shape(zvcv_means)))
    gain, second_order_gain = (
        np.minimum(plain_mse / mse, MAX_GAIN) for mse in (zvcv_mse, second_order_mse)
    )
    ratios = {
        kind: compute_geometric_mean((gain / second_order_gain)[indices])
        for kind, indices in INDICES_BY_KIND.items()
    }
    is_covered = np.abs(zvcv_means - truth.value) <= 1.96 * np.hypot(mcse, truth.error)
    calibration = {
        "intervals": is_covered.size,
        "coverage": is_covered.mean(),
        "MCSE / real error": np.median(np.median(mcse, axis=0) / np.sqrt(zvcv_mse)),
        "min gain": gain.min(),
    }
    gains = {
        kind: compute_geometric_mean(gain[indices]) for kind, indices in INDICES_BY_KIND.items()
    }
    return ratios | {"all": compute_geometric_mean(list(ratios.values()))}, gains, calibration


def compare_with_r(path):
    data = json.loads(path.read_text())
    differences = []
    for case in data["cases"]:
        options = {
            key: case[key] for key in case.keys() & {"method", "order", "kernel", "stein_order"}
        }
        estimate = pymc_stein.core.zvcv(
            *(data[name] for name in ("values", "x", "score")),
            penalty=None,
            control_vars=case.get("coordinates"),
            weights=np.exp(data["log_weights"]) if case.get("weighted") else None,
            preconditioner=case.get("length_scale", "whiten"),
            **options,
        )
        differences.append(np.abs(estimate.mean - case["estimate"]).max())
    report_target(
        f"{len(differences)} cases within 1e-8 of R's ZVCV (max difference {max(differences):.1e})",
        max(differences) < 1e-8,
    )


def main():
    arguments = parse_arguments(__doc__, replicates=30)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    compare_with_r(arguments.data / "r_zvcv_estimates.json")
    ratios = {}
    gains = {}
    calibration = {}
    for name in arguments.models:
        runs = CachedRuns(name, arguments.data, arguments.cache)
        ratios[name], gains[name], calibration[name] = measure_accuracy(runs, seeds)
    print_table("Squared error of second-order least squares over ours", ratios, targets={"all": 5})
    print_table(f"Squared error of the plain mean over ours, capped at {MAX_GAIN:,}", gains)
    table = print_table("Intervals", calibration, mean=False)
    report_target("coverage of at least 90% on each model", (table["coverage"] >= 0.9).all())
    report_target(
        "MCSE typically under 3 times the real error", (table["MCSE / real error"] < 3).all()
    )
    min_gain_threshold = stats.f(len(seeds), len(seeds)).ppf(0.01)
    report_target(
        "no quantity worse than its plain mean", (table["min gain"] > min_gain_threshold).all()
    )


if __name__ == "__main__":
    main()
