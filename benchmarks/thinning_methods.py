"""Each method of thinning 4,000 draws to 100: a random subset's squared error over its own."""

import time

import numpy as np
import pandas as pd

import pymc_stein
from benchmarks.reference import Reference, compute_draw_arrays, flatten_chains, stack_variables
from benchmarks.report import compute_geometric_mean, print_table
from benchmarks.runs import CachedRuns, parse_arguments
from benchmarks.thinning_accuracy import TARGETS, THINNED_COUNT, SubsetEvaluator

METHODS = {
    "balanced": {},
    "balanced, gaussian": {"kernel": "gaussian"},
    "balanced, matern": {"kernel": "matern"},
    "greedy": {"method": "greedy"},
    "regularized": {"method": "regularized"},
    "gradient_free": {"method": "gradient_free"},
}


def measure_gains(runs, seeds):
    names = [[rv.name for rv in runs.model.free_RVs], ["nonlinear"], ["predictive"]]
    subsets_by_method = {name: [] for name in (*METHODS, "random")}
    seconds = {name: [] for name in METHODS}
    for seed in seeds:
        idata = runs.load_replicate(seed)
        rng = np.random.default_rng(seed)
        sample_count = compute_draw_arrays(runs, idata).logp.size
        for indices in rng.integers(sample_count, size=(3, THINNED_COUNT)):
            subsets_by_method["random"].append(
                [flatten_chains(stack_variables(idata, group))[indices] for group in names]
            )
        for name, options in METHODS.items():
            start_time = time.perf_counter()
            try:
                thinned = pymc_stein.stein_thin(idata.copy(), runs.model, THINNED_COUNT, **options)
            except pymc_stein.SteinError:
                continue
            seconds[name].append(time.perf_counter() - start_time)
            subsets_by_method[name].append(
                [flatten_chains(stack_variables(thinned, group)) for group in names]
            )
    evaluator = SubsetEvaluator(Reference(runs))
    errors = {
        name: evaluator.compute_errors(subsets)
        for name, subsets in subsets_by_method.items()
        if subsets
    }
    return {
        name: {metric: errors["random"][metric] / errors[name][metric] for metric in TARGETS}
        | {
            "seconds": np.median(seconds[name]),
            "succeeded": len(subsets_by_method[name]) / len(seeds),
        }
        for name in METHODS
        if name in errors
    }


def main():
    arguments = parse_arguments(__doc__, replicates=8)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    tables = [
        print_table(
            name,
            measure_gains(CachedRuns(name, arguments.data, arguments.cache), seeds),
            mean=False,
        )
        for name in arguments.models
    ]
    by_method = pd.concat(tables).groupby(level=0, sort=False)
    overall = by_method.agg(compute_geometric_mean).assign(
        succeeded=by_method["succeeded"].sum() / len(tables)
    )
    print_table("Geometric means over the models", overall.T.to_dict(), mean=False)


if __name__ == "__main__":
    main()
