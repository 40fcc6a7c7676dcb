"""The log evidence: the sum of the masses of the modes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy

from pymc_stein.core.checks.log_mass import (
    MIN_OVERLAP_ESS,
    BridgeInputs,
    estimate_log_mass,
    estimate_plain_mean,
)
from pymc_stein.core.checks.screening import Screening, validate_draws
from pymc_stein.core.draws import Draws
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.mean_estimator import MeanEstimator
from pymc_stein.core.proposal.joint import stack_coordinates
from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.errors import SteinError
from pymc_stein.runtime.threads import limit_blas_threads

MIN_DRAW_COUNT = 200
MIN_ESS = 20
MAX_MCSE = 0.3  # Above this, the MCSE is itself unreliable.
SYMMETRY_HINT = (
    "The evidence of the modes that were visited is not the model's. Break the symmetry, as by "
    "giving a mixture's means transform=ordered, and sample again."
)


@limit_blas_threads()
def estimate_log_evidence(
    draws: Draws,
    evaluate_logp: Callable[[np.ndarray], np.ndarray],
    is_discrete: np.ndarray,
    variable_sizes: np.ndarray,
    labels: np.ndarray,
    has_divergences: bool,
    rng: np.random.Generator,
) -> tuple[float, float, Screening]:
    """Estimate the log evidence, and return it with its MCSE and the results of the checks.

    Parameters
    ----------
    evaluate_logp
        Maps points with shape (point, coordinate) to their unnormalized log density.
    is_discrete, variable_sizes, labels
        Shape (coordinate,): whether each coordinate is discrete, the size of its variable, and its
        label. Here and in the points, the coordinates that have a score come first.
    has_divergences
        If true, no control variates are used.
    """
    validated = validate_draws(draws)
    screening = validated.screening
    modes = validated.split_by_mode(draws)
    require_posterior_coverage(screening, draws, labels)
    require_sufficient_ess(modes, labels)
    estimate_mean = estimate_plain_mean if has_divergences or not draws.dim else estimate_zvcv_mean
    inputs = BridgeInputs(evaluate_logp, is_discrete, variable_sizes, estimate_mean, rng)
    log_masses, mode_mcse = np.transpose([estimate_log_mass(mode, inputs) for mode in modes])
    mcse = float(np.linalg.norm(scipy.special.softmax(log_masses) * mode_mcse))
    if not mcse <= MAX_MCSE:
        if np.isfinite(mcse):
            symptom = f"the MCSE is {mcse:.2g} nats, and the limit is {MAX_MCSE}"
        else:
            symptom = f"they share fewer than {MIN_OVERLAP_ESS} effective points"
        raise SteinError(
            f"The density that was fitted to {draws.sample_count:,} draws of "
            f"{format_variables(labels)} hardly overlaps the posterior: {symptom}. Increase draws "
            "in pm.sample, sum discrete variables out, or reparameterize the model so that its "
            "posterior is nearer to a Gaussian."
        )
    log_evidence = float(scipy.special.logsumexp(log_masses))
    rounding_error = 1e-13 * (1 + abs(log_evidence))
    return log_evidence, max(mcse, rounding_error), screening


def require_posterior_coverage(screening: Screening, draws: Draws, labels: np.ndarray) -> None:
    """Raise ``SteinError`` if ``screening`` shows that ``draws`` misrepresent the posterior."""
    if screening.missed_modes or screening.unweighed:
        positions = stack_coordinates(draws)
        means = positions.reshape(draws.chain_count, draws.draw_count, -1).mean(axis=1)
        with np.errstate(invalid="ignore"):
            index = np.nanargmax(means.std(axis=0) / positions.std(axis=0))
        raise SteinError(
            f"The chains are stuck in different modes: their means of {labels[index]!r} range from "
            f"{means[:, index].min():.3g} to {means[:, index].max():.3g} in the unconstrained "
            "space. There may be more modes that none found, as with label switching. "
            f"{SYMMETRY_HINT} If there is none, run more chains."
        )
    if screening.corrected:
        # Under the posterior, each score has mean 0 and covariance -1 with its own coordinate.
        x, scores = draws.flat_arrays
        with np.errstate(invalid="ignore", divide="ignore"):
            offsets = np.nan_to_num(scores.mean(axis=0) / scores.std(axis=0))
        covariances = ((x - x.mean(axis=0)) * scores).mean(axis=0)
        index = np.hypot(offsets, covariances + 1).argmax()
        raise SteinError(
            "These draws are not from the model's posterior, and would bias the evidence. The "
            f"score of {labels[index]!r} has a mean of {offsets[index]:.2g} standard deviations "
            f"(expected 0) and a covariance of {covariances[index]:.3g} with its position "
            "(expected -1). Use pm.sample, and not ADVI, Laplace or Pathfinder."
        )


def require_sufficient_ess(modes: Sequence[Draws], labels: np.ndarray) -> None:
    """Raise ``SteinError`` if a coordinate mixes too slowly in the draws of any mode."""
    for draws in modes:
        if (min_ess := draws.condition_on_constants().min_ess) < MIN_ESS:
            coordinate_ess = compute_ess(np.concatenate([draws.x, draws.conditioned], axis=2))
            index = np.nanargmin(np.abs(coordinate_ess - min_ess))
            raise SteinError(
                f"The ESS of {labels[index]!r} is {int(min_ess)}; log_evidence needs at least "
                f"{MIN_ESS}. Increase draws in pm.sample, or reparameterize the "
                "model."
            )


def format_variables(labels: np.ndarray) -> str:
    """Format the largest variables among the coordinates' ``labels``, with their sizes."""
    sizes = Counter(label.partition("[")[0] for label in labels)
    largest = ", ".join(f"{name!r} (size {size:,})" for name, size in sizes.most_common(3))
    return f"{largest} and others" if len(sizes) > 3 else largest


def estimate_zvcv_mean(draws: Draws, values: np.ndarray) -> tuple[float, float]:
    """Return the mean and MCSE of a bounded quantity, whose ``values`` are (chain × draw,)."""
    metadata = QuantityMetadata.from_events(np.zeros(1, bool))
    metadata = replace(metadata, is_bounded=np.ones(1, bool))
    columns = values.reshape(draws.chain_count, -1, 1)
    estimates = MeanEstimator(draws).estimate_means(columns, metadata)
    return estimates.mean[0], estimates.mcse[0]
