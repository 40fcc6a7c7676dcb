"""Run the checks that precede any use of the draws: burn-in, then modes, then bias."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_stein.core.checks.bias import BiasCheck
from pymc_stein.core.checks.burn_in import count_burn_in
from pymc_stein.core.checks.modes import Mode, can_find_modes, find_modes, may_have_missed_modes
from pymc_stein.core.draws import Draws
from pymc_stein.core.operator.user_basis import require_mean_zero
from pymc_stein.runtime.threads import limit_blas_threads

BURN_IN_CHECK = "burn-in"
MODES_CHECK = "stuck chains"
BIAS_CHECK = "bias"
CHECK_NAMES = (BURN_IN_CHECK, MODES_CHECK, BIAS_CHECK)


@dataclass(frozen=True)
class Screening:
    """The checks that ran on the draws, and their results. The default means that none ran.

    Attributes
    ----------
    checked
        The names of the checks that ran.
    burn_in
        The number of leading draws that were dropped from each chain.
    mode_masses
        The posterior probability of each mode in which chains are stuck.
    dropped_chains
        The zero-based indices of the chains in modes of negligible mass.
    unweighed
        Whether the chains are stuck in modes whose masses could not be estimated.
    missed_modes
        Whether the posterior probably has modes that no chain found.
    corrected
        Whether the draws were biased, and were corrected with weights.
    """

    checked: tuple[str, ...] = ()
    burn_in: int = 0
    mode_masses: tuple[float, ...] = (1.0,)
    dropped_chains: tuple[int, ...] = ()
    unweighed: bool = False
    missed_modes: bool = False
    corrected: bool = False


@dataclass(frozen=True)
class ValidatedDraws:
    """Draws with the results of their checks.

    Attributes
    ----------
    draws
        All draws, including the burn-in.
    screening
        The summary of the checks.
    modes, bias_checks
        The modes, and the bias check of each one's draws after the burn-in.
    correction_weights
        For each mode, (chain × draw,) weights that correct its bias, or ``None`` if it has none.
    """

    draws: Draws
    screening: Screening = Screening()
    modes: Sequence[Mode] = (Mode(slice(None)),)
    bias_checks: Sequence[BiasCheck] = ()
    correction_weights: Sequence[np.ndarray | None] = (None,)

    def split_by_mode(self, array: Any) -> list[Any]:
        """Split a (chain, draw, ...) array into each mode's chains, without the burn-in."""
        return [array[mode.chain_indices, self.screening.burn_in :] for mode in self.modes]

    def combine_mode_weights(self, weights_by_mode: Iterable[np.ndarray]) -> np.ndarray:
        """Combine weights that sum to one within each mode into (chain, draw) weights."""
        burn_in = self.screening.burn_in
        weights = np.zeros(self.draws.x.shape[:2])
        for mode, mode_weights in zip(self.modes, weights_by_mode, strict=True):
            by_chain = mode_weights.reshape(-1, self.draws.draw_count - burn_in)
            weights[mode.chain_indices, burn_in:] = mode.mass * by_chain
        return weights

    def resample_indices(self) -> np.ndarray:
        """Resample the draws systematically, and return flat indices that have equal weights."""
        positions_by_mode = self.split_by_mode(self.draws.x)
        weights_by_mode = [
            np.ones(x.shape[:2]) / len(x) / x.shape[1] if correction is None else correction
            for x, correction in zip(positions_by_mode, self.correction_weights, strict=True)
        ]
        weights = self.combine_mode_weights(weights_by_mode).ravel()
        sample_count = np.count_nonzero(weights)
        levels = (np.arange(sample_count) + 0.5) / sample_count
        return weights.cumsum().searchsorted(levels * weights.sum())


@limit_blas_threads()
def validate_draws(draws: Draws) -> ValidatedDraws:
    """Check ``draws`` for burn-in, stuck chains and bias, and raise if they cannot be corrected.

    Draws with importance weights come from another density, so only their bias is checked.
    """
    is_unweighted = draws.weights is None
    burn_in = count_burn_in(draws) if is_unweighted else 0
    post_burn_in = draws[:, burn_in:].condition_on_constants()
    modes = find_modes(post_burn_in) if is_unweighted else [Mode(slice(None))]
    bias_checks = [
        BiasCheck(post_burn_in[mode.chain_indices].condition_on_constants()) for mode in modes
    ]
    corrections = [check.compute_correction_weights() for check in bias_checks]
    for check, correction in zip(bias_checks, corrections, strict=True):
        if correction is None:
            require_mean_zero(check.draws)

    has_run = {
        BURN_IN_CHECK: is_unweighted,
        MODES_CHECK: is_unweighted and can_find_modes(post_burn_in),
        BIAS_CHECK: bias_checks[0].is_testable,
    }
    all_chains = np.arange(draws.chain_count)
    used_chains = np.concatenate([all_chains[mode.chain_indices] for mode in modes])
    screening = Screening(
        checked=tuple(name for name in CHECK_NAMES if has_run[name]),
        burn_in=burn_in,
        mode_masses=tuple(float(mode.mass) for mode in modes),
        dropped_chains=tuple(np.setdiff1d(all_chains, used_chains).tolist()),
        unweighed=modes[0].has_unknown_mass,
        missed_modes=may_have_missed_modes(modes),
        corrected=any(correction is not None for correction in corrections),
    )
    return ValidatedDraws(draws, screening, modes, bias_checks, corrections)
