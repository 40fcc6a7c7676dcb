"""Error and coverage of rao_blackwell and of counting, against exact probabilities."""

import argparse

import numpy as np
import pymc as pm

import pymc_stein
from benchmarks.report import print_table, report_target
from tests.support.discrete_models import ChangePointCase, MixtureCase
from tests.support.helpers import make_idata

CHAIN_COUNT = 4
DRAW_COUNT = 1000


def sample_gibbs_runs(case, replicate_count, rng):
    return (make_idata(case.run_gibbs(DRAW_COUNT, rng), case.model) for _ in range(replicate_count))


def sample_exact_runs(case, replicate_count, rng):
    return (
        make_idata(case.sample_exact(CHAIN_COUNT * DRAW_COUNT, rng), case.model)
        for _ in range(replicate_count)
    )


def sample_pymc_runs(case, replicate_count, rng):
    """Sample all replicates in one call with PyMC's default steps, to compile only once."""
    idata = pm.sample(
        DRAW_COUNT,
        tune=500,
        chains=CHAIN_COUNT * replicate_count,
        cores=1,
        model=case.model,
        random_seed=rng,
        progressbar=False,
        compute_convergence_checks=False,
    )
    return (idata.isel(chain=slice(i, None, replicate_count)) for i in range(replicate_count))


def measure_accuracy(case, runs):
    truth = case.compute_exact_probabilities()
    tables = np.array(
        [pymc_stein.rao_blackwell(idata, case.model).to_dataset()["z"] for idata in runs]
    )
    estimate, mcse, counting_estimate, counting_mcse = tables.swapaxes(0, 1)[:4]
    error = estimate - truth
    counting_error = counting_estimate - truth
    is_covered = abs(error) <= 1.96 * mcse
    is_rare = np.minimum(truth, 1 - truth) < 1e-3
    return {
        "probabilities": truth.size,
        "counting's MSE over ours": np.mean(counting_error**2) / np.mean(error**2),
        "min of that ratio": np.min(np.mean(counting_error**2, 0) / np.mean(error**2, 0)),
        "coverage": is_covered.mean(),
        "where p < 0.001": is_covered[:, is_rare].mean(),
        "counting's coverage": np.mean(abs(counting_error) <= 1.96 * counting_mcse),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=50)
    parser.add_argument("--pymc-replicates", type=int, default=20)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    configurations = {
        "mixture, Gibbs": (MixtureCase(), sample_gibbs_runs, arguments.replicates),
        "mixture, pm.sample": (MixtureCase(), sample_pymc_runs, arguments.pymc_replicates),
        "change point, exact draws": (
            ChangePointCase(110),
            sample_exact_runs,
            arguments.replicates,
        ),
        "change point, pm.sample": (
            ChangePointCase(110),
            sample_pymc_runs,
            arguments.pymc_replicates,
        ),
    }
    rows = {
        name: measure_accuracy(case, sample_runs(case, replicate_count, rng))
        for name, (case, sample_runs, replicate_count) in configurations.items()
        if replicate_count
    }
    table = print_table("Probabilities from 4 chains of 1,000 draws", rows, mean=False)
    report_target("less error than counting", (table["counting's MSE over ours"] > 1).all())
    report_target("95% intervals cover at least 90%", (table["coverage"] >= 0.9).all())


if __name__ == "__main__":
    main()
