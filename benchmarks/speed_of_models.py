"""Speed of the public functions on PyMC models, against hand-written equivalents."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import nutpie
import pymc as pm

import pymc_stein
from benchmarks.posteriors import POSTERIORS
from benchmarks.reference import build_second_order_controls, flatten_chains
from benchmarks.report import make_uncached_call, measure_min_time, print_table, report_target
from benchmarks.runs import DEFAULT_CACHE_DIRECTORY, CachedRuns, compile_model
from pymc_stein import core
from tests.support.helpers import make_idata

SCRIPT_TEMPLATE = """
import sys, time
from pathlib import Path
import pymc as pm, xarray as xr
from benchmarks.posteriors import POSTERIORS
model = POSTERIORS[{name!r}](Path({data!r})).model
idata = xr.load_datatree({path!r})
start_time = time.perf_counter()
{statements}
print(time.perf_counter() - start_time)
"""
MANUAL_THINNING = """
import numpy as np
from stein_thinning.thinning import thin
gradient, x, score = model.compile_dlogp(), [], []
values = {}
for rv, value in zip(model.free_RVs, model.value_vars):
    draws = idata["posterior"][rv.name].values
    draws = draws.reshape(-1, *draws.shape[2:])
    values[value.name] = np.log(draws) if value.name.endswith("_log__") else draws
for row in range(len(draws)):
    point = {name: draws[row] for name, draws in values.items()}
    x.append(np.concatenate([np.ravel(part) for part in point.values()]))
    score.append(gradient(point))
thin(np.array(x), np.array(score), 200)
"""
TIMED_STATEMENTS = {
    "by hand": MANUAL_THINNING,
    "stein_thin": "import pymc_stein; pm.stein_thin(idata, model)",
    "zvcv": "import pymc_stein; pm.zvcv(idata, model)",
    "pm.sample": "pm.sample(model=model, progressbar=False)",
}
FIRST_CALL_MODELS = ("admissions_2", "eight_schools", "gp_pois_regr", "radon")


def run_in_subprocess(script, **environment):
    """Run ``script`` with extra environment variables, and return its last printed number."""
    options = {"env": os.environ | environment, "capture_output": True, "text": True, "check": True}
    return float(subprocess.run([sys.executable, "-c", script], **options).stdout.split()[-1])


def report_first_calls(_rng, data_directory):
    warm = {}
    cold = {}
    for name in FIRST_CALL_MODELS:
        runs = CachedRuns(name, data_directory, DEFAULT_CACHE_DIRECTORY)
        runs.load_replicate(0)
        format_script = partial(
            SCRIPT_TEMPLATE.format,
            name=name,
            data=str(data_directory),
            path=str(runs.directory / "seed-0.nc"),
        )
        warm[name] = {}
        cold[name] = {}
        for label in ("by hand", "stein_thin", "zvcv"):
            warm[name][label] = min(
                run_in_subprocess(format_script(statements=TIMED_STATEMENTS[label]))
                for _ in range(3)
            )
        for label in ("pm.sample", "stein_thin", "zvcv"):
            with tempfile.TemporaryDirectory() as empty_directory:
                caches = {
                    "NUMBA_CACHE_DIR": empty_directory,
                    "PYTENSOR_FLAGS": f"base_compiledir={empty_directory}",
                }
                cold[name][label] = run_in_subprocess(
                    format_script(statements=TIMED_STATEMENTS[label]), **caches
                )
    for title, rows, baseline in (("warm", warm, "by hand"), ("empty", cold, "pm.sample")):
        table = print_table(
            f"Seconds for the first call in a new process, caches {title}", rows, mean=False
        )
        report_target(
            f"no slower than {baseline}", table.le(table[baseline], axis=0).all(axis=None)
        )


def report_import_time(_rng, _data):
    script = (
        "import time; a = time.perf_counter(); import pymc; b = time.perf_counter(); "
        "import pymc_stein; print((time.perf_counter() - b) / (b - a))"
    )
    fraction = np.median([run_in_subprocess(script) for _ in range(7)])
    report_target(f"importing adds under 5% to PyMC's import: {fraction:.1%}", fraction < 0.05)


def build_large_regression(row_count, is_logistic):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(row_count, 10))
    with pm.Model() as model:
        location = design @ pm.Normal("beta", shape=10)
        if is_logistic:
            pm.Bernoulli("y", logit_p=location, observed=rng.binomial(1, 0.5, row_count))
        else:
            pm.Normal("y", location, pm.HalfNormal("sigma"), observed=rng.normal(size=row_count))
    draws = {
        "beta": rng.normal(size=(100_000, 10)),
        "sigma": rng.normal(row_count**0.5, 0.7, 100_000),
    }
    return model, make_idata(
        {rv.name: draws[rv.name] / row_count**0.5 for rv in model.free_RVs}, model
    )


def report_scores(rng, data_directory):
    cases = {}
    rows = {}
    for name in POSTERIORS:
        runs = CachedRuns(name, data_directory, DEFAULT_CACHE_DIRECTORY)
        cases[name] = runs.model, runs.load_long_run().isel(draw=slice(25_000))
    for row_count in (2000, int(rng.integers(10_000, 30_000))):
        for label, is_logistic in (("linear", False), ("logistic", True)):
            cases[f"{label}, {row_count:,} rows"] = build_large_regression(row_count, is_logistic)
    for name, (model, idata) in cases.items():
        stein_seconds, computed = measure_min_time(
            make_uncached_call(pymc_stein.compute_scores, idata, model, progressbar=False), 0
        )
        x = flatten_chains(computed["position"].values)
        initial_point = model.initial_point()
        parts = np.split(
            x, np.cumsum([value.size for value in initial_point.values()])[:-1], axis=1
        )
        arrays = {
            k: p.reshape(-1, *v.shape)
            for (k, v), p in zip(initial_point.items(), parts, strict=True)
        }

        def run_gradient_loop(model=model, arrays=arrays):
            gradient = model.compile_dlogp()
            return [gradient({k: a[row] for k, a in arrays.items()}) for row in range(100_000)]

        model.compile_dlogp()(initial_point)
        baseline_seconds, expected = measure_min_time(run_gradient_loop, 0)
        np.testing.assert_allclose(
            flatten_chains(computed["score"].values), expected, rtol=1e-4, atol=1e-3
        )
        rows[name] = {
            "loop (s)": baseline_seconds,
            "ours (s)": stein_seconds,
            "ratio": baseline_seconds / stein_seconds,
        }
    table = print_table("Scores of 100,000 draws, checks included", rows, targets={"ratio": 3})
    report_target("nowhere slower", table["ratio"].min() >= 1)


def report_least_squares(rng, _data):
    rows = {}
    for sample_count, dim in (
        (4000, 20),
        (20_000, 30),
        (int(rng.integers(5000, 30_000)), int(rng.integers(20, 50))),
    ):
        x = np.log(rng.gamma(5, size=(sample_count, dim)))
        score = 5 - np.exp(x)
        design = np.column_stack([np.ones(sample_count), build_second_order_controls(x, score)])
        baseline_seconds, solution = measure_min_time(partial(np.linalg.lstsq, design, x))
        stein_seconds, estimate = measure_min_time(
            partial(core.zvcv, x, x, score, order=2, penalty=None)
        )
        np.testing.assert_allclose(estimate.mean, solution[0][0], rtol=1e-9)
        rows[f"{sample_count:,} × {dim}"] = {
            "lstsq (s)": baseline_seconds,
            "ours (s)": stein_seconds,
            "ratio": baseline_seconds / stein_seconds,
        }
    table = print_table(
        "Second-order least squares for every mean, our MCSE included", rows, mean=False
    )
    report_target("2 times faster", table["ratio"].min() >= 2)


def report_beside_sampling(_rng, data_directory):
    rows = {}
    for name in POSTERIORS:
        model = CachedRuns(name, data_directory, DEFAULT_CACHE_DIRECTORY).model
        options = {"chains": 4, "seed": 1, "progress_bar": False}
        sampling_seconds, idata = measure_min_time(
            partial(nutpie.sample, compile_model(model), **options), 0
        )
        names = [rv.name for rv in model.free_RVs]
        rows[name] = {
            "nutpie (s)": sampling_seconds,
            "zvcv (s)": measure_min_time(
                make_uncached_call(pm.zvcv, idata, model, var_names=names)
            )[0],
            "stein_thin (s)": measure_min_time(make_uncached_call(pm.stein_thin, idata, model))[0],
        }
    table = print_table("Default calls on 4,000 draws, scores included", rows, mean=False)
    max_seconds = np.maximum(table["nutpie (s)"] / 4, 0.3)
    report_target(
        "zvcv under a quarter of sampling, or 0.3 s", (table["zvcv (s)"] < max_seconds).all()
    )


PARTS = {
    "scores": report_scores,
    "least_squares": report_least_squares,
    "beside_sampling": report_beside_sampling,
    "first_calls": report_first_calls,
    "importing": report_import_time,
}
