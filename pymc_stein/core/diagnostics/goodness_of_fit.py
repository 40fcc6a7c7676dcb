"""Test whether draws are from the posterior, by combining a kernel test and a moment test."""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import ArrayLike

from pymc_stein.core.checks.modes import MAX_MASS_ERROR, Mode, find_modes
from pymc_stein.core.diagnostics.moment_test import (
    Finding,
    fit_posterior_whitening,
    run_moment_test,
)
from pymc_stein.core.draws import Draws
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.kernel.base_kernel import BaseKernel, Kernel, resolve_kernel
from pymc_stein.core.kernel.preconditioner import (
    MEDIAN_DRAWS,
    build_kernel_space,
    compute_median_distance,
)
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.core.whitening import Whitening
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.runtime.limits import KERNEL_FORMULA_COST
from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import subsample_evenly
from pymc_stein.runtime.threads import limit_blas_threads

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 3999  # More resamples resolve smaller p-values.
MIN_BLOCKS = 12
MAX_BLOCKS = 64
ESS_PER_BLOCK = 4  # Shorter blocks are correlated; longer ones cost power.
MIN_ESS = 20
# Above this cost, the kernel test uses evenly spaced draws. The moment test always uses all.
MAX_KERNEL_COST = 2e9

RandomSeed = int | np.random.Generator | None


@dataclass(frozen=True)
class ArrayTest:
    """The result of a goodness-of-fit test.

    Attributes
    ----------
    statistic
        The squared kernel Stein discrepancy.
    pvalue
        The joint p-value of the kernel test and the moment test.
    findings
        The faults that are significant at the 0.05 level.
    """

    statistic: float
    pvalue: float
    findings: tuple[Finding, ...]


def stein_test(
    x: ArrayLike,
    score: ArrayLike,
    *,
    logp: ArrayLike | None = None,
    kernel: Kernel = "imq",
    smooth: ArrayLike | None = None,
    random_seed: RandomSeed = None,
    backend: Backend = None,
) -> ArrayTest:
    """Test whether the draws, in the order in which they were sampled, are from the posterior.

    Parameters
    ----------
    x, score, logp, kernel, smooth, backend
        As in :func:`thin`.
    random_seed
        The seed of the bootstrap.

    Returns
    -------
    ArrayTest
        Each of its ``findings`` has ``coordinates``, a ``fault``, its ``size`` and a ``pvalue``.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal([0, 0.3], size=(2000, 2))
    >>> worst = stein_test(x, -x, random_seed=0).findings[0]
    >>> worst.coordinates, worst.fault
    ((1,), 'shifted')
    """
    draws = Draws.from_arrays(x, score, logp, smooth)
    coordinate_indices = np.arange(draws.dim) if smooth is None else np.flatnonzero(smooth)
    base_kernel = resolve_kernel(kernel, backend=backend)
    return run_goodness_of_fit(draws, coordinate_indices, base_kernel, random_seed)


@limit_blas_threads()
def run_goodness_of_fit(
    draws: Draws, coordinate_indices: np.ndarray, base_kernel: BaseKernel, random_seed: RandomSeed
) -> ArrayTest:
    """Run all tests on ``draws``, and combine their p-values.

    ``coordinate_indices`` has shape (dim,), and labels the smooth coordinates in the findings.
    """
    constant_count = np.count_nonzero(np.ptp(draws.x, axis=(0, 1)) == 0)
    if not draws.dim or constant_count:
        raise SteinError(
            "The test needs variables that have a score, and draws that move in all of them, but "
            f"{draws.dim} coordinates have a score and {constant_count} of those are constant. "
            "Check the sampler with az.summary, and see pymc_stein.compute_scores for why a "
            "variable has no score."
        )
    whitening = fit_posterior_whitening(draws)
    moment_findings = run_moment_test(draws, whitening)
    statistic, kernel_pvalue = run_kernel_test(draws, whitening, base_kernel, random_seed)
    findings = [*run_mode_mass_test(draws, find_modes(draws)), *moment_findings]

    # The factor 2 is the Bonferroni correction for combining the findings with the kernel test.
    significant_findings = [
        replace(
            finding,
            coordinates=tuple(coordinate_indices[list(finding.coordinates)].tolist()),
            pvalue=2 * finding.pvalue,
        )
        for finding in findings
        if 2 * finding.pvalue < SIGNIFICANCE_LEVEL
    ]
    pvalue = min(2 * kernel_pvalue, *(2 * finding.pvalue for finding in findings), 1.0)
    return ArrayTest(statistic, float(pvalue), tuple(significant_findings))


def run_kernel_test(
    draws: Draws, whitening: Whitening, base_kernel: BaseKernel, random_seed: RandomSeed
) -> tuple[float, float]:
    """Return the mean of the Stein kernel over pairs of draws distant in time, and its p-value.

    The wild bootstrap gives each block of consecutive draws a random sign.
    """
    max_draw_count = int(np.sqrt(MAX_KERNEL_COST / (draws.dim + KERNEL_FORMULA_COST)))
    draw_indices = subsample_evenly(np.arange(draws.sample_count), max_draw_count)
    y, score = whitening(*draws.flat_arrays)
    ess = compute_ess(score.reshape(draws.x.shape)).min()
    if ess < MIN_ESS:
        raise SteinError(
            f"The scores have an effective sample size of {ess:.0f}, and the test needs "
            f"{MIN_ESS}. The chains have not converged, or are too short: sample for longer."
        )
    y = y[draw_indices]
    score = score[draw_indices]
    length_scale = compute_median_distance(subsample_evenly(y, MEDIAN_DRAWS)) / 2
    kernel = create_stein_kernel(build_kernel_space(y, score, length_scale), base_kernel)

    block_count = int(np.clip(ess / ESS_PER_BLOCK, MIN_BLOCKS, MAX_BLOCKS))
    edges = np.arange(block_count + 1) * len(draw_indices) // block_count
    block_sums = np.zeros((block_count, block_count))
    pair_count = 0
    # A block is paired with neither itself nor the adjacent one, with which it is correlated.
    for block in track_progress(range(2, block_count), block_count - 2):
        values = kernel.compute_rows(np.arange(edges[block], edges[block + 1]), edges[block - 1])
        block_sums[block, : block - 1] = np.add.reduceat(values.sum(axis=0), edges[: block - 1])
        pair_count += values.size

    signs = np.random.default_rng(random_seed).choice([-1.0, 1.0], (RESAMPLE_COUNT, block_count))
    resampled_sums = np.einsum("ij,ij->i", signs @ block_sums, signs)
    observed_sum = block_sums.sum()
    tolerance = 1e-9 * np.abs(block_sums).sum()
    exceedance_count = np.count_nonzero(resampled_sums >= observed_sum - tolerance)
    pvalue = (1 + exceedance_count) / (1 + RESAMPLE_COUNT)
    return float(kernel.factor * observed_sum / pair_count), pvalue


def run_mode_mass_test(draws: Draws, modes: list[Mode]) -> list[Finding]:
    """Compare each mode's fraction of the chains with its mass, and return the worst finding.

    Scores cannot detect that stuck chains misweight a mode, but ``logp`` can.
    """
    log_mass_mcse = np.hypot.reduce([mode.log_mass_mcse for mode in modes]) + 1e-9
    findings = []
    for mode in modes:
        fraction = len(draws.x[mode.chain_indices]) / draws.chain_count
        mass_error = fraction - mode.mass
        if abs(mass_error) > MAX_MASS_ERROR:
            z_score = abs(np.log(fraction / mode.mass)) / log_mass_mcse
            pvalue = 2 * scipy.special.ndtr(-z_score) * len(modes)
            # The finding names the coordinate that best distinguishes the mode.
            offsets = draws.x[mode.chain_indices].mean(axis=(0, 1)) - draws.x.mean(axis=(0, 1))
            coordinate = int(np.abs(offsets / draws.x.std(axis=(0, 1))).argmax())
            findings.append(Finding((coordinate,), "modes misweighted", mass_error, pvalue))
    return sorted(findings, key=lambda finding: finding.pvalue)[:1]
