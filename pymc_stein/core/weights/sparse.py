"""Minimize ``wᵀKw`` over sparse non-negative weights that sum to one."""

import numpy as np
import scipy

from pymc_stein.core.weights.dense import JITTER, KernelRowFunction
from pymc_stein.runtime.progress import track_progress

# Each iteration exceeds the support size by this fraction, then removes the least useful draws.
EXTRA_CAPACITY_FRACTION = 0.25
MAX_ITERATIONS = 8
# The iterations stop when the squared discrepancy improves by less than this factor.
MIN_IMPROVEMENT_FACTOR = 1.005


class ActiveSet:
    """A set of draws with weights ``v = K⁻¹1``, and the effect of adding or removing any draw.

    The squared discrepancy of the normalized weights ``v / Σv`` is ``1 / Σv``.

    Attributes
    ----------
    indices
        The indices of the active draws. Only this many rows of the two matrices are in use.
    basis
        A (capacity, capacity) matrix with ``basisᵀ basis = K⁻¹`` on the active draws.
    factor
        ``basis @ K[indices]``, as (capacity, sample). Its rows are orthonormal under ``K⁻¹``.
    residuals
        ``1 − Kv``, as (sample,).
    residual_diagonal
        The diagonal of ``K − factorᵀ factor``, as (sample,).
    """

    def __init__(
        self, compute_rows: KernelRowFunction, diagonal: np.ndarray, capacity: int
    ) -> None:
        self.compute_rows = compute_rows
        self.jitter = JITTER * diagonal
        self.indices: list[int] = []
        self.factor = np.empty((capacity, len(diagonal)))
        self.basis = np.zeros((capacity, capacity))
        self.residuals = np.ones(len(diagonal))
        self.residual_diagonal = diagonal.copy()

    def solve_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return ``v``, and the signed square root of the loss in ``Σv`` from removing a draw."""
        basis = self.basis[: len(self.indices), : len(self.indices)]
        v = basis.sum(axis=1) @ basis
        return v, v / np.sqrt(np.einsum("ij,ij->j", basis, basis))

    def add_best_draw(self) -> bool:
        """Add the draw that increases ``Σv`` most, then remove any draw with a negative weight.

        Return whether a draw was added.
        """
        gains = self.residuals / np.sqrt(np.maximum(self.residual_diagonal, 0) + self.jitter)
        gains[self.indices] = 0
        index = int(gains.argmax())
        size = len(self.indices)
        if gains[index] <= 0 or self.residuals[index] < 1e-4:
            return False
        projection = self.factor[:size, index]
        pivot = np.sqrt(max(self.residual_diagonal[index], 0) + self.jitter[index])
        kernel_row = self.compute_rows(np.array([index]))[0]
        self.factor[size] = (kernel_row - projection @ self.factor[:size]) / pivot
        self.factor[size, index] = pivot
        self.basis[:size, size] = 0
        self.basis[size, : size + 1] = np.append(-projection @ self.basis[:size, :size], 1) / pivot
        self.indices.append(index)
        self.update_residuals(size, -1)
        self.prune_draws(len(self.indices))
        return True

    def prune_draws(self, max_size: int) -> None:
        """Remove the least useful draws until at most ``max_size`` remain, all with ``v > 0``."""
        while True:
            _, losses = self.solve_weights()
            if not (losses.min() <= 0 or len(self.indices) > max_size):
                return
            self.remove_draw(int(losses.argmin()))

    def remove_draw(self, slot: int) -> None:
        """Remove the draw ``self.indices[slot]``.

        A Householder reflection moves its whole contribution to the last row, which is dropped.
        """
        last = len(self.indices) - 1
        reflector = self.basis[: last + 1, slot].copy()
        reflector[last] += np.copysign(np.linalg.norm(reflector), reflector[last])
        scale = -2 / (reflector @ reflector)
        for matrix in (self.factor[: last + 1], self.basis[: last + 1]):
            scipy.linalg.blas.dger(
                scale, reflector @ matrix, reflector, a=matrix.T, overwrite_a=True
            )
        self.update_residuals(last, +1)
        self.basis[:last, slot] = self.basis[:last, last]
        self.indices[slot] = self.indices[last]
        self.indices.pop()

    def update_residuals(self, row: int, sign: int) -> None:
        """Update the residuals for a ``row`` that is added (``sign=-1``) or removed (``+1``)."""
        self.residuals += sign * self.basis[row, : len(self.indices)].sum() * self.factor[row]
        self.residual_diagonal += sign * self.factor[row] ** 2


def solve_sparse_weights(
    compute_rows: KernelRowFunction, diagonal: np.ndarray, support_size: int
) -> np.ndarray:
    """Compute (sample,) weights, of which at most ``support_size`` are nonzero.

    Forward selection alternates with backward elimination, and each ranks the draws by their exact
    effect on the discrepancy. ``diagonal`` is that of ``K``.
    """
    capacity = min(support_size + 1 + int(EXTRA_CAPACITY_FRACTION * support_size), len(diagonal))
    active_set = ActiveSet(compute_rows, diagonal, capacity)
    best_weights = np.zeros(len(diagonal))
    for _ in range(MAX_ITERATIONS):
        for _ in track_progress(range(3 * capacity), capacity):
            if len(active_set.indices) == capacity or not active_set.add_best_draw():
                break
        active_set.prune_draws(support_size)
        weights, _ = active_set.solve_weights()
        previous_sum = best_weights.sum()
        if weights.sum() > previous_sum:
            best_weights[:] = 0
            best_weights[active_set.indices] = weights
        if weights.sum() < MIN_IMPROVEMENT_FACTOR * previous_sum:
            break
    return best_weights / best_weights.sum()
