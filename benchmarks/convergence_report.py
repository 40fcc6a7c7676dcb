"""The CPU time and the false alarm rate of the convergence check, on converged AR(1) chains."""

import time

import numpy as np
import xarray as xr
from scipy import signal

from pymc_stein.core.stats.convergence import compute_convergence_diagnostics
from pymc_stein.results.convergence import Trace, describe_convergence

# The shape as (chain, draw, element), and the number of runs.
CASES = [((4, 1000, 3), 200), ((4, 1000, 100), 40), ((4, 1000, 5000), 5), ((4, 10**6, 3), 1)]
AUTOCORRELATION = 0.5  # The ESS is a third of the draws.


def main() -> None:
    rng = np.random.default_rng(0)
    for shape, run_count in CASES:
        alarm_count = 0
        seconds = 0.0
        for _ in range(run_count):
            values = signal.lfilter([1], [1, -AUTOCORRELATION], rng.normal(size=shape), axis=1)
            variable = xr.DataArray(values, dims=["chain", "draw", "element"], name="x")
            start_time = time.process_time()
            alarm_count += describe_convergence([Trace(variable, variable)]) is not None
            seconds += time.process_time() - start_time
        start_time = time.process_time()
        max_r_hat = compute_convergence_diagnostics(values)["r_hat"].max()
        print(
            f"{shape}: {alarm_count} alarms in {run_count} runs, {seconds / run_count:.3f} s each; "
            f"ranking everything takes {time.process_time() - start_time:.3f} s, "
            f"and its largest R-hat is {max_r_hat:.4f}"
        )


if __name__ == "__main__":
    main()
