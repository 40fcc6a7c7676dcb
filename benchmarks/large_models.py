"""Time and peak memory on many parameters and on many observations, each in a new process."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import xarray as xr

import pymc_stein
from benchmarks.report import print_table, report_target

RUN_SHAPE = (4, 1000)


def build_many_parameters(count, rng):
    """Return a model and exact draws: half a Gaussian hierarchy, and half Poisson rates."""
    y = rng.normal(0.5, 2**0.5, count // 2)
    counts = rng.poisson(4, count // 2)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", pm.Normal("mu"), shape=len(y)), observed=y)
        pm.Poisson("counts", pm.Gamma("rate", 4, 1, shape=len(y)), observed=counts)
    mu = rng.normal(y.sum() / (2 + len(y)), (1 + len(y) / 2) ** -0.5, RUN_SHAPE)
    effect = rng.normal(y / 2, 0.5**0.5, (*RUN_SHAPE, len(y)))
    rate = np.empty((*RUN_SHAPE, len(y)))
    effect += mu[..., None] / 2
    rng.standard_gamma(4 + counts, out=rate)
    rate /= 2
    return model, {"mu": mu, "effect": effect, "rate": rate}


def build_many_observations(count, rng):
    x = rng.normal(size=(count, 5))
    y = x.sum(axis=1) + rng.normal(size=count)
    with pm.Model() as model:
        pm.Normal("y", pm.Data("x", x) @ pm.Normal("beta", shape=5), observed=y)
    covariance = np.linalg.inv(np.eye(5) + x.T @ x)
    return model, {"beta": rng.multivariate_normal(covariance @ (y @ x), covariance, RUN_SHAPE)}


def get_peak_bytes():
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def measure_call(build, count, function_name):
    model, draws = build(count, np.random.default_rng(0))
    variables = {k: (["chain", "draw", f"{k}_dim_0"][: v.ndim], v) for k, v in draws.items()}
    posterior = xr.Dataset(variables, {"chain": range(RUN_SHAPE[0]), "draw": range(RUN_SHAPE[1])})
    idata = xr.DataTree.from_dict({"posterior": posterior})
    initial_peak = get_peak_bytes()
    start_time = time.perf_counter()
    getattr(pymc_stein, function_name)(idata, model, progressbar=False)
    seconds = time.perf_counter() - start_time
    peak_growth = get_peak_bytes() - initial_peak
    return {
        "seconds": seconds,
        "MB": peak_growth / 1e6,
        "fraction": peak_growth / (4 * posterior.nbytes + 3e8),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="*", default=[1000, 5000, 10_000, 50_000])
    parser.add_argument("--observations", type=int, nargs="*", default=[200_000, 2_000_000])
    parser.add_argument("--verbs", nargs="+", default=["zvcv", "stein_thin"])
    arguments = vars(parser.parse_args())
    rows = {}
    for name, build in (
        ("parameters", build_many_parameters),
        ("observations", build_many_observations),
    ):
        for count in arguments[name]:
            for function_name in arguments["verbs"]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    row = pool.submit(measure_call, build, count, function_name).result()
                rows[f"{function_name}, {count:,} {name}"] = row
    table = print_table(
        "Growth of the peak, and its fraction of 4 × the draws + 300 MB", rows, mean=False
    )
    report_target("within that", table["fraction"].max() <= 1)


if __name__ == "__main__":
    main()
