"""How often geweke raises a false alarm, and how often it and burn_in catch a drifting start.

Usage: python -m benchmarks.geweke_rates [--chains 4000]
"""

import argparse

import numpy as np
import pymc as pm
import xarray as xr
from scipy import signal

import pymc_stein
from benchmarks.report import print_table, report_target

DRAW_COUNTS = (500, 1000, 2000, 5000)
CORRELATIONS = (-0.5, 0.0, 0.5, 0.8, 0.9)
MARGINAL_TRANSFORMS = {"normal": np.positive, "log-normal": np.exp, "5% event": lambda x: x > 1.645}


def sample_autoregression(rng, correlation, draw_count, chain_count):
    """Sample stationary standard normal AR(1) chains, with shape (draw, chain)."""
    noise = rng.normal(size=(draw_count, chain_count))
    noise[1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=0)


def build_idata(values):
    posterior = xr.Dataset({"x": (("chain", "draw", "element"), values)})
    return xr.DataTree.from_dict({"posterior": posterior})


def compute_flagged_fraction(chains):
    return float((abs(pymc_stein.geweke(build_idata(chains[None]))["x"]) > 1.96).mean())


def tabulate_rates(compute_rate):
    return {
        f"rho = {rho}": {draw_count: compute_rate(rho, draw_count) for draw_count in DRAW_COUNTS}
        for rho in CORRELATIONS
    }


def compute_drift(draw_count, offset):
    """Return an initial ``offset`` that decays over the first tenth of the chain."""
    return offset * np.exp(-np.arange(draw_count) / (draw_count / 20))[:, None]


def measure_burn_in(rng, correlation, offset, run_count):
    """Return burn_in per run of shape (4, 1000, 5), with drift in one chain's coordinate."""
    with pm.Model() as model:
        pm.Normal("x", shape=5)
    counts = []
    for _ in range(run_count):
        values = (
            sample_autoregression(rng, correlation, 1000, 20).reshape(1000, 4, 5).swapaxes(0, 1)
        )
        values[0, :, :1] += compute_drift(1000, offset)
        counts.append(pymc_stein.burn_in(build_idata(values), model, progressbar=False))
    return np.array(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=4000)
    chain_count = parser.parse_args().chains
    rng = np.random.default_rng(1)

    def sample_chains(rho, draw_count):
        return sample_autoregression(rng, rho, draw_count, chain_count)

    title = "Fraction of |z| over 1.96 by draws per chain"
    rates = print_table(
        f"{title}: stationary",
        tabulate_rates(
            lambda rho, draw_count: compute_flagged_fraction(sample_chains(rho, draw_count))
        ),
        mean=False,
    )
    report_target("3% to 8% on stationary chains", rates.stack().between(0.03, 0.08).all())
    rows = tabulate_rates(
        lambda rho, draw_count: compute_flagged_fraction(
            sample_chains(rho, draw_count) + compute_drift(draw_count, 5)
        )
    )
    print_table(f"{title}: a start 5 standard deviations off", rows, mean=False)
    rows = {
        name: {
            f"rho = {rho}": compute_flagged_fraction(transform(sample_chains(rho, 1000)))
            for rho in CORRELATIONS
        }
        for name, transform in MARGINAL_TRANSFORMS.items()
    }
    print_table(
        "Fraction of |z| over 1.96 on stationary chains of 1,000 draws, by shape", rows, mean=False
    )
    rows = {}
    for rho in (0.0, 0.9):
        for offset in (0, 3, 10):
            counts = measure_burn_in(rng, rho, offset, max(chain_count // 40, 1))
            row = {"fraction with burn-in": (counts > 0).mean(), "median": np.median(counts)}
            rows[f"rho = {rho}, {offset} sd off"] = row
    print_table("burn_in on 4 chains of 1,000 draws in 5 dimensions", rows, mean=False)


if __name__ == "__main__":
    main()
