"""How often 95% intervals cover, for each kind of model in the tests' table, on exact draws."""

import argparse
from collections import defaultdict

import numpy as np

import pymc_stein
from benchmarks.report import print_table, report_target
from tests.support.helpers import make_idata
from tests.support.model_table import CASES

SAMPLE_COUNT = 4000
REFERENCE_SAMPLE_COUNT = 100_000


def estimate_reference(case, sample_draws, rng):
    """Return (mean, MCSE) for each variable. The MCSE is zero where the mean is exact."""
    truths = {
        name: (
            values.mean(axis=0, dtype=float),
            values.std(axis=0) / np.sqrt(REFERENCE_SAMPLE_COUNT),
        )
        for name, values in sample_draws(REFERENCE_SAMPLE_COUNT, rng).items()
    }
    exact = case.exact | {"smooth": 2}
    return {name: (np.array(exact[name]), 0) if name in exact else truths[name] for name in truths}


def measure_coverage(case, replicate_count, rng):
    """Return whether each interval covers, with shape (interval, 2): zvcv, then plain mean."""
    model, sample_draws = case.build_model()
    coverage_flags = []
    for _ in range(replicate_count):
        # Resample the reference, so that its error is independent across replicates.
        truths = estimate_reference(case, sample_draws, rng)
        with case.set_float_flags():
            estimate = pymc_stein.zvcv(
                make_idata(sample_draws(SAMPLE_COUNT, rng), model), model, progressbar=False
            )
        pairs = (estimate.mean, estimate.mcse), (estimate.plain_mean, estimate.plain_mcse)
        for name, (truth, error) in truths.items():
            # Constants and quantities with infinite variance are always covered.
            is_counted = (estimate.mcse[name] > 0) & np.isfinite(estimate.mcse[name])
            is_covered = [
                abs(mean[name] - truth) <= 1.96 * np.hypot(mcse[name], error)
                for mean, mcse in pairs
            ]
            coverage_flags.extend(
                np.transpose([flags.values[is_counted.values] for flags in is_covered])
            )
    return np.array(coverage_flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=20)
    replicate_count = parser.parse_args().replicates
    rng = np.random.default_rng(0)
    kinds = defaultdict(dict)
    for name, case in CASES.items():
        kinds[case.kind][name] = measure_coverage(case, replicate_count, rng)
    rows = {}
    for kind, models in kinds.items():
        zvcv_coverage, plain_coverage = np.transpose(
            [coverage_flags.mean(axis=0) for coverage_flags in models.values()]
        )
        rows[kind] = {
            "models": len(models),
            "intervals": sum(map(len, models.values())),
            "zvcv": zvcv_coverage.mean(),
            "plain mean": plain_coverage.mean(),
            "zvcv, worst model": zvcv_coverage.min(),
        }
    table = print_table("Coverage, with each model counting equally", rows, mean=False)
    report_target("at least 90% for each kind", (table["zvcv"] >= 0.9).all())


if __name__ == "__main__":
    main()
