"""End-to-end times for each model family, in a new process with warm compilation caches."""

import argparse
import logging
import multiprocessing
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

import pymc_stein
from benchmarks.families import FAMILIES, get_pymc_model, sample_family
from benchmarks.report import compute_geometric_mean, print_table, report_target, time_call

WIDE_FAMILIES = ("large_hierarchy", "many_predictions", "imputation", "media_mix")
FUNCTION_NAMES = ("zvcv", "stein_thin")
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")


@dataclass
class FamilyCase:
    name: str
    seed: int
    directory: Path

    def get_path(self, label):
        return self.directory / f"{self.name}-{self.seed}-{label}"

    def build_model(self):
        return FAMILIES[self.name](np.random.default_rng([self.seed, *self.name.encode()]))

    def load_fit(self):
        """Return the cached fit, stored in a format that PyMC 5 and 6 can both load."""
        path = self.get_path("fit")
        if not path.exists():
            idata = sample_family(self.name, self.build_model(), self.seed)
            groups = {name: idata[name] for name in ("posterior", "sample_stats")}
            serialized = {k: getattr(v, "dataset", v).to_dict("array") for k, v in groups.items()}
            path.write_bytes(pickle.dumps(serialized))
        groups = {k: xr.Dataset.from_dict(v) for k, v in pickle.loads(path.read_bytes()).items()}
        return az.InferenceData(**groups) if pm.__version__ < "6" else xr.DataTree.from_dict(groups)

    def run_in_subprocess(self, job, *arguments):
        """Return ``job(self, *arguments)`` from a new process, with PyMC already imported."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["arviz", "benchmarks.families"])
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(job, self, *arguments).result()


def time_compute_scores(case, draw_count):
    idata = case.load_fit().isel(draw=slice(draw_count))
    model = case.build_model()
    seconds, computed = time_call(pymc_stein.compute_scores, idata, model, progressbar=False)
    # Bambi's effects replace their offsets, and are in a different order.
    names = [rv.name.removesuffix("_offset") for rv in get_pymc_model(model).free_RVs]
    order = np.argsort(list(map(names.index, computed["variable"].values)), kind="stable")
    return seconds, *(np.vstack(computed[name].values)[:, order] for name in ("position", "score"))


def time_gradient_loop(case, x):
    """Return the seconds and gradients of a ``compile_dlogp`` loop over the positions ``x``."""
    model = get_pymc_model(case.build_model())
    compile_seconds, gradient = time_call(model.compile_dlogp)
    initial_point = model.initial_point()
    first_call_seconds, _ = time_call(gradient, initial_point)
    parts = np.split(x, np.cumsum([value.size for value in initial_point.values()])[:-1], axis=1)
    arrays = {
        k: p.reshape(-1, *v.shape) for (k, v), p in zip(initial_point.items(), parts, strict=True)
    }
    points = ({name: array[row] for name, array in arrays.items()} for row in range(len(x)))
    loop_seconds, gradients = time_call(list, map(gradient, points))
    return compile_seconds + first_call_seconds + loop_seconds, np.array(gradients)


def time_first_call(case, function_name):
    if function_name == "az.summary":
        return time_call(az.summary, case.load_fit())[0]
    return time_call(
        getattr(pm, function_name), case.load_fit(), case.build_model(), progressbar=False
    )[0]


def measure_interval_bounds(idata, model):
    """Return the seconds and the free variables' interval bounds, each as [zvcv, plain]."""
    names = [rv.name for rv in get_pymc_model(model).free_RVs if rv.name in idata["posterior"]]
    options = {"var_names": names, "ci_prob": 0.94, "ci_kind": "eti", "progressbar": False}
    stein_seconds, table = time_call(pymc_stein.summary, idata, model, **options)
    arviz_seconds, _ = time_call(az.summary, idata, var_names=names)
    draws = np.dstack([idata["posterior"][k].values.reshape(4, 1000, -1) for k in names])
    bounds = [
        table[["eti94_lb", "eti94_ub"]].to_numpy(),
        np.quantile(draws, [0.03, 0.97], (0, 1)).T,
    ]
    return np.array([stein_seconds, arviz_seconds]), np.array(bounds)


def time_sampling_and_calls(case, replicate):
    model = case.build_model()
    sample = partial(pymc_stein.sample, hooks=None)
    sampling_seconds, idata = time_call(
        sample_family, case.name, model, case.seed + replicate, sample
    )
    original = deepcopy(idata)
    order = FUNCTION_NAMES[::-1] if replicate % 2 else FUNCTION_NAMES
    call_seconds = [
        time_call(getattr(pm, function_name), idata, model, progressbar=False)[0]
        for function_name in order
    ]
    seconds, bounds = measure_interval_bounds(original, model)
    return sampling_seconds, *call_seconds, sampling_seconds + seconds, bounds


def compute_cached_fit_bounds(case):
    """Return the cached fit's interval bounds, and warm the sampling and thinning caches."""
    sample_family(case.name, case.build_model(), 0, draws=10, tune=10)
    pm.stein_thin(case.load_fit(), case.build_model(), progressbar=False)
    return measure_interval_bounds(case.load_fit(), case.build_model())[1]


def print_with_worst_case(title, rows, column, target):
    table = print_table(title, rows, targets={column: target})
    print(f"worst: {table[column].idxmin()}, {table[column].min():.3g}")
    report_target("nowhere slower", table[column].min() >= 1)


def report_scores(cases):
    rows = {}
    for case in cases:
        # Each side first fills its caches on disk.
        case.run_in_subprocess(
            time_gradient_loop, case.run_in_subprocess(time_compute_scores, 5)[1]
        )
        stein_seconds, x, score = case.run_in_subprocess(time_compute_scores, None)
        loop_seconds, expected = case.run_in_subprocess(time_gradient_loop, x)
        np.testing.assert_allclose((score - expected) / expected.std(axis=0), 0, atol=1e-4)
        rows[case.name] = {"dims": x.shape[1], "loop (s)": loop_seconds, "ours (s)": stein_seconds}
        print(case.name, rows[case.name], flush=True)
        rows[case.name]["ratio"] = loop_seconds / stein_seconds
    print_with_worst_case("Scores of 4,000 draws, checks included", rows, "ratio", 2)


def report_wide_models(cases):
    rows = {
        case.name: {
            function_name: case.run_in_subprocess(time_first_call, function_name)
            for function_name in ("az.summary", *FUNCTION_NAMES)
        }
        for case in cases
        if case.name in WIDE_FAMILIES
    }
    table = print_table("Seconds on thousands of elements", rows, mean=False)
    for function_name in FUNCTION_NAMES:
        ratios = table["az.summary"] / table[function_name]
        description = (
            f"{compute_geometric_mean(ratios):.2g}, and {ratios.min():.2g} on {ratios.idxmin()}"
        )
        report_target(
            f"{function_name} 5 times as fast as az.summary: {description}", ratios.min() >= 5
        )


def report_after_sampling(cases):
    """Report the time and precision of calls made right after sampling.

    The squared error is the variance between three runs; derived_accuracy.py includes the bias.
    """
    times = {}
    precision = {}
    for case in cases:
        cached_bounds = case.run_in_subprocess(compute_cached_fit_bounds)
        runs = [case.run_in_subprocess(time_sampling_and_calls, replicate) for replicate in (1, 2)]
        sampling_seconds, first_seconds, second_seconds, seconds, bounds = map(
            np.array, zip(*runs, strict=True)
        )
        times[case.name] = {
            "sampling": sampling_seconds.mean(),
            **dict(zip(FUNCTION_NAMES[::-1], first_seconds, strict=True)),
            **{
                f"{function_name} second": duration
                for function_name, duration in zip(FUNCTION_NAMES, second_seconds, strict=True)
            },
        }
        zvcv_variance, plain_variance = np.var([*bounds, cached_bounds], axis=0).reshape(2, -1)
        gain = min(
            compute_geometric_mean(
                plain_variance[plain_variance > 0] / zvcv_variance[plain_variance > 0]
            ),
            10_000,
        )
        time_ratio = np.divide(*seconds.mean(axis=0))
        precision[case.name] = {
            "gain": gain,
            "time over theirs": time_ratio,
            "ratio": gain / time_ratio,
        }
        print(case.name, times[case.name], precision[case.name], flush=True)
    table = print_table("Seconds after pymc_stein.sample, with no hooks", times, mean=False)
    for column in table.columns[1:]:
        fractions = table[column] / np.maximum(table["sampling"], 3)
        description = (
            f"{compute_geometric_mean(fractions):.2g}, "
            f"and {fractions.max():.2g} on {fractions.idxmax()}"
        )
        report_target(
            f"{column} under a tenth of sampling, or 0.3 s: {description}", fractions.max() < 0.1
        )
    print_with_worst_case(
        "1 / (squared error × seconds) in the bounds of 94% intervals", precision, "ratio", 20
    )


PARTS = {
    "scores": report_scores,
    "wide": report_wide_models,
    "after_sampling": report_after_sampling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=int(np.random.default_rng().integers(10**6)))
    parser.add_argument("--cache", type=Path, default=Path(gettempdir()) / "stein-families")
    arguments = parser.parse_args()
    arguments.cache.mkdir(exist_ok=True)
    print(f"PyMC {pm.__version__}. Random sizes come from --seed {arguments.seed}.")
    cases = [FamilyCase(name, arguments.seed, arguments.cache) for name in arguments.families]
    for case in cases:
        case.load_fit()
    for name in arguments.parts:
        PARTS[name](cases)


if __name__ == "__main__":
    main()
