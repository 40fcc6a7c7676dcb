"""The backend-independent interface of the Stein kernel between draws."""

from dataclasses import dataclass

import numpy as np

from pymc_stein.core.kernel.base_kernel import BaseKernel
from pymc_stein.core.kernel.objective import RunningObjective
from pymc_stein.core.kernel.preconditioner import KernelSpace
from pymc_stein.errors import SteinError


@dataclass(frozen=True)
class MarginalKernel:
    """The kernel ``Σₖ (−w₀|u − v| + w₁uv + w₂u²v²) + (Σₖ w₃uv)²``, with ``k`` over marginals.

    Attributes
    ----------
    values
        The standardized values ``u``, as (candidate, marginal).
    weights
        ``w₀`` to ``w₃``, as (4, marginal): the energy, linear, quadratic and cross terms.
    diagonal
        The kernel between each candidate and itself, as (candidate,).
    mean_embedding
        The mean of the kernel between each candidate and the weighted draws, as (candidate,).
    """

    values: np.ndarray
    weights: np.ndarray
    diagonal: np.ndarray
    mean_embedding: np.ndarray

    def __add__(self, other: "MarginalKernel") -> "MarginalKernel":
        """Add two kernels, of which at most one may have cross terms."""
        return MarginalKernel(
            np.vstack([self.values.T, other.values.T]).T,
            np.hstack([self.weights, other.weights]),
            self.diagonal + other.diagonal,
            self.mean_embedding + other.mean_embedding,
        )


class SteinKernel:
    """The Stein kernel matrix of a set of draws, evaluated on demand by a backend.

    Attributes
    ----------
    factor
        The constant factor of the kernel space. All kernel values omit it.
    diagonal
        The kernel between each draw and itself, as (sample,).
    """

    def __init__(self, space: KernelSpace, base_kernel: BaseKernel) -> None:
        self.sample_count, self.dim = space.x.shape
        self.factor = space.factor
        self.diagonal = self.load_draws(space, base_kernel)
        if not np.isfinite(self.diagonal.sum()):
            raise SteinError(
                f"The Stein kernel overflows: the largest score is {np.abs(space.score).max():.2g}"
                " in absolute value. Remove the draws that have not reached the posterior."
            )

    @classmethod
    def select_greedy(
        cls, space: KernelSpace, base_kernel: BaseKernel, thinned_count: int
    ) -> np.ndarray:
        """Select draw indices, each minimizing the discrepancy given the earlier ones."""
        stein_kernel = cls(space, base_kernel)
        with stein_kernel.create_objective(stein_kernel.diagonal) as objective:
            return objective.select_indices(thinned_count)

    @staticmethod
    def get_scale_and_precision(
        space: KernelSpace, base_kernel: BaseKernel
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the precision, each as (dim,).

        A second-order operator acts in the coordinates where the kernel is isotropic, so its
        precision is folded into the scale.
        """
        ones = np.ones_like(space.scale)
        precision = ones if space.precision is None else space.precision
        if base_kernel.order == 1:
            return space.scale, precision
        return space.scale * precision**0.5, ones

    def load_draws(self, space: KernelSpace, base_kernel: BaseKernel) -> np.ndarray:
        """Store the draws in the backend's layout, and return the kernel's diagonal."""
        raise NotImplementedError

    def sum_pairs(self, weights: np.ndarray | None = None) -> float:
        """Compute ``Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ)``, in an order that is independent of the thread count."""
        raise NotImplementedError

    def compute_rows(self, indices: np.ndarray, column_count: int | None = None) -> np.ndarray:
        """Compute ``K[indices, :column_count]``, where ``K`` is the kernel matrix."""
        raise NotImplementedError

    def create_objective(
        self,
        initial_values: np.ndarray,
        stein_weight: float = 1.0,
        marginal_kernel: MarginalKernel | None = None,
        cache_size: float = np.inf,
    ) -> RunningObjective:
        """Create a running sum of columns of ``stein_weight × K + marginal_kernel``.

        Parameters
        ----------
        initial_values
            The objective before any draw is selected, as (sample,).
        cache_size
            The number of columns that a cache would need to hold. If it is finite, the backend
            may cache columns, and every weight passed to ``add_point`` must be ±1.
        """
        raise NotImplementedError
