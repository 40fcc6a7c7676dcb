"""Time each hand-written fast path against the plain alternative, side by side."""

import argparse
import logging
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy
import xarray as xr

import pymc_stein
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.kernel.cpu import backend as cpu_backend
from pymc_stein.core.kernel.cpu.scalar_rewrites import ScalarRewriter
from pymc_stein.core.stats.convergence import compute_convergence_diagnostics
from pymc_stein.graphs.evaluate import batched, linear_algebra
from tests.support.helpers import make_idata

DRAW_COUNT = 4000
MIN_SPEEDUP = 1.3


def declare_logistic(rng):
    x = rng.normal(size=(20_000, 8))
    logit = x @ pm.Normal("beta", shape=8)
    pm.Bernoulli("y", logit_p=logit, observed=rng.integers(0, 2, len(x)))


def declare_robust(rng):
    x = rng.normal(size=(10_000, 8))
    mean = x @ pm.Normal("beta", shape=8)
    pm.StudentT("y", nu=4, mu=mean, sigma=pm.HalfNormal("sigma"), observed=rng.normal(size=len(x)))


def declare_hierarchy(rng):
    effects = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", shape=20)
    counts = rng.poisson(2, 400)
    mean = pt.exp(effects[np.arange(400) % 20])
    pm.NegativeBinomial("y", mean, pm.Gamma("alpha", 2, 1), observed=counts)


def declare_gaussian_process(rng, point_count):
    x = np.sort(rng.uniform(0, 10, point_count))[:, None]
    covariance = pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1))
    process = pm.gp.Marginal(cov_func=pm.HalfNormal("height") ** 2 * covariance)
    process.marginal_likelihood("y", x, rng.normal(size=point_count), pm.HalfNormal("sigma"))


def declare_smoother(rng):
    y = rng.normal(size=300)
    levels = pytensor.scan(
        lambda value, level, rate: level + rate * (value - level),
        sequences=[pt.as_tensor(y[:-1])],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[pm.Beta("rate", 2, 2)],
        return_updates=False,
    )
    pm.Normal("y", levels, pm.HalfNormal("sigma"), observed=y[1:])


def prepare_scores(declare, **options):
    """Return a call that computes the scores of a new model, at draws that any support allows."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        declare(rng)
    draws = {rv.name: rng.uniform(0.3, 0.7, (DRAW_COUNT, *rv.type.shape)) for rv in model.free_RVs}
    idata = make_idata(draws, model)
    return partial(pymc_stein.compute_scores, idata, model, progressbar=False, **options)


def prepare_greedy(shape, **options):
    x = np.random.default_rng(0).normal(size=shape)
    return partial(pymc_stein.core.thin, x, -x, 300, method="greedy", **options)


def build_imq_kernel(constant, squared_distance):
    return (constant + squared_distance) ** -0.5


def build_gaussian_kernel(constant, squared_distance):
    return pt.exp(-squared_distance / constant)


def prepare_ksd(kernel):
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    return partial(pymc_stein.core.ksd, x, -x, kernel=kernel)


def prepare_numpy_greedy(shape):
    x = np.random.default_rng(0).normal(size=shape)
    return partial(select_greedy_with_numpy, x, -x, 300)


def select_greedy_with_numpy(x, score, thinned_count):
    """Select with the IMQ Stein kernel, using one BLAS product per array and step."""
    squared_norms = (x * x).sum(axis=1)
    self_drifts = (x * score).sum(axis=1)
    objective = x.shape[1] + (score * score).sum(axis=1)
    for _ in range(thinned_count):
        index = objective.argmin()
        selected = np.array([x[index], score[index]])
        x_dot_x, x_dot_score = selected @ x.T
        score_dot_x, score_dot_score = selected @ score.T
        distance = squared_norms + squared_norms[index] - 2 * x_dot_x
        drift = self_drifts + self_drifts[index] - x_dot_score - score_dot_x
        inverse = 1 / (1 + distance)
        terms = (x.shape[1] + drift - 3 * distance * inverse) * inverse + score_dot_score
        objective += 2 * np.sqrt(inverse) * terms
    return objective


def prepare_diagnostic(function):
    values = np.random.default_rng(0).normal(size=(4, 1000, 300))
    return partial(function, values)


def compute_arviz_diagnostics(values, method):
    dataset = xr.Dataset({"x": (("chain", "draw", "element"), values)})
    return az.ess(dataset, method=method), method == "bulk" and az.rhat(dataset)


def solve_with_scipy(matrices, rhs, is_lower, has_unit_diagonal):
    return scipy.linalg.solve_triangular(
        matrices, rhs, lower=is_lower, unit_diagonal=has_unit_diagonal, check_finite=False
    )


def list_cases():
    """List (path, input, fast call factory, plain call factory, patch for the plain call)."""
    patch = mock.patch.object
    large_process = partial(declare_gaussian_process, point_count=100)
    small_process = partial(declare_gaussian_process, point_count=12)
    patched_scores = [
        ("LLVM fusion", "logistic", declare_logistic, batched, "MIN_ELEMENTS_FOR_FUSION", np.inf),
        ("LLVM fusion", "Student-t", declare_robust, batched, "MIN_ELEMENTS_FOR_FUSION", np.inf),
        ("deferred rewrites", "hierarchy", declare_hierarchy, batched, "MIN_BYTES_FOR_REWRITE", 0),
        ("dtrsm", "GP", large_process, linear_algebra, "solve_with_blas", solve_with_scipy),
        ("substitution", "small GP", small_process, linear_algebra, "MAX_SMALL_MATRIX_ORDER", 0),
    ]
    for path, name, declare, *target in patched_scores:
        prepare = partial(prepare_scores, declare)
        yield path, name, prepare, prepare, patch(*target)
    for path, declare in (("NumPy evaluator", declare_hierarchy), ("scan", declare_smoother)):
        prepare = partial(prepare_scores, declare)
        yield path, "beside Numba", prepare, partial(prepare, backend="numba"), nullcontext()

    for shape in ((10_000, 6), (40_000, 20), (4000, 200)):
        prepare = partial(prepare_greedy, shape)
        name = "{:,} × {}".format(*shape)
        yield "compiled kernel", name, prepare, partial(prepare_numpy_greedy, shape), nullcontext()
        yield (
            "float32 screening",
            name,
            prepare,
            prepare,
            patch(cpu_backend, "MIN_FLOAT32_DIM", 1e9),
        )
        yield "spinning threads", name, prepare, prepare, patch(cpu_backend, "SPIN_WAIT_SPEEDUP", 0)
    # The two kernels differ slightly, since compiled loops are cached by their formula.
    no_rewrites = patch(ScalarRewriter, "__call__", lambda _, op, *inputs: op(*inputs))
    for name, kernel in (("IMQ", build_imq_kernel), ("Gaussian", build_gaussian_kernel)):
        fast = partial(prepare_ksd, partial(kernel, 1.5))
        plain = partial(prepare_ksd, partial(kernel, 1.500001))
        yield "scalar rewrites", f"{name} KSD", fast, plain, no_rewrites

    for method, function in (("mean", compute_ess), ("bulk", compute_convergence_diagnostics)):
        plain = partial(prepare_diagnostic, partial(compute_arviz_diagnostics, method=method))
        fast = partial(prepare_diagnostic, function)
        yield f"{method} ESS", "beside ArviZ", fast, plain, nullcontext()


def measure_seconds(prepare):
    call = prepare()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--paths", nargs="+")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for path, name, fast, plain, plain_context in list_cases():
        if arguments.paths and path not in arguments.paths:
            continue
        # The minimum over alternating runs excludes imports and Numba's compilation.
        seconds = np.empty((arguments.repeats, 2))
        for row in seconds:
            row[0] = measure_seconds(fast)
            with plain_context:
                row[1] = measure_seconds(plain)
        fast_seconds, plain_seconds = seconds.min(axis=0)
        rows.append((path, name, fast_seconds, plain_seconds, plain_seconds / fast_seconds))
    table = pd.DataFrame(rows, columns=["path", "input", "fast (s)", "plain (s)", "speedup"])
    print(table.to_string(index=False, float_format="{:.3g}".format))
    best = table.groupby("path")["speedup"].max()
    print(f"Under {MIN_SPEEDUP} times on every input:", list(best.index[best < MIN_SPEEDUP]))


if __name__ == "__main__":
    main()
