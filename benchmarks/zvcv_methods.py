"""Every method of zvcv on the benchmark's models: gain, coverage and time."""

import time

import numpy as np
import pandas as pd

from benchmarks.reference import Reference, ReferenceValue, compute_draw_arrays
from benchmarks.report import compute_geometric_mean, print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments
from benchmarks.zvcv_accuracy import (
    INDICES_BY_KIND,
    MAX_GAIN,
    QUANTITY_INDICES,
    stack_reference_values,
)
from pymc_stein import SteinError, core

METHODS = {
    "default": {},
    "order=2, penalty=None": {"order": 2, "penalty": None},
    "ridge": {"penalty": "ridge"},
    "lasso": {"penalty": "lasso"},
    "elastic_net": {"penalty": "elastic_net"},
    "cf": {"method": "cf"},
    "cf, stein_order=2": {"method": "cf", "stein_order": 2},
    "secf": {"method": "secf"},
    "secf, stein_order=2": {"method": "secf", "stein_order": 2},
    "secf, published formula": {
        "method": "secf",
        "order": 1,
        "preconditioner": "med",
        "stein_order": 2,
    },
    "control_vars, half": lambda x: {"control_vars": range(0, x.shape[-1], 2)},
}
# Only radon has more elements, and its first 13 are representative.
ELEMENTS = np.s_[..., :13]


def measure_methods(runs, seeds, methods):
    reference = Reference(runs)
    truth = stack_reference_values(reference)
    results = {name: [] for name in methods}
    plain_means = []
    for seed in seeds:
        values, x, score, logp = compute_draw_arrays(runs, runs.load_replicate(seed))
        quantities = reference.evaluate_quantities(values)[:, :, QUANTITY_INDICES][ELEMENTS]
        plain_means.append(quantities.mean(axis=(0, 1)))
        for name in methods:
            options = METHODS[name](x) if callable(METHODS[name]) else METHODS[name]
            start_time = time.perf_counter()
            try:
                estimate = core.zvcv(quantities, x, score, logp=logp, **options)
            except SteinError:
                continue
            results[name].append((estimate.mean, estimate.mcse, time.perf_counter() - start_time))
    truth = ReferenceValue(truth.value[ELEMENTS], truth.error[ELEMENTS])
    rows = {}
    for name in filter(results.get, methods):
        means, mcse, seconds = map(np.array, zip(*results[name], strict=True))
        gain = np.minimum(truth.compute_mse(plain_means) / truth.compute_mse(means), MAX_GAIN)
        is_covered = np.abs(means - truth.value) <= 1.96 * np.hypot(mcse, truth.error)
        rows[name] = {
            kind: compute_geometric_mean(gain[indices]) for kind, indices in INDICES_BY_KIND.items()
        }
        rows[name] |= {"seconds": np.median(seconds), "coverage": is_covered.mean()}
    return rows


def main(methods=METHODS):
    arguments = parse_arguments(__doc__, replicates=10)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    tables = []
    for name in arguments.models:
        rows = measure_methods(CachedRuns(name, arguments.data, arguments.cache), seeds, methods)
        tables.append(print_table(name, rows, mean=False))
    overall = {}
    for name in methods:
        rows = pd.DataFrame([table.loc[name] for table in tables if name in table.index])
        overall[name] = {
            **rows.apply(compute_geometric_mean),
            "min coverage": rows["coverage"].min(),
        }
    table = print_table("Geometric means over the models", overall, mean=False)
    report_target("coverage of at least 90% on each model", (table["min coverage"] >= 0.9).all())


if __name__ == "__main__":
    main()
