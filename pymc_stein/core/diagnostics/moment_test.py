"""Test which means, scales and correlations are biased, in time linear in the number of draws.

With ``Σ`` an estimate of the posterior's covariance, ``a = Σ score`` is about ``mean − x``. So
``aₖ`` and ``Σₖₗ + (xₖ − x̄ₖ) aₗ``, which have mean zero under the posterior, measure each fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_stein.core.draws import Draws
from pymc_stein.core.stats.zero_mean import compute_zero_mean_pvalues
from pymc_stein.core.whitening import Whitening, build_symmetric_roots

# Bounds on the number of pairs tested. More draws rank the pairs more reliably, so need fewer.
PAIR_COUNT_BOUNDS = (5, 100)
MAX_PAIR_ELEMENTS = 1e7
MAX_DIM_FOR_PAIRS = 3000


@dataclass(frozen=True)
class Finding:
    """One way in which the draws differ from the posterior.

    Attributes
    ----------
    coordinates
        The indices of the one or two coordinates concerned.
    fault
        The kind of difference, such as ``"shifted"`` or ``"too narrow"``.
    size
        The effect size: for example, a shift in standard deviations, or a ratio of scales.
    pvalue
        The p-value, adjusted for the number of tests.
    """

    coordinates: tuple[int, ...]
    fault: str
    size: float
    pvalue: float


class MomentControls(NamedTuple):
    """The control variates that test one kind of moment.

    Attributes
    ----------
    values
        The controls, with shape (chain × draw, control).
    hypothesis_count
        The number of controls of this kind, including any that were screened out.
    coordinates, faults, effect_sizes
        For each control, the corresponding fields of its :class:`Finding`.
    """

    values: np.ndarray
    hypothesis_count: int
    coordinates: list[tuple[int, ...]]
    faults: list[str]
    effect_sizes: np.ndarray


def fit_posterior_whitening(draws: Draws) -> Whitening:
    """Whiten by the geometric mean of the draws' covariance and the scores' inverse covariance.

    For a Gaussian posterior that is its covariance, whatever the distribution of the draws.
    """
    x, score = draws.flat_arrays
    initial = Whitening.from_positions(x)
    score = initial(x, score)[1]
    score = score - score.mean(axis=0)
    if initial.correlation_roots is None:
        return Whitening(initial.center, initial.scale / np.sqrt(score.std(axis=0).clip(1e-12)))
    _, initial_root = initial.correlation_roots
    eigenvalues, eigenvectors = np.linalg.eigh(score.T @ score / len(x))
    eigenvalues = eigenvalues.clip(1e-12 * eigenvalues[-1] + 1e-24)
    # The geometric mean is factor @ factor.T, in the standardized coordinates.
    factor = initial_root @ eigenvectors / eigenvalues**0.25
    sd = np.linalg.norm(factor, axis=1)
    singular_vectors, singular_values, _ = np.linalg.svd(factor / sd[:, None])
    roots = build_symmetric_roots(singular_vectors, singular_values)
    return Whitening(initial.center, initial.scale * sd, roots)


def run_moment_test(draws: Draws, whitening: Whitening) -> list[Finding]:
    """Return a finding for every control, by increasing Bonferroni-adjusted p-value."""
    families = list(build_moment_controls(draws, whitening))
    findings = []
    for family in families:
        by_chain = family.values.reshape(draws.chain_count, draws.draw_count, -1)
        pvalues = compute_zero_mean_pvalues(by_chain)
        adjusted = np.minimum(pvalues * family.hypothesis_count * len(families), 1)
        for coordinates, fault, effect_size, pvalue in zip(
            family.coordinates, family.faults, family.effect_sizes, adjusted, strict=True
        ):
            findings.append(Finding(coordinates, fault, effect_size, float(pvalue)))
    return sorted(findings, key=lambda finding: finding.pvalue)


def build_moment_controls(draws: Draws, whitening: Whitening) -> Iterator[MomentControls]:
    """Yield the controls for the means, the scales, the shapes and the correlations."""
    x, score = draws.flat_arrays
    dim = draws.dim
    y = (x - whitening.center) / whitening.scale
    # This is a = Σ score, in standardized coordinates.
    scaled_score = score * whitening.scale
    correlation = None
    if whitening.correlation_roots is not None:
        _, root = whitening.correlation_roots
        correlation = root @ root
        scaled_score = scaled_score @ correlation
    coordinates: list[tuple[int, ...]] = [(index,) for index in range(dim)]

    shifts = -scaled_score.mean(axis=0)
    yield MomentControls(scaled_score, dim, coordinates, ["shifted"] * dim, shifts)

    variance_terms = -y * scaled_score
    scale_ratios = np.sqrt(variance_terms.mean(axis=0).clip(0))
    faults = np.where(scale_ratios < 1, "too narrow", "too wide").tolist()
    yield MomentControls(1 - variance_terms, dim, coordinates, faults, scale_ratios)

    # A Gaussian fitted to a skewed posterior passes the first two tests. The constant makes this
    # control insensitive to a shift.
    shape_controls = (np.cos(y) - np.exp(-0.5)) * scaled_score - np.sin(y)
    shape_errors = shape_controls.mean(axis=0)
    yield MomentControls(shape_controls, dim, coordinates, ["wrong shape"] * dim, shape_errors)

    if 1 < dim <= MAX_DIM_FOR_PAIRS:
        yield build_correlation_controls(y, scaled_score, variance_terms, correlation)


def build_correlation_controls(
    y: np.ndarray, a: np.ndarray, variance_terms: np.ndarray, correlation: np.ndarray | None
) -> MomentControls:
    """Build ``yᵢ aⱼ + yⱼ aᵢ − ρᵢⱼ (yᵢ aᵢ + yⱼ aⱼ)`` for the pairs with the largest means.

    Parameters
    ----------
    y, a, variance_terms
        The standardized positions, ``Σ score`` and ``−y a``, each with shape (draw, dim).
    correlation
        The posterior's estimated (dim, dim) correlations ``ρ``, or ``None`` for the identity.
    """
    i, j = np.triu_indices(y.shape[1], 1)
    rho = np.zeros(len(i)) if correlation is None else correlation[i, j]
    products = y.T @ a / len(y)
    half_means = (products[i, j] + products[j, i] - rho * (products[i, i] + products[j, j])) / 2
    pair_count = int(np.clip(MAX_PAIR_ELEMENTS / len(y), *PAIR_COUNT_BOUNDS))
    selected = np.argsort(-np.abs(half_means) / (1 - rho**2 + 1e-12))[:pair_count]
    i = i[selected]
    j = j[selected]
    rho = rho[selected]

    controls = (
        y[:, i] * a[:, j] + y[:, j] * a[:, i] + rho * (variance_terms[:, i] + variance_terms[:, j])
    )
    if correlation is None:
        effect_sizes = -half_means[selected]
    else:
        covariance = (y[:, i] * y[:, j]).mean(axis=0)
        effect_sizes = covariance / (y[:, i].std(axis=0) * y[:, j].std(axis=0)) - rho
    return MomentControls(
        values=controls,
        hypothesis_count=len(half_means),
        coordinates=list(zip(i.tolist(), j.tolist(), strict=True)),
        faults=["correlation missed"] * len(selected),
        effect_sizes=effect_sizes,
    )
