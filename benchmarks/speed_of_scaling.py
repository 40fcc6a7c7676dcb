"""Scaling of time and memory with the problem size, and the speedup from a second thread."""

import os
import time
import tracemalloc
from contextlib import suppress
from functools import partial
from inspect import signature
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pymc_stein
from benchmarks.machine import CORE_COUNT, measure_bandwidth, measure_instruction_rate
from benchmarks.report import make_uncached_call, measure_min_time, print_table, report_target
from benchmarks.speed_of_kernels import sample_log_gamma
from pymc_stein import SteinError, core
from tests.support.helpers import make_idata

PUBLIC_FUNCTIONS = [
    "stein_thin",
    "zvcv",
    "thinned",
    "ksd",
    "stein_test",
    "stein_weights",
    "burn_in",
    "geweke",
    "summary",
    "correlation",
    "log_evidence",
    *(name for name in pymc_stein.__all__ if name.startswith("plot_")),
]
CORE_CALLS = {
    "greedy": lambda x, score: core.thin(x, score, 100, method="greedy"),
    "default thinning": lambda x, score: core.thin(x, score, 100),
    "zvcv": lambda x, score: core.zvcv(x[:, :10], x, score),
    "zvcv, order 1": lambda x, score: core.zvcv(x[:, :10], x, score, order=1, penalty=None),
    "stein_test": core.stein_test,
}
SHAPES = [(100_000, 10), (1_000_000, 10), (100_000, 100), (10_000, 1000)]


def report_machine_limits(_rng, _data):
    print(f"\n{CORE_COUNT} cores: {2e-9 * measure_instruction_rate():.0f} GFLOP/s in float64")
    for size in (10**6, 10**7, 10**9):
        print(f"reading {size / 1e6:,.0f} MB: {measure_bandwidth(size) / 1e9:.0f} GB/s")


def report_scaling(rng, _data):
    seconds = {}
    memory = {}
    for sample_count, dim in SHAPES:
        x, score, _ = sample_log_gamma(sample_count, dim, rng)
        label = f"{sample_count:,} × {dim}"
        max_bytes = 4 * x.nbytes + 3e8
        seconds[label] = {}
        memory[label] = {}
        for name, call in CORE_CALLS.items():
            seconds[label][name] = measure_min_time(partial(call, x, score), 0)[0]
            tracemalloc.start()
            call(x, score)
            memory[label][name] = tracemalloc.get_traced_memory()[1] / max_bytes
            tracemalloc.stop()
    print_table("Seconds", seconds, mean=False)
    table = print_table("Peak memory, as a fraction of 4 × the draws + 300 MB", memory, mean=False)
    report_target(
        "thinning and zvcv within that", (table.drop(columns="stein_test") <= 1).all(axis=None)
    )

    def request_excessive_order():
        x = np.eye(500)
        try:
            core.zvcv(x, x, -x, order=6)
        except SteinError as error:
            return error

    elapsed, error = measure_min_time(request_excessive_order, 0)
    report_target(
        f"order 6 in 500 dimensions rejected in {elapsed:.3f} s",
        elapsed < 1 and "limit" in str(error),
    )


def report_public_functions(rng, _data):
    """Time the public functions end to end, on draws with a Deterministic and an outlier."""
    seconds = {}
    memory = {}
    for sample_count, dim in ((4000, 5), (4000, 500), (400_000, 5), (400_000, 100)):
        with pm.Model() as model:
            pm.Gamma("rate", 5, 1, shape=dim)
        rate = rng.gamma(5, size=(sample_count, dim))
        rate[0] *= 100
        idata = make_idata({"rate": rate, "root": rate[:, :20] ** 0.5})
        label = f"{sample_count:,} × {dim}"
        seconds[label] = {}
        memory[label] = {}
        for call in (pm.stein_thin, pm.zvcv):
            tracemalloc.start()
            call(idata, model, progressbar=False)
            memory[label][call.__name__] = tracemalloc.get_traced_memory()[1] / (
                4 * rate.nbytes + 3e8
            )
            tracemalloc.stop()
        for name in PUBLIC_FUNCTIONS if sample_count * dim < 1e7 else ():
            function = getattr(pymc_stein, name)
            arguments = [idata, model] if "model" in signature(function).parameters else [idata]
            options = {"draws": 100} if name == "stein_weights" else {}
            if name == "correlation":
                options["fn"] = lambda rate: rate[:30]
            if "progressbar" in signature(function).parameters:
                options["progressbar"] = False
            start_time = time.perf_counter()
            if name != "ksd" or sample_count < 10_000:
                make_uncached_call(function, *arguments, **options)()
                seconds[label][name] = time.perf_counter() - start_time
            plt.close("all")
    print_table("Seconds for one call", pd.DataFrame(seconds).T.to_dict(), mean=False)
    table = print_table(
        "Peak memory of stein_thin and zvcv, as a fraction of 4 × the draws + 300 MB",
        memory,
        mean=False,
    )
    report_target("within that", (table <= 1).all(axis=None))


def report_options(rng, _data):
    """Time the non-default methods, and rao_blackwell and joint_test on a mixture model."""
    calls = {
        f"stein_thin, {name}": partial(pm.stein_thin, method=name)
        for name in ("greedy", "regularized", "gradient_free")
    }
    calls |= {f"zvcv, {name}": partial(pm.zvcv, method=name) for name in ("cf", "secf")}
    calls |= {f"zvcv, {name}": partial(pm.zvcv, penalty=name) for name in ("ridge", "lasso")}
    calls["zvcv, basis"] = partial(pm.zvcv, basis=lambda rate: pm.math.sin(rate))
    calls["stein_thin, tolerance"] = partial(pm.stein_thin, tolerance=0.05)
    calls["compute_scores"] = pymc_stein.compute_scores
    seconds = {}
    for sample_count, dim in ((4000, 5), (4000, 50), (400_000, 5)):
        with pm.Model() as model:
            pm.Gamma("rate", 5, 1, shape=dim)
        idata = make_idata({"rate": rng.gamma(5, size=(sample_count, dim))})
        row = seconds[f"{sample_count:,} × {dim}"] = {}
        for name, call in calls.items():
            with suppress(SteinError):
                call_options = {"extend_inferencedata": False, "progressbar": False}
                row[name] = measure_min_time(
                    make_uncached_call(call, idata, model, **call_options), 0
                )[0]
        with pm.Model() as mixture:
            z = pm.Bernoulli("z", 0.5, shape=dim)
            pm.Normal("y", pm.Normal("mu", z), observed=np.full(dim, 0.5))
        z = rng.integers(2, size=(sample_count, dim))
        idata = make_idata({"z": z, "mu": rng.normal(z / 2 + 0.25, 0.5**0.5)})
        row["rao_blackwell"] = measure_min_time(
            partial(pymc_stein.rao_blackwell, idata, mixture), 0
        )[0]
        if sample_count < 10_000:
            test = partial(pymc_stein.joint_test, mixture, random_seed=0, progressbar=False)
            row["joint_test"] = measure_min_time(test, 0)[0]
    print_table(
        "Seconds for one call; NaN where it raises SteinError",
        pd.DataFrame(seconds).T.to_dict(),
        mean=False,
    )


def report_thread_speedup(rng, _data):
    rows = {}
    x, score, _ = sample_log_gamma(200_000, 10, rng)
    calls = {
        "greedy, 200,000 × 10, keep 1,000": partial(core.thin, x, score, 1000, method="greedy"),
        "default, 200,000 × 10, keep 500": partial(core.thin, x, score, 500),
        "ksd, 40,000 × 10": partial(core.ksd, x[:40_000], score[:40_000]),
    }
    for sample_count, dim in ((1_000_000, 10), (100_000, 100), (4000, 3000)):
        arrays = sample_log_gamma(sample_count, dim, rng)[:2]
        calls[f"default, {sample_count:,} × {dim}, keep 200"] = partial(core.thin, *arrays, 200)
        calls[f"zvcv, {sample_count:,} × {dim}"] = partial(core.zvcv, arrays[0], *arrays)
    for label, call in calls.items():
        times = {}
        for thread_count in (1, 2):
            with mock.patch.dict(os.environ, NUMBA_NUM_THREADS=str(thread_count)):
                times[f"{thread_count} (s)"] = measure_min_time(call)[0]
        rows[label] = times | {"ratio": times["1 (s)"] / times["2 (s)"]}
    table = print_table("One thread and two", rows, mean=False)
    report_target("two give 1.6 times", table["ratio"].min() >= 1.6)
    report_target(
        "and 1.7 on greedy and ksd", table["ratio"].filter(regex="^(greedy|ksd)").min() >= 1.7
    )


PARTS = {
    "limits": report_machine_limits,
    "threads": report_thread_speedup,
    "scaling": report_scaling,
    "verbs": report_public_functions,
    "options": report_options,
}
