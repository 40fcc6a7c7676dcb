"""Timing and reporting utilities for the benchmarks."""

import logging
import time

import numpy as np
import pandas as pd

# Suppress the report that each stein_thin call logs.
logging.getLogger("pymc.stein").setLevel(logging.ERROR)


def time_call(function, *arguments, **options):
    """Call ``function`` once, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def measure_min_time(function, budget_seconds=1.5):
    """Return the minimum seconds over repeated calls of ``function``, and its last result.

    The first call may compile, so it is repeated unless it takes over 20 s. Repetition stops
    after ``budget_seconds`` or 30 calls.
    """
    times = []
    while len(times) < 2 or (sum(times[1:]) < budget_seconds and len(times) < 30):
        seconds, result = time_call(function)
        times.append(seconds)
        if times[0] > 20:
            break
    return min(times), result


def make_uncached_call(function, idata, *arguments, **options):
    """Return a closure that calls ``function`` on a copy of ``idata``, with no cached scores."""
    return lambda: function(idata.copy(), *arguments, **options)


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(title, rows, *, mean=True, targets=None):
    """Print and return a table of ``rows``, a mapping from row label to column values.

    ``mean`` appends the geometric mean of each column. ``targets`` maps columns to lower bounds
    on those means.
    """
    table = pd.DataFrame(rows).T
    if mean:
        table.loc["geometric mean"] = table.apply(compute_geometric_mean)
    print(f"\n{title}\n{table.to_string(float_format=lambda value: f'{value:.4g}')}", flush=True)
    for column, target in (targets or {}).items():
        report_target(f"{column}: at least {target}", table.loc["geometric mean", column] >= target)
    return table


def report_target(description, is_met):
    print(f"{'met' if is_met else 'MISSED'}: {description}", flush=True)
