"""Compare the time and accuracy of an epidemic forecast from 100 thinned draws and from 4,000.

The likelihood of the first weeks of cases has a closed form, but each draw's forecast solves a
differential equation. Each run's forecast is compared with that from all draws of the other runs.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from scipy.integrate import solve_ivp

import pymc_stein  # noqa: F401  (adds pm.stein_thin)

POPULATION = 1e6
DAYS = np.arange(365)
THINNED_COUNT = 100


class TimedForecast(NamedTuple):
    """Daily cases with shape (draw, day), and the seconds to select the draws and forecast."""

    cases: np.ndarray
    seconds: float


@wrap_py(itypes=[pt.dscalar] * 4, otypes=[pt.dvector])
def simulate_daily_cases(first_cases, growth, latent_days, infectious_days):
    """Solve the SEIR model whose daily cases start at ``first_cases``, with rate ``growth``."""
    contact_rate = (1 + growth * latent_days) * (1 + growth * infectious_days) / infectious_days

    def compute_derivatives(_, state):
        susceptible, exposed, infectious = state
        infections = contact_rate * susceptible * infectious / POPULATION
        onsets = exposed / latent_days
        return [-infections, infections - onsets, onsets - infectious / infectious_days]

    initial_state = [
        POPULATION,
        first_cases * latent_days,
        first_cases / (growth + 1 / infectious_days),
    ]
    solution = solve_ivp(compute_derivatives, DAYS[[0, -1]], initial_state, t_eval=DAYS, rtol=1e-6)
    _, exposed, _ = solution.y
    return exposed / latent_days


def build_model():
    days = np.arange(28)
    cases = np.random.default_rng(0).negative_binomial(10, 10 / (10 + 5 * np.exp(0.1 * days)))
    with pm.Model() as model:
        first_cases = pm.LogNormal("first_cases", 1, 1)
        growth = pm.LogNormal("growth", np.log(0.1), 0.5)
        pm.LogNormal("latent_days", np.log(3), 0.25)
        pm.LogNormal("infectious_days", np.log(5), 0.25)
        dispersion = pm.Gamma("dispersion", 2, 0.125)
        mean = first_cases * pm.math.exp(growth * days)
        pm.NegativeBinomial("cases", mu=mean, alpha=dispersion, observed=cases)
    return model


def forecast_cases(idata):
    """Forecast a year of daily cases for each draw, with shape (draw, day)."""
    with build_model() as model:
        pm.Deterministic("forecast", simulate_daily_cases(*model.free_RVs[:4]))
        predicted = pm.sample_posterior_predictive(
            idata,
            var_names=["forecast"],
            progressbar=False,
            # SciPy's solver dominates the run time, so compiling gains nothing.
            compile_kwargs={"mode": "FAST_COMPILE"},
        )
    return predicted.posterior_predictive["forecast"].values.reshape(-1, len(DAYS))


def compute_squared_errors(cases, reference):
    """Average each statistic's squared error over days, relative to the reference's variance."""
    statistics = {
        "mean": lambda values: values.mean(axis=0),
        "sd": lambda values: values.std(axis=0),
        "90% band": lambda values: np.quantile(values, [0.05, 0.95], axis=0),
    }
    variance = reference.var(axis=0).mean()
    return {
        name: np.mean((statistic(cases) - statistic(reference)) ** 2) / variance
        for name, statistic in statistics.items()
    }


def time_forecasts(model, draws, seed):
    """Sample once, and return a ``TimedForecast`` per selection method, with all draws first."""
    idata = pm.sample(draws, chains=4, cores=1, model=model, random_seed=seed, progressbar=False)
    stride = 4 * draws // THINNED_COUNT
    methods = {
        f"all {4 * draws:,} draws": lambda: idata,
        f"one draw in {stride}": lambda: idata.isel(draw=slice(None, None, stride)),
        f"{THINNED_COUNT} thinned draws": lambda: pm.stein_thin(
            idata, model, THINNED_COUNT, extend_inferencedata=False
        ),
    }
    forecasts = {}
    for name, select_draws in methods.items():
        start_time = time.perf_counter()
        cases = forecast_cases(select_draws())
        forecasts[name] = TimedForecast(cases, time.perf_counter() - start_time)
    return forecasts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8, help="at least 2")
    parser.add_argument("--draws", type=int, default=1000, help="per chain, a multiple of 100")
    arguments = parser.parse_args()
    model = build_model()
    runs = [time_forecasts(model, arguments.draws, seed) for seed in range(arguments.runs)]

    full_forecasts = [next(iter(forecasts.values())).cases for forecasts in runs]
    rows = []
    for run_index, forecasts in enumerate(runs):
        reference = np.concatenate(full_forecasts[:run_index] + full_forecasts[run_index + 1 :])
        for name, forecast in forecasts.items():
            errors = compute_squared_errors(forecast.cases, reference)
            rows.append({"forecast from": name, "seconds": forecast.seconds, **errors})
    groups = pd.DataFrame(rows).groupby("forecast from", sort=False)
    table = (100 * np.sqrt(groups.mean())).assign(seconds=groups["seconds"].median())
    print("Median seconds, and root mean square errors in % of the forecast's sd")
    print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
