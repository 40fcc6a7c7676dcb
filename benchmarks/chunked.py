"""Chunked posteriors on a local cluster: accuracy, memory and the speedup from two workers."""

import argparse
import resource
import tempfile
import time
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from distributed import Client, LocalCluster
from scipy import signal, special, stats

import pymc_stein
from benchmarks.report import print_table, report_target
from pymc_stein.groups import chunked
from pymc_stein.groups.fingerprints import compute_fingerprint
from tests.support.helpers import make_container, make_dataset

GAMMA_SHAPE = 3.0
QUANTILE_LEVELS = np.array([0.05, 0.5, 0.95])
REPLICATE_COUNT = 24


def start_cluster(worker_count):
    options = {"threads_per_worker": 1, "memory_limit": 10**9, "host": "127.0.0.1"}
    return LocalCluster(n_workers=worker_count, dashboard_address=None, **options)


def build_gamma_model(dim):
    with pm.Model() as model:
        pm.Gamma("rate", GAMMA_SHAPE, 1, shape=dim)
    return model


def measure_thinning_errors(idata, model, thinned_count=100):
    """Return the squared errors of the thinned draws, averaged over the coordinates."""
    thinned = (
        pm.stein_thin(idata, model, thinned_count, progressbar=False).posterior["rate"].values[0]
    )
    is_below = thinned[..., None] < stats.gamma(GAMMA_SHAPE).ppf(QUANTILE_LEVELS)
    return {
        "thinned means": np.mean((thinned.mean(axis=0) - GAMMA_SHAPE) ** 2),
        "thinned sds": np.mean((thinned.std(axis=0) - GAMMA_SHAPE**0.5) ** 2),
        "thinned probabilities": np.mean((is_below.mean(axis=0) - QUANTILE_LEVELS) ** 2),
    }


def measure_zvcv_errors(idata, model):
    estimate = pm.zvcv(idata, model, lambda rate: pm.math.sqrt(rate[:10]), progressbar=False)
    exact = special.gamma(GAMMA_SHAPE + 0.5) / special.gamma(GAMMA_SHAPE)
    return {"zvcv": np.mean((estimate.mean["fn"].values - exact) ** 2)}


def sample_gamma_chains(rng, sample_count, dim, correlation):
    noise = rng.normal(size=(4, sample_count // 4, dim))
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    normal = signal.lfilter([1], [1, -correlation], noise, axis=1).reshape(sample_count, dim)
    grid = np.linspace(-7, 7, 20_001)
    return np.interp(normal, grid, stats.gamma(GAMMA_SHAPE).isf(stats.norm.sf(grid)))


def report_accuracy():
    """Compare chunked with in-memory errors, forcing small partitions to limit the cost."""
    rng = np.random.default_rng(0)
    rows = {}
    cases = [
        (400_000, 3, 0, 1000),
        (200_000, 20, 0, 100),
        (200_000, 20, 0.98, 200),
        (100_000, 100, 0, 200),
    ]
    for sample_count, dim, correlation, thinned_count in cases:
        model = build_gamma_model(dim)
        chunked_errors = []
        in_memory_errors = []
        with mock.patch.multiple(chunked, MAX_EAGER_BYTES=0, PARTITION_BYTES=sample_count * dim):
            for _ in range(REPLICATE_COUNT):
                posterior = make_dataset(
                    {"rate": sample_gamma_chains(rng, sample_count, dim, correlation)}
                )
                for errors, dataset in (
                    (chunked_errors, posterior.chunk(draw=5000)),
                    (in_memory_errors, posterior),
                ):
                    idata = make_container(posterior=dataset)
                    errors.append(
                        measure_thinning_errors(idata, model, thinned_count)
                        | measure_zvcv_errors(idata, model)
                    )
        label = f"{sample_count:,} × {dim}, autocorrelation {correlation}, keep {thinned_count}"
        rows[label] = pd.DataFrame(chunked_errors).mean() / pd.DataFrame(in_memory_errors).mean()
    title = f"Squared errors in eight partitions over those in memory, {REPLICATE_COUNT} runs"
    report_target("within 1.5 times", (print_table(title, rows, mean=False) <= 1.5).all(axis=None))


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def report_memory():
    model = build_gamma_model(100)
    chunks = (1, 25_000, 100)
    values = da.random.default_rng(0).gamma(GAMMA_SHAPE, size=(4, 1_250_000, 100), chunks=chunks)
    with (
        tempfile.TemporaryDirectory() as directory,
        start_cluster(2) as local_cluster,
        Client(local_cluster) as client,
    ):
        posterior = xr.Dataset({"rate": (("chain", "draw", "rate_dim_0"), values)})
        posterior.to_zarr(directory, encoding={"rate": {"compressors": None}}, consolidated=False)
        idata = make_container(posterior=xr.open_zarr(directory, consolidated=False))
        worker_addresses = set(client.run(get_peak_gigabytes))
        row = {}
        for name, call in (
            ("stein_thin (s)", partial(measure_thinning_errors, idata, model)),
            ("zvcv (s)", partial(measure_zvcv_errors, idata, model)),
            (
                "of each, the fingerprint (s)",
                partial(compute_fingerprint, idata["posterior"], ["rate"]),
            ),
        ):
            start_time = time.perf_counter()
            errors = call()
            row[name] = time.perf_counter() - start_time
            if isinstance(errors, dict):
                row |= {measure: error**0.5 for measure, error in errors.items()}
        peaks = client.run(get_peak_gigabytes)
    row["caller (GB)"] = get_peak_gigabytes()
    row["worker (GB)"] = max(peaks.values())
    print_table(
        "stein_thin and zvcv on 4 GB: errors, time and peak memory",
        {"5,000,000 × 100": row},
        mean=False,
    )
    report_target("no worker restarted", worker_addresses == set(peaks))
    report_target("every process under 1 GB", max(row["caller (GB)"], row["worker (GB)"]) < 1)


def report_worker_speedup():
    rng = np.random.default_rng(0)
    inputs = np.linspace(0, 10, 250)[:, None]
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 8, 8)))
        gp.marginal_likelihood("y", X=inputs, y=rng.normal(size=250), sigma=1.0)
    idata = make_container(posterior=make_dataset({"length": rng.gamma(8, 1 / 8, 4000)}).chunk())
    row = {}
    for worker_count in (1, 2):
        with start_cluster(worker_count) as local_cluster, Client(local_cluster) as client:
            client.run(lambda: pymc_stein.__name__)
            start_time = time.perf_counter()
            pymc_stein.compute_scores(idata.copy(), model, extend_inferencedata=False)
            row[f"{worker_count} (s)"] = time.perf_counter() - start_time
    row["ratio"] = row["1 (s)"] / row["2 (s)"]
    print_table(
        "Scores of 4,000 draws, on one worker and on two", {"GP, 250 points": row}, mean=False
    )
    report_target("1.7 times faster", row["ratio"] >= 1.7)


def main():
    # Memory comes first, because a process's peak never falls.
    parts = {
        "memory": report_memory,
        "second_worker": report_worker_speedup,
        "accuracy": report_accuracy,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
