"""Stein thinning, on arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.checks.screening import Screening, ValidatedDraws, validate_draws
from pymc_stein.core.checks.weighted_sample import WeightedSample
from pymc_stein.core.draws import Draws, check_draw_count, flatten_chains, validate_draw_values
from pymc_stein.core.kernel.base_kernel import BaseKernel, Kernel, resolve_kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.thinning.accuracy import MarginalMoments
from pymc_stein.core.thinning.balanced import SWEEP_COUNT, count_candidates, select_balanced
from pymc_stein.core.thinning.greedy import (
    select_gradient_free,
    select_greedy,
    select_regularized,
)
from pymc_stein.core.thinning.marginal_kernel import Histograms
from pymc_stein.core.thinning.student_mixture import fit_auxiliary
from pymc_stein.errors import SteinError, require_one_of
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.limits import check_kernel_cost
from pymc_stein.runtime.threads import limit_blas_threads

Method = Literal["balanced", "greedy", "regularized", "gradient_free"]


def thin(
    x: ArrayLike,
    score: ArrayLike | None,
    draws: int,
    *,
    logp: ArrayLike | None = None,
    method: Method = "balanced",
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    marginals: ArrayLike | None = None,
    smooth: ArrayLike | None = None,
    curvature: ArrayLike | None = None,
    auxiliary: tuple[ArrayLike, ArrayLike] | None = None,
    backend: Backend = None,
) -> np.ndarray:
    """Select the draws that best represent the posterior.

    Parameters
    ----------
    x, score
        Positions in an unconstrained space, and the gradient of the log density at each:
        ``(draw, dim)`` or ``(chain, draw, dim)``. With no gradient, ``score`` is ``None``.
    draws
        The number of draws to select. A draw may be selected more than once.
    logp
        The log density at each draw. Without it, burn-in is detected from the positions alone,
        and chains stuck in different modes are not weighted by the modes' masses.
    method, kernel, preconditioner, backend
        As in :func:`pymc_stein.stein_thin`.
    marginals
        The values, one row per draw, whose marginals ``"balanced"`` preserves; ``x`` by default.
    smooth
        One boolean per dim. Where it is false, the score is not used and may be NaN.
    curvature
        For ``"regularized"``: the second derivative of ``logp`` along each axis, shaped like ``x``.
    auxiliary
        For ``"gradient_free"``: the log density and the score of an approximation to the
        posterior, at each draw. By default one is fitted, and the result is checked.

    Returns
    -------
    numpy.ndarray
        Indices into the draws, with the chains concatenated.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(4000, 3))
    >>> thinned = x[thin(x, -x, 100)]
    >>> bool(np.abs(thinned.mean(axis=0)).max() < 0.01)
    True
    """
    all_draws = Draws.from_arrays(x, score, logp, smooth)
    check_draw_count(draws, all_draws.sample_count)
    request = ThinningRequest.from_arguments(method, int(draws), kernel, preconditioner, backend)
    request.check_method_arguments("balanced", marginals=marginals)
    request.check_method_arguments("regularized", curvature=curvature)
    request.check_method_arguments("gradient_free", auxiliary=auxiliary)
    if all_draws.logp is None and method in ("regularized", "gradient_free"):
        raise SteinError(f"method={method!r} needs the log density at each draw. Pass logp.")

    def get_marginals() -> tuple[np.ndarray, Sequence[int]]:
        source = x if marginals is None else marginals
        values = validate_draw_values("marginals", source, x, all_draws)
        return values, values.shape[2:]

    def get_curvature() -> np.ndarray:
        if curvature is None:
            raise SteinError(
                "method='regularized' needs the second derivative of logp along each axis. Pass "
                "it as curvature, or use pm.stein_thin, which computes it from the model."
            )
        return Draws.from_arrays(x, curvature, names=("x", "curvature")).score

    def get_auxiliary() -> Draws | None:
        if auxiliary is None:
            return None
        if auxiliary[0] is None:
            raise SteinError(
                "auxiliary[0] is None, but auxiliary must be a pair: the log density and the "
                "score at each draw."
            )
        return Draws.from_arrays(x, auxiliary[1], auxiliary[0], names=("x", "the auxiliary score"))

    skips_validation = curvature is not None or auxiliary is not None
    indices, _ = request(
        ThinningInputs(all_draws, get_marginals, get_curvature, get_auxiliary, skips_validation)
    )
    return indices


@dataclass
class ThinningInputs:
    """The draws to thin, and further inputs that are computed only if the method needs them.

    Attributes
    ----------
    get_marginals
        Returns the (chain, draw, marginal) values to balance, and the size of each variable.
    get_curvature
        Returns the second derivative of the log density along each axis, as (chain, draw, dim).
    get_auxiliary
        Returns the draws with the auxiliary log density and score, or ``None`` to fit a density.
    skips_validation
        Whether ``"regularized"`` and ``"gradient_free"`` run on all the draws without any checks,
        as published.
    histograms
        The marginals of all the draws, if ``draws`` is a subsample of them.
    """

    draws: Draws
    get_marginals: Callable[[], tuple[ColumnValues, Sequence[int]]]
    get_curvature: Callable[[], np.ndarray]
    get_auxiliary: Callable[[], Draws | None]
    skips_validation: bool = False
    histograms: Histograms | None = None

    @cached_property
    def validated(self) -> ValidatedDraws:
        return validate_draws(self.draws)

    @cached_property
    def weighted_sample(self) -> WeightedSample:
        with limit_blas_threads():
            return WeightedSample.from_validated(self.validated)

    def take_candidate_rows(self, values: Any) -> np.ndarray:
        """Flatten (chain, draw, ...) values to the rows of the draws that may be selected."""
        if self.skips_validation:
            return flatten_chains(values)
        return self.weighted_sample.take_rows(values)


@dataclass(frozen=True)
class ThinningRequest:
    """A thinning method with its options. Calling it runs the method."""

    method: Method
    thinned_count: int
    base_kernel: BaseKernel
    preconditioner: Preconditioner

    @classmethod
    def from_arguments(
        cls,
        method: Method,
        thinned_count: int,
        kernel: Kernel = "imq",
        preconditioner: Preconditioner = "whiten",
        backend: Backend = None,
    ) -> Self:
        require_one_of("method", method, Method)
        return cls(method, thinned_count, resolve_kernel(kernel, backend=backend), preconditioner)

    def check_method_arguments(self, method: Method, **arguments: object) -> None:
        """Raise if any of ``arguments``, which only ``method`` uses, is set for another method."""
        for name, value in arguments.items():
            if value is not None and method != self.method:
                raise SteinError(
                    f"Only method={method!r} uses {name}, but method is {self.method!r}. Change "
                    f"method, or omit {name}."
                )

    def compute_reference_moments(
        self, inputs: ThinningInputs, warmup_count: int
    ) -> MarginalMoments:
        """Compute the moments that the thinned draws should match.

        ``"greedy"`` does not validate the draws, so it gets the unweighted moments of the draws
        after the first ``warmup_count`` of each chain.
        """
        draws = inputs.draws
        marginals, _ = inputs.get_marginals()
        if self.method == "greedy":
            is_post_warmup = np.tile(np.arange(draws.draw_count) >= warmup_count, draws.chain_count)
            weights = is_post_warmup / is_post_warmup.sum()
            return MarginalMoments.from_weighted_values(marginals, weights, None)
        weights = inputs.weighted_sample.expand_weights(draws.sample_count)
        return MarginalMoments.from_weighted_values(marginals, weights, inputs.validated)

    @limit_blas_threads()
    def __call__(self, inputs: ThinningInputs) -> tuple[np.ndarray, Screening]:
        """Return the flat indices of the selected draws, and the results of the validation."""
        draws = inputs.draws
        options = (self.thinned_count, self.base_kernel, self.preconditioner)
        if self.method == "balanced":
            marginals, variable_sizes = inputs.get_marginals()
            candidate_count = min(draws.sample_count, count_candidates(self.thinned_count))
            check_kernel_cost(
                (1 + 2 * SWEEP_COUNT) * candidate_count * self.thinned_count,
                draws.dim + sum(variable_sizes),
                "Reduce draws, or pass fewer var_names.",
            )
            sample = inputs.weighted_sample
            selected = select_balanced(
                sample, marginals, variable_sizes, inputs.histograms, *options
            )
            return sample.indices[selected], inputs.validated.screening

        conditioned_count = draws.conditioned.shape[2]
        check_kernel_cost(
            draws.sample_count * self.thinned_count, draws.dim + conditioned_count, "Reduce draws."
        )
        if self.method != "gradient_free" and draws.conditioned.size:
            raise SteinError(
                f"method={self.method!r} needs a score in every coordinate, and would ignore "
                f"{conditioned_count} that are discrete or not smooth. Use method='balanced'."
            )
        if self.method == "greedy":
            selected = select_greedy(flatten_chains(draws.x), flatten_chains(draws.score), *options)
            return selected, Screening()

        if self.method == "regularized":
            arrays = (draws.x, draws.score, draws.logp, inputs.get_curvature())
            x, score, logp, curvature = map(inputs.take_candidate_rows, arrays)
            selected = select_regularized(x, score, logp, curvature, *options)
        else:
            x, log_ratio, score = evaluate_auxiliary(inputs)
            selected = select_gradient_free(x, log_ratio, score, *options)
        if inputs.skips_validation:
            return selected, Screening()
        if inputs.weighted_sample.is_misrepresented_by(selected):
            raise SteinError(
                f"On this posterior, the draws that method={self.method!r} selects misrepresent "
                "a marginal. That happens with several modes or many dimensions. Use "
                "method='balanced'."
            )
        return inputs.weighted_sample.indices[selected], inputs.validated.screening


def evaluate_auxiliary(inputs: ThinningInputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positions, ``log(q / p)`` and the score of ``q`` at the candidate draws.

    The auxiliary density ``q`` is fitted unless the caller provided one.
    """
    take_rows = inputs.take_candidate_rows
    auxiliary = inputs.get_auxiliary()
    if auxiliary is None:
        x = np.hstack([inputs.weighted_sample.x, inputs.weighted_sample.conditioned])
        log_ratio, score = fit_auxiliary(x, take_rows(inputs.draws.logp))
        return x, log_ratio, score
    log_ratio = take_rows(auxiliary.logp) - take_rows(inputs.draws.logp)
    return take_rows(auxiliary.x), log_ratio, take_rows(auxiliary.score)
