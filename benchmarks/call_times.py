"""Seconds per call of stein_thin and zvcv, and the fraction spent in validation checks."""

import time
from functools import wraps

import numpy as np

import pymc_stein
from benchmarks.report import print_table, report_target
from benchmarks.runs import CachedRuns, parse_arguments
from pymc_stein.core.checks import bias, screening
from pymc_stein.core.stats import plain_mean
from pymc_stein.model.scores import ModelScores
from pymc_stein.pipeline.scoring import score_cache

CHECK_FUNCTIONS = [
    (ModelScores, "validate_model"),
    (score_cache, "find_conditioned_variables"),
    (bias.BiasCheck, "__init__"),
    (bias.BiasCheck, "compute_correction_weights"),
    (screening, "find_modes"),
    (plain_mean, "has_infinite_variance"),
]


def record_durations(function, durations):
    """Wrap ``function`` so that each call appends its seconds to ``durations``."""

    @wraps(function)
    def wrapper(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - start)
        return result

    return wrapper


def main():
    arguments = parse_arguments(__doc__, replicates=5)
    check_durations = []
    rows = {}
    for owner, name in CHECK_FUNCTIONS:
        setattr(owner, name, record_durations(getattr(owner, name), check_durations))
    for name in arguments.models:
        runs = CachedRuns(name, arguments.data, arguments.cache)
        rows[name] = {}
        for function in (pymc_stein.stein_thin, pymc_stein.zvcv):
            call_durations = []
            check_fractions = []
            for seed in range(arguments.replicates):
                check_durations.clear()
                record_durations(function, call_durations)(runs.load_replicate(seed), runs.model)
                check_fractions.append(sum(check_durations) / call_durations[-1])
            rows[name] |= {
                f"{function.__name__} (s)": np.median(call_durations),
                f"{function.__name__} checks": np.median(check_fractions),
            }
    table = print_table("Median over calls, with 4,000 draws", rows, mean=False)
    report_target("checks under 20% of a call", (table.filter(like="checks") < 0.2).all(axis=None))


if __name__ == "__main__":
    main()
