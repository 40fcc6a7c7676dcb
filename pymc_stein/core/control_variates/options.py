"""The validated arguments that select the control variates and the estimator."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, Self

from pymc_stein.core.draws import Draws
from pymc_stein.core.ess import compute_weights_ess
from pymc_stein.core.kernel.base_kernel import BaseKernel, Kernel, resolve_kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.operator.polynomials import count_terms
from pymc_stein.core.regression.crossfit import GramFunction, compute_gram
from pymc_stein.errors import SteinError, require_one_of
from pymc_stein.graphs.evaluate import jax_backend
from pymc_stein.graphs.evaluate.options import Backend, validate_backend

Method = Literal["polynomial", "cf", "secf"]
Order = int | Literal["auto"]
Penalty = Literal["auto", "ridge", "lasso", "elastic_net", None]

MIN_DRAW_COUNT = 16  # Two for each fold.
MAX_FIXED_CONTROLS = 5000
MAX_FIXED_ELEMENTS = 5e8


@dataclass(frozen=True)
class ZvcvOptions:
    """The validated arguments of ``zvcv``.

    Attributes
    ----------
    method, penalty, preconditioner
        As in :func:`pymc_stein.zvcv`.
    order
        The polynomial order, or ``None`` if it is selected automatically.
    base_kernel
        The kernel, or ``None`` for ``method="polynomial"``.
    compute_gram
        Computes Gram matrices on the selected backend.
    """

    method: Method
    order: int | None
    penalty: Penalty
    base_kernel: BaseKernel | None
    preconditioner: Preconditioner
    compute_gram: GramFunction

    @classmethod
    def from_arguments(
        cls,
        method: Method = "polynomial",
        order: Order = "auto",
        penalty: Penalty = "auto",
        kernel: Kernel = "imq",
        preconditioner: Preconditioner = "whiten",
        stein_order: int = 1,
        backend: Backend = None,
    ) -> Self:
        """Validate the arguments of :func:`pymc_stein.zvcv`."""
        require_one_of("method", method, Method)
        require_one_of("penalty", penalty, Penalty)
        is_integer = isinstance(order, Integral) and not isinstance(order, bool)
        fixed_order = int(order) if is_integer and int(order) >= 1 else None
        if order != "auto" and fixed_order is None:
            raise SteinError(
                f"order={order!r} is not allowed. Use 'auto' or a whole number of at least 1."
            )
        if method == "cf" and fixed_order is not None:
            raise SteinError(
                f"method='cf' has no polynomials, but order={order!r}. Omit order, or use "
                "method='secf'."
            )

        base_kernel = None
        if method != "polynomial":
            base_kernel = resolve_kernel(kernel, stein_order, backend)
        elif (kernel, is_default_preconditioner(preconditioner), stein_order) != ("imq", True, 1):
            raise SteinError(
                "kernel, preconditioner and stein_order belong to method='cf' and 'secf', but "
                "method='polynomial'. Change method, or omit those arguments."
            )
        uses_jax = validate_backend(backend) == "jax"
        gram_function = jax_backend.compute_gram if uses_jax else compute_gram
        return cls(method, fixed_order, penalty, base_kernel, preconditioner, gram_function)

    @property
    def is_penalized(self) -> bool:
        return self.penalty not in ("auto", None)

    @property
    def is_default(self) -> bool:
        """Whether every family is tried, including the per-quantity ones."""
        return self.method == "polynomial" and self.order is None and not self.is_penalized

    @property
    def has_fixed_length_scale(self) -> bool:
        return not is_default_preconditioner(self.preconditioner)

    @property
    def estimator_name(self) -> str:
        """The key in ``ESTIMATORS``: cross-fitting, unless the options leave nothing to select."""
        if self.method == "polynomial":
            return "least squares" if self.order and self.penalty is None else "cross-fitted"
        is_fixed = (self.method == "cf" or self.order) and self.has_fixed_length_scale
        return "interpolating" if is_fixed and not self.is_penalized else "cross-fitted"

    def check_size(self, draws: Draws, dim: int) -> None:
        """Raise if there are too few ``draws``, or too many controls in ``dim`` coordinates."""
        if draws.sample_count < MIN_DRAW_COUNT:
            raise SteinError(
                f"{draws.sample_count} draws are too few to estimate the MCSE. Sample at least "
                f"{MIN_DRAW_COUNT}."
            )
        if draws.weights is not None:
            ess = compute_weights_ess(draws.weights.ravel())
            if ess < MIN_DRAW_COUNT:
                raise SteinError(
                    f"The weights leave {ess:.1f} effective draws, too few to estimate the MCSE. "
                    f"At least {MIN_DRAW_COUNT} are needed: draw from a density closer to the "
                    "posterior."
                )
        if self.order is None:
            return
        control_count = count_terms(dim, self.order) + draws.basis.shape[2]
        limit = int(min(MAX_FIXED_CONTROLS, MAX_FIXED_ELEMENTS / draws.sample_count))
        if self.estimator_name != "cross-fitted":
            limit = min(limit, draws.sample_count - 2)
        if control_count > limit:
            raise SteinError(
                f"order={self.order} in {dim} dimensions makes {control_count:,} control variates, "
                f"and the limit with {draws.sample_count:,} draws is {limit:,}. Use order='auto' "
                "or a lower order, or name fewer control_vars."
            )


def is_default_preconditioner(preconditioner: Preconditioner) -> bool:
    return isinstance(preconditioner, str) and preconditioner == "whiten"
