"""Estimate the integral of the unnormalized density ``p`` over one mode, by bridge sampling.

For any density ``q`` and any function ``α``, the integral is ``E_q[p α] / E_p[q α]``, where the
denominator is a mean over the draws. Each half of the chains uses a ``q`` fitted on the other half.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.ess import compute_mcse, compute_weights_ess
from pymc_stein.core.proposal.joint import Proposal, stack_coordinates
from pymc_stein.core.stats.mcse import compute_residual_mcse
from pymc_stein.core.whitening import Whitening
from pymc_stein.runtime.threads import map_in_threads

ELLIPSOID_PROBABILITY = 0.75  # A larger ellipsoid uses more draws, but risks an infinite variance.
# The support of a log-concave density contains the ball of one standard deviation about its mean.
BALL_RADIUS = 0.9
IMBALANCE_Z_THRESHOLD = 4.0
SOBOL_SCRAMBLE_COUNT = 8  # More scrambles give a more precise MCSE, but each is less uniform.
SOBOL_BITS = 20
MIN_OVERLAP_ESS = 20  # On each side of a bridge. A smaller ESS gives no reliable MCSE.
UNKNOWN_LOG_MASS = (np.nan, np.nan)

# Maps draws and their (chain × draw,) values to the mean and its MCSE.
MeanFunction = Callable[[Draws, np.ndarray], tuple[float, float]]


def estimate_plain_mean(draws: Draws, values: np.ndarray) -> tuple[float, float]:
    """Return the sample mean of (chain × draw,) ``values``, and its MCSE."""
    return values.mean(), compute_residual_mcse(values[None], draws.chain_count)[0]


@dataclass(frozen=True)
class BridgeInputs:
    """The inputs of bridge sampling other than the draws.

    Attributes
    ----------
    logp
        Evaluates the log density at (point, coordinate) positions, ordered as by
        ``stack_coordinates``.
    is_discrete
        A (coordinate,) mask of the discrete coordinates.
    variable_sizes
        The size of each coordinate's variable, with shape (coordinate,).
    estimate_mean
        The estimator for the mean over the draws.
    rng
        The generator that scrambles the Sobol sequences.
    """

    logp: Callable[[np.ndarray], np.ndarray]
    is_discrete: np.ndarray
    variable_sizes: np.ndarray
    estimate_mean: MeanFunction
    rng: np.random.Generator


def estimate_log_mass(draws: Draws, bridge: BridgeInputs | None = None) -> tuple[float, float]:
    """Estimate the log of the integral of ``exp(logp)`` and its MCSE. Both are NaN if unknown.

    Without ``bridge``, the estimate uses only the log density at the draws.
    """
    first_half = draws[:, : draws.draw_count // 2]
    second_half = draws[:, draws.draw_count // 2 :]
    folds = [(first_half, second_half), (second_half, first_half)]
    if bridge is None:
        estimates = [run_reciprocal_importance_sampling(*fold) for fold in folds]
    else:

        def fit_proposal(fold: tuple[Draws, Draws]) -> Proposal:
            held_out, training = fold
            return Proposal.from_draws(
                training, held_out, bridge.is_discrete, bridge.variable_sizes
            )

        proposals = list(map_in_threads(fit_proposal, folds))
        estimates = [
            run_bridge_sampling(held_out, proposal, bridge)
            for (held_out, _), proposal in zip(folds, proposals, strict=True)
        ]
    log_masses, fold_mcse = np.transpose(estimates)
    # Each half evaluates the other's fit, so the two errors can be almost perfectly correlated.
    # With a bridge, the fit contributes little to them.
    mcse = fold_mcse.mean() if bridge is None else np.linalg.norm(fold_mcse) / 2
    return log_masses.mean(), max(mcse, np.ptp(log_masses) / 4)


def generate_sobol_points(sample_count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Generate about ``sample_count`` points in the open unit cube, with shape (point, dim).

    They form ``SOBOL_SCRAMBLE_COUNT`` consecutive independent sets, each with its antithetic pairs.
    """
    log2_count = max(int(np.log2(1.1 * sample_count / SOBOL_SCRAMBLE_COUNT / 2)), 5)
    half_cell = 2 ** -(SOBOL_BITS + 1)
    point_sets = []
    for child_rng in rng.spawn(SOBOL_SCRAMBLE_COUNT):
        sobol = scipy.stats.qmc.Sobol(dim, bits=SOBOL_BITS, seed=child_rng)
        points = sobol.random_base2(log2_count) + half_cell
        point_sets += [points, 1 - points]
    return np.vstack(point_sets)


def run_bridge_sampling(
    draws: Draws, proposal: Proposal, bridge: BridgeInputs
) -> tuple[float, float]:
    """Estimate the log mass and its MCSE with ``α = 1 / (p + q × mass)``, the optimal bridge."""
    assert draws.logp is not None
    with np.errstate(all="ignore"):
        points, log_q = proposal.transform_uniform(
            generate_sobol_points(draws.sample_count, len(bridge.is_discrete), bridge.rng)
        )
        # log(p / q) at the proposal's points and at the draws.
        point_log_ratios = np.nan_to_num(bridge.logp(points) - log_q, nan=-np.inf)
        draw_log_ratios = draws.logp.ravel() - proposal.compute_logp(stack_coordinates(draws))
        draw_log_ratios = np.nan_to_num(draw_log_ratios, nan=np.inf)

    def compute_terms(log_mass: float) -> tuple[np.ndarray, np.ndarray]:
        """Compute ``p α`` at the points and ``mass × q α`` at the draws."""
        point_terms = scipy.special.expit(point_log_ratios - log_mass)
        draw_terms = scipy.special.expit(log_mass - draw_log_ratios)
        return point_terms, draw_terms

    def compute_residual(log_mass: float) -> float:
        point_terms, draw_terms = compute_terms(log_mass)
        return point_terms.mean() - draw_terms.mean()

    low, high = np.quantile(draw_log_ratios.clip(-1e12, 1e12), [0.01, 0.99]) + np.array([-20, 20])
    if not compute_residual(low) > 0 > compute_residual(high):
        return UNKNOWN_LOG_MASS
    log_mass = scipy.optimize.bisect(compute_residual, low, high, xtol=1e-4)
    point_terms, draw_terms = compute_terms(log_mass)
    if (
        min(point_terms.sum(), draw_terms.sum()) < MIN_OVERLAP_ESS / 2
        or min(compute_weights_ess(point_terms), compute_weights_ess(draw_terms)) < MIN_OVERLAP_ESS
    ):
        return UNKNOWN_LOG_MASS

    scramble_means = point_terms.reshape(SOBOL_SCRAMBLE_COUNT, -1).mean(axis=1)
    numerator = scramble_means.mean()
    relative_error = scramble_means.std(ddof=1) / numerator / np.sqrt(SOBOL_SCRAMBLE_COUNT - 3)
    denominator, denominator_mcse = bridge.estimate_mean(draws, draw_terms)
    mcse = np.hypot(denominator_mcse / denominator, relative_error)
    return log_mass + np.log(numerator / denominator), mcse


def run_reciprocal_importance_sampling(draws: Draws, training: Draws) -> tuple[float, float]:
    """Estimate the log mass and its MCSE from ``draws``, with ``q`` fitted on ``training``.

    With ``α = 1 / p`` in the interior of the mode and zero elsewhere, ``E_q[p α]`` is known, so no
    new evaluation of the density is needed.
    """
    assert draws.logp is not None
    pooled = np.vstack([flatten_chains(draws.conditioned), flatten_chains(training.conditioned)])
    is_discrete = (pooled == pooled.round()).all(axis=0) | (np.ptp(pooled, axis=0) == 0)
    ball_log_q, inner_margin = evaluate_ball_density(
        draws.conditioned[..., ~is_discrete], training.conditioned[..., ~is_discrete]
    )

    # The proposal covers the remaining coordinates: the smooth and the discrete ones.
    held_out = replace(draws, conditioned=draws.conditioned[..., is_discrete])
    training = replace(training, conditioned=training.conditioned[..., is_discrete])
    is_stacked_discrete = np.arange(draws.dim + is_discrete.sum()) >= draws.dim
    # It is Gaussian, because a nonlinear proposal could extend outside the mode.
    proposal = Proposal.from_draws(training, held_out, is_stacked_discrete, variable_sizes=None)
    points = stack_coordinates(held_out)
    log_ratios = ball_log_q.ravel() + proposal.compute_logp(points) - draws.logp.ravel()
    if proposal.transport:
        base_points, _ = proposal.transport.to_base(proposal.compute_continuous_residuals(points))
        max_squared_norm = scipy.special.chdtri(draws.dim, 1 - ELLIPSOID_PROBABILITY)
        is_inside = (base_points**2).sum(axis=1) < max_squared_norm
        log_ratios = np.where(is_inside, log_ratios - np.log(ELLIPSOID_PROBABILITY), -np.inf)
    max_log_ratio = log_ratios.max()
    if np.isinf(max_log_ratio):
        return UNKNOWN_LOG_MASS
    ratios = np.exp(log_ratios - max_log_ratio)

    # If the ball overlaps a gap in the support, its inner and outer halves contribute unequally.
    imbalance = ratios.reshape(inner_margin.shape) * np.sign(inner_margin)
    if abs(imbalance.mean()) > IMBALANCE_Z_THRESHOLD * compute_mcse(imbalance[..., None])[0]:
        return UNKNOWN_LOG_MASS
    mean, mcse = estimate_plain_mean(draws, ratios)
    return -max_log_ratio - np.log(mean), mcse / mean


def evaluate_ball_density(x: np.ndarray, training_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate a uniform density on a ball that avoids discontinuities and point masses.

    Parameters
    ----------
    x, training_x
        The positions at which to evaluate the density, and those that determine the ball, with
        shape (chain, draw, coordinate).

    Returns
    -------
    log_q
        The log density, with shape (chain, draw).
    inner_margin
        The distance of each draw inside the concentric ball of half the volume, in radii, with
        shape (chain, draw). It is negative outside.
    """
    dim = x.shape[2]
    if not dim:
        return np.zeros(x.shape[:2]), np.zeros(x.shape[:2])
    training_x = flatten_chains(training_x)
    whitening = Whitening.from_positions(training_x)
    bounds = np.array([training_x.min(axis=0), training_x.max(axis=0)])
    distance_to_bounds = np.abs((bounds - whitening.center) / whitening.scale).min()
    radius = BALL_RADIUS * np.clip(distance_to_bounds, 1e-9, 1)
    distance = np.linalg.norm(whitening.whiten_position(x), axis=-1) / radius
    log_volume = dim * np.log(np.pi * radius**2) / 2 - scipy.special.gammaln(dim / 2 + 1)
    log_q = np.where(distance < 1, -log_volume - whitening.log_volume, -np.inf)
    return log_q, 0.5 ** (1 / dim) - distance
