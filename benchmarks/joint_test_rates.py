"""How often joint_test rejects correct and faulty samplers and models, at the 5% level."""

import argparse

import numpy as np
import pymc as pm
from scipy import stats

import pymc_stein
from benchmarks.report import print_table, report_target
from tests.support.faulty_samplers import (
    MultiplicativeStep,
    build_count_model,
    build_custom_model,
    build_regression_model,
)


def build_uncorrected_step(model):
    return MultiplicativeStep(model.value_vars, hastings=False)


CORRECT_CASES = {
    "Metropolis": (build_regression_model, pm.Metropolis),
    "Slice": (build_regression_model, pm.Slice),
    "NUTS": (build_regression_model, pm.NUTS),
    "Metropolis, 200 rows": (lambda: build_regression_model(200), pm.Metropolis),
    "Hastings correction made": (build_count_model, MultiplicativeStep),
    "CustomDist that agrees": (build_custom_model, pm.Metropolis),
}
FAULTY_CASES = {
    "Hastings correction missing": (build_count_model, build_uncorrected_step),
    "CustomDist draws 0.1 too high": (lambda: build_custom_model(shift=0.1), pm.Metropolis),
    "CustomDist draws 1.2 times too wide": (lambda: build_custom_model(scale=1.2), pm.Metropolis),
}
# More data narrow the posterior, and with it the drift that a faulty step causes.
LARGE_DATA_CASES = {
    "20 rows": (lambda: build_count_model(20), build_uncorrected_step),
    "50 rows": (lambda: build_count_model(50), build_uncorrected_step),
    "50 rows, draws=25,000": (lambda: build_count_model(50), build_uncorrected_step, 25_000),
}
TABLES = {
    "Correct samplers": CORRECT_CASES,
    "Faulty samplers and models": FAULTY_CASES,
    "The missing Hastings correction, with more data": LARGE_DATA_CASES,
}


def measure_rejection_rate(replicate_count, build_model, step, draws=5000):
    model = build_model()
    pvalues = [
        pymc_stein.joint_test(
            model, step=step, draws=draws, random_seed=seed, progressbar=False
        ).pvalue
        for seed in range(replicate_count)
    ]
    return {"runs": replicate_count, "rejected": np.mean(np.less(pvalues, 0.05))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=60)
    replicate_count = parser.parse_args().replicates
    correct, faulty, _ = (
        print_table(
            title,
            {name: measure_rejection_rate(replicate_count, *case) for name, case in cases.items()},
            mean=False,
        )
        for title, cases in TABLES.items()
    )
    max_rate = stats.binom.ppf(0.975, correct["runs"].sum(), 0.05) / correct["runs"].sum()
    report_target("false alarms are within chance of 5%", correct["rejected"].mean() <= max_rate)
    report_target("each fault is caught 95% of the time", (faulty["rejected"] >= 0.95).all())


if __name__ == "__main__":
    main()
