"""Accuracy of thinning 4,000 draws to 100: pymc_stein, other packages and a random subset."""

import numpy as np
from scipy.spatial.distance import cdist, pdist
from stein_thinning.thinning import thin as peer_thin

import pymc_stein
from benchmarks.peers import GoodpointsAdapter
from benchmarks.reference import (
    Reference,
    compute_correlations,
    compute_draw_arrays,
    compute_predictive_quantiles,
    flatten_chains,
    stack_variables,
)
from benchmarks.report import print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments

THINNED_COUNT = 100
PRECONDITIONERS = ("id", "med", "sclmed", "smpcov")
TARGETS = {"means": 10, "sds": 15, "probabilities": 5, "energy": 1.5}


class SubsetEvaluator:
    """Compute the squared errors of subsets of draws against a ``Reference``."""

    def __init__(self, reference):
        self.reference = reference
        self.reference_sample = (
            reference.draws[:: len(reference.draws) // 8000] / reference.sd.value
        )
        self.mean_distance = pdist(self.reference_sample).mean()

    def compute_energy_distance(self, values):
        """Compute the energy distance. The reference term omits self-distances, to avoid bias."""
        scaled = values / self.reference.sd.value
        return (
            2 * cdist(scaled, self.reference_sample).mean()
            - cdist(scaled, scaled).mean()
            - self.mean_distance
        )

    def compute_errors(self, subsets):
        """Return the mean error by metric. Each subset is (free, nonlinear, predictive)."""
        truth = self.reference
        free, nonlinear, predictive = zip(*subsets, strict=True)
        variance = truth.sd.value**2
        errors = {
            "means": truth.mean.compute_mse([values.mean(axis=0) for values in free]) / variance,
            "sds": truth.sd.compute_mse([values.std(axis=0) for values in free]) / variance,
            "probabilities": truth.probability.compute_mse(
                [truth.evaluate_quantities(values)[:, 2:].mean(axis=0) for values in free]
            ),
            "energy": [self.compute_energy_distance(values) for values in free],
            "correlations": truth.correlation.compute_mse(
                [compute_correlations(values) for values in free]
            ),
            "nonlinear": truth.nonlinear.compute_mse([values.mean(axis=0) for values in nonlinear])
            / truth.nonlinear_sd**2,
            "predictive": truth.predictive.compute_mse(
                list(map(compute_predictive_quantiles, predictive))
            ),
        }
        return {measure: np.mean(error) for measure, error in errors.items()}


def measure_errors(runs, seeds):
    names = [[rv.name for rv in runs.model.free_RVs], ["nonlinear"], ["predictive"]]
    subsets = {method: [] for method in ("ours", "random", "goodpoints", *PRECONDITIONERS)}
    for seed in seeds:
        idata = runs.load_replicate(seed)
        _, x, score, _ = map(flatten_chains, compute_draw_arrays(runs, idata))
        thinned = pymc_stein.stein_thin(idata, runs.model, THINNED_COUNT)
        subsets["ours"].append([flatten_chains(stack_variables(thinned, group)) for group in names])
        rng = np.random.default_rng(seed)
        selections = [
            ("random", rng.choice(len(x), THINNED_COUNT, replace=False)) for _ in range(5)
        ]
        selections += [
            (preconditioner, peer_thin(x, score, THINNED_COUNT, preconditioner=preconditioner))
            for preconditioner in PRECONDITIONERS
        ]
        selections.append(
            ("goodpoints", GoodpointsAdapter(x, score).run_kernel_thinning(THINNED_COUNT, seed))
        )
        for method, indices in selections:
            subsets[method].append(
                [flatten_chains(stack_variables(idata, group))[indices] for group in names]
            )
    evaluator = SubsetEvaluator(Reference(runs))
    return {
        method: evaluator.compute_errors(method_subsets)
        for method, method_subsets in subsets.items()
    }


def main():
    arguments = parse_arguments(__doc__, replicates=20)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    over_peer = {}
    over_random = {}
    over_goodpoints = {}
    for name in arguments.models:
        errors = measure_errors(CachedRuns(name, arguments.data, arguments.cache), seeds)
        stein_errors = errors["ours"]
        print(f"{name} is done", flush=True)
        over_peer[name] = {
            metric: min(errors[preconditioner][metric] for preconditioner in PRECONDITIONERS)
            / stein_errors[metric]
            for metric in TARGETS
        }
        over_goodpoints[name] = {
            metric: errors["goodpoints"][metric] / stein_errors[metric] for metric in TARGETS
        }
        over_random[name] = {
            metric: errors["random"][metric] / stein_errors[metric] for metric in stein_errors
        }
    title = "Error of stein-thinning, at its best preconditioner for each cell, over ours"
    print_table(title, over_peer, targets=TARGETS)
    title = "Error of goodpoints' Stein kernel thinning over ours"
    print_table(title, over_goodpoints, targets=dict.fromkeys(TARGETS, 2) | {"energy": 1})
    table = print_table("Error of a random subset over ours", over_random)
    report_target(
        "better than a random subset on every model and measure", (table > 1).all(axis=None)
    )


if __name__ == "__main__":
    main()
