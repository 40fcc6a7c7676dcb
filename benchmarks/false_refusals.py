"""How often zvcv rejects correct runs or flags them as biased, and its interval coverage."""

import numpy as np
from scipy import signal, special

from benchmarks.report import print_table, report_target
from pymc_stein import SteinError, core
from tests.support.helpers import evaluate_mixture

REPLICATE_COUNT = 60


def transform_to_gaussian(z):
    return z, -z, 0


def transform_to_log_gamma(z):
    x = np.log(special.gammaincinv(0.7, special.ndtr(z)))
    return x, 0.7 - np.exp(x), special.digamma(0.7)


def transform_to_student_t(z):
    x = special.stdtrit(3, special.ndtr(z))
    return x, -4 * x / (3 + x**2), 0


def transform_to_banana(z):
    x = z[..., 0]
    scaled_residual = z[..., 1] / 0.5
    score = np.stack([2 * x * scaled_residual - x, -scaled_residual], axis=-1)
    return np.stack([x, x**2 + 0.5 * z[..., 1]], axis=-1), score, np.array([0, 1])


def transform_to_funnel(z):
    v = 1.5 * z[..., :1]
    offsets = z[..., 1:]
    v_score = -v / 1.5**2 + (offsets**2 - 1).sum(axis=-1, keepdims=True) / 2
    x = np.concatenate([v, offsets * np.exp(v / 2)], axis=-1)
    return x, np.concatenate([v_score, -offsets * np.exp(-v / 2)], axis=-1), 0


def transform_to_two_modes(z):
    x = z[..., 1:].copy()
    x[..., 0] += np.where(z[..., 0] < special.ndtri(0.2), -4, 4)
    return x, evaluate_mixture(x)[1], 2.4 * np.eye(x.shape[-1])[0]


# Each is (transform, dimension). A transform maps standard normal draws to (x, score, exact mean).
TARGET_DISTRIBUTIONS = {
    "gaussian": (transform_to_gaussian, 40),
    "log_gamma": (transform_to_log_gamma, 4),
    "student_t": (transform_to_student_t, 3),
    "banana": (transform_to_banana, 2),
    "funnel": (transform_to_funnel, 5),
    "two_modes": (transform_to_two_modes, 3),
}
# Each is (chain count, draw count, lag-one autocorrelation). The first three have an ESS >= 400.
RUN_SETTINGS = {
    "4,000 independent": (4, 1000, 0),
    "ESS 440": (4, 1000, 0.8),
    "400 independent": (1, 400, 0),
    "ESS 100": (4, 1000, 0.95),
    "20 draws": (1, 20, 0),
}


def sample_autoregression(rng, chain_count, draw_count, correlation, dim):
    """Sample stationary standard normal AR(1) chains, with shape (chain, draw, dim)."""
    noise = rng.normal(size=(chain_count, draw_count, dim))
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def main():
    rng = np.random.default_rng(0)
    coverage = {}
    counts = {}
    for label, settings in RUN_SETTINGS.items():
        coverage[label] = {}
        counts[label] = {"runs": 0, "flagged": 0, "rejected": 0}
        for name, (transform, dim) in TARGET_DISTRIBUTIONS.items():
            is_covered = []
            for _ in range(REPLICATE_COUNT):
                x, score, truth = transform(sample_autoregression(rng, *settings, dim))
                counts[label]["runs"] += 1
                try:
                    estimate = core.zvcv(x[..., :5], x, score)
                except SteinError:
                    counts[label]["rejected"] += 1
                    continue
                counts[label]["flagged"] += estimate.corrected
                is_covered.append(abs(estimate.mean - truth) <= 1.96 * estimate.mcse)
            coverage[label][name] = np.mean(is_covered)
    table = print_table("Coverage of 95% intervals for the means", coverage, mean=False)
    report_target("at least 90% everywhere", (table >= 0.9).all(axis=None))
    totals = (
        print_table("Correct runs flagged or rejected as biased", counts, mean=False).iloc[:3].sum()
    )
    report_target(
        "under 0.5% rejected at an ESS of 400 or more", totals["rejected"] < 0.005 * totals["runs"]
    )


if __name__ == "__main__":
    main()
