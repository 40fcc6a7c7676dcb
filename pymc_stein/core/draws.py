"""Validate draws, shape them as (chain, draw, dim), and split the coordinates by smoothness."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.ess import compute_ess, compute_weights_ess
from pymc_stein.errors import SteinError
from pymc_stein.runtime.slicing import FlatView


@dataclass(frozen=True)
class Draws:
    """Positions, scores and related arrays, each with leading axes (chain, draw).

    Attributes
    ----------
    x, score
        The positions and scores of the smooth coordinates, with shape (chain, draw, dim).
    conditioned
        The other coordinates, with shape (chain, draw, coordinate).
    logp
        The unnormalized log density, with shape (chain, draw), if it is known.
    basis
        The user's control variates, with shape (chain, draw, control).
    weights
        Importance weights, with shape (chain, draw), if there are any.
    coordinate_order
        The original indices of the smooth and then the conditioned coordinates, or ``None`` if
        the coordinates have not been split.
    """

    x: np.ndarray
    score: np.ndarray
    conditioned: np.ndarray
    logp: np.ndarray | None
    basis: np.ndarray
    weights: np.ndarray | None = None
    coordinate_order: np.ndarray | None = None

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike,
        score: ArrayLike | None,
        logp: ArrayLike | None = None,
        smooth: ArrayLike | None = None,
        names: tuple[str, str] = ("x", "score"),
    ) -> Self:
        """Validate a user's arrays and reshape them.

        Parameters
        ----------
        x, score
            Positions and scores, with shape (draw,), (draw, dim) or (chain, draw, dim). If
            ``score`` is ``None``, no coordinate is smooth.
        logp
            The log density, with one value per draw.
        smooth
            A (dim,) mask of the coordinates in which Stein's identity holds. By default, all.
        names
            The names of ``x`` and ``score`` in error messages.
        """
        x_name, score_name = names
        x = to_float_array(x_name, x)
        has_score = score is not None
        score = to_float_array(score_name, x if score is None else score)
        if x.shape != score.shape or x.ndim not in (1, 2, 3) or not x.size:
            raise SteinError(
                f"{x_name} has shape {x.shape} and {score_name} {score.shape}. They must have one "
                "shape, (draw, dim) or (chain, draw, dim), and not be empty."
            )
        sample_shape = get_sample_shape(x)
        if logp is not None:
            logp = validate_finite("logp", to_float_array("logp", logp))
            if logp.shape != sample_shape:
                raise SteinError(
                    f"logp has shape {logp.shape}. Give one value per draw: {sample_shape}."
                )
            logp = np.atleast_2d(logp)

        chain_count = sample_shape[0] if len(sample_shape) == 2 else 1
        shape = (chain_count, sample_shape[-1], -1)
        x = validate_finite(x_name, x).reshape(shape)
        score = score.reshape(shape)
        is_smooth = np.ones(x.shape[2], bool) if smooth is None else np.asarray(smooth)
        if is_smooth.shape != x.shape[2:] or is_smooth.dtype != bool:
            raise SteinError(
                f"smooth has shape {is_smooth.shape} and dtype {is_smooth.dtype}, but must hold "
                f"one boolean for each of the {x.shape[2]} dims."
            )
        draws = cls(x, score, conditioned=x[..., :0], logp=logp, basis=x[..., :0])
        draws = draws.restrict_smooth(is_smooth & has_score)
        validate_finite(score_name, draws.score)
        return draws

    @property
    def chain_count(self) -> int:
        return self.x.shape[0]

    @property
    def draw_count(self) -> int:
        """The number of draws per chain."""
        return self.x.shape[1]

    @property
    def sample_count(self) -> int:
        """The number of draws in all chains."""
        return self.chain_count * self.draw_count

    @property
    def dim(self) -> int:
        """The number of smooth coordinates."""
        return self.x.shape[2]

    @cached_property
    def flat_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """``x`` and ``score``, with shape (chain × draw, dim)."""
        return flatten_chains(self.x), flatten_chains(self.score)

    @cached_property
    def position(self) -> np.ndarray:
        """All coordinates in their original order, with shape (chain × draw, coordinate)."""
        if self.coordinate_order is None:
            return flatten_chains(self.x)
        stacked = np.hstack([flatten_chains(self.x), flatten_chains(self.conditioned)])
        return stacked[:, self.coordinate_order.argsort()]

    @cached_property
    def coordinate_indices(self) -> np.ndarray:
        """The current index of each original coordinate, which is below ``dim`` if it is smooth."""
        if self.coordinate_order is None:
            return np.arange(self.dim)
        return self.coordinate_order.argsort()

    @cached_property
    def min_ess(self) -> float:
        """The smallest ESS of the smooth coordinates, or of the others if none is smooth."""
        weight_efficiency = 1.0
        if self.weights is not None:
            weight_efficiency = compute_weights_ess(self.weights.ravel()) / self.sample_count
        coordinates = self.x if self.dim else self.conditioned
        return weight_efficiency * float(compute_ess(coordinates).min())

    def __getitem__(self, index: Any) -> Self:
        """Select chains or draws, in order. Selecting all returns ``self``, with its caches."""
        if self.x[index].shape == self.x.shape:
            return self
        return self.map_arrays(lambda array: array[index])

    def take_rows(self, indices: np.ndarray | slice) -> Self:
        """Select draws by their flat ``indices``, and return them as one chain."""
        return self.map_arrays(lambda array: FlatView(array)[indices][None])

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Apply ``function`` to each array that has (chain, draw) axes."""
        mapped: dict[str, Any] = {}
        for field in fields(self):
            array = getattr(self, field.name)
            if array is not None and field.name != "coordinate_order":
                mapped[field.name] = function(array)
        return replace(self, **mapped)

    def restrict_smooth(self, mask: np.ndarray) -> Self:
        """Condition on the smooth coordinates outside the (dim,) ``mask``."""
        if mask.all():
            return self
        conditioned = np.concatenate([self.conditioned, self.x[..., ~mask]], axis=-1)
        indices = np.flatnonzero(mask)
        # A contiguous range needs no copy.
        if len(indices) and indices[-1] - indices[0] < len(indices):
            x = self.x[..., indices[0] : indices[-1] + 1]
            score = self.score[..., indices[0] : indices[-1] + 1]
        else:
            x = self.x.take(indices, axis=-1)
            score = self.score.take(indices, axis=-1)
        smooth_order, conditioned_order = np.split(self.coordinate_indices.argsort(), [self.dim])
        order = np.concatenate([smooth_order[mask], conditioned_order, smooth_order[~mask]])
        return replace(self, x=x, score=score, conditioned=conditioned, coordinate_order=order)

    def find_varying_coordinates(self) -> np.ndarray:
        """Return a (dim,) mask of the smooth coordinates that are not constant."""
        # The last draw of each chain decides most coordinates, without a pass over all draws.
        is_varying = (self.x[:, -1] != self.x[0, 0]).any(axis=0)
        is_undecided = ~is_varying
        differs = self.x[..., is_undecided] != self.x[0, 0, is_undecided]
        is_varying[is_undecided] = differs.any(axis=(0, 1))
        return is_varying

    def condition_on_constants(self) -> Self:
        """Condition on the constant coordinates, which have no scale."""
        return self.restrict_smooth(self.find_varying_coordinates())


def get_sample_shape(x: np.ndarray) -> tuple[int, ...]:
    """Return the shape of the chain and draw axes of positions. A vector is one coordinate."""
    return x.shape[:-1] or x.shape


def flatten_chains(array: np.ndarray) -> np.ndarray:
    """Reshape a (chain, draw, ...) array to (chain × draw, ...)."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def to_quantity_major(values: np.ndarray) -> np.ndarray:
    """Convert (chain, draw, quantity) values to contiguous (quantity, draw), for faster sums."""
    return np.ascontiguousarray(flatten_chains(values).T)


def to_chain_major(values: np.ndarray, chain_count: int) -> np.ndarray:
    """Return a (chain, draw, quantity) view of (quantity, draw) values."""
    return np.moveaxis(values.reshape(len(values), chain_count, -1), 0, -1)


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct rows of a matrix, in the order of their first occurrence.

    Returns
    -------
    first_indices
        The increasing index of each distinct row's first occurrence.
    inverse
        For each row, an index into ``first_indices``: ``rows[first_indices][inverse]`` is ``rows``.
    """
    keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first_indices), first_indices.argsort().argsort()[inverse]


def validate_draw_values(name: str, values: ArrayLike, x: ArrayLike, draws: Draws) -> np.ndarray:
    """Check that the argument ``name`` has finite ``values`` for each draw of the user's ``x``.

    Returns the values with shape (chain, draw, element), to match ``draws``.
    """
    values = validate_finite(name, to_float_array(name, values))
    sample_shape = get_sample_shape(np.asarray(x))
    if values.shape[: len(sample_shape)] != sample_shape:
        raise SteinError(
            f"{name} has shape {values.shape}, but must start with the shape of the draws, "
            f"{sample_shape}."
        )
    return values.reshape(draws.chain_count, draws.draw_count, values.size // draws.sample_count)


def validate_weights(weights: ArrayLike, x: ArrayLike, draws: Draws) -> np.ndarray:
    """Check importance weights, and return them with shape (chain, draw) and a mean of one."""
    weights = validate_draw_values("weights", weights, x, draws)
    if weights.shape[2] != 1 or weights.min() < 0 or not weights.any():
        raise SteinError(
            "weights must hold one number per draw, none negative and not all zero, but has "
            f"{weights.shape[2]} per draw, with {np.count_nonzero(weights < 0)} negative and "
            f"{np.count_nonzero(weights > 0)} positive in total. For log weights, pass "
            "np.exp(log_weights - log_weights.max())."
        )
    weights = weights[..., 0] / weights.max()
    return weights / weights.mean()


def to_float_array(name: str, array: ArrayLike) -> np.ndarray:
    """Convert the argument ``name`` to a C-contiguous float64 array."""
    try:
        return np.asarray(array, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise SteinError(f"{name} must be a rectangular array of numbers: {error}") from error


def validate_finite(name: str, array: np.ndarray) -> np.ndarray:
    """Return ``array``, or raise an error about the argument ``name`` if it is not finite."""
    # A finite sum validates almost every array in one pass, with no allocation.
    with np.errstate(all="ignore"):
        has_finite_sum = np.isfinite(np.einsum(array, range(array.ndim), []))
    if not has_finite_sum and not np.isfinite(array).all():
        raise SteinError(
            f"{name} has {np.count_nonzero(~np.isfinite(array))} NaN or infinite values. Fix "
            "them at their source: dropping those draws could bias the result."
        )
    return array


def check_draw_count(requested: int, available: int) -> None:
    """Raise unless ``requested``, the argument ``draws``, is an integer from 1 to ``available``."""
    is_integer = isinstance(requested, Integral) and not isinstance(requested, bool)
    if not is_integer or not 1 <= requested <= available:
        raise SteinError(
            f"draws={requested!r} cannot be kept out of {available}. Pass an integer from 1 "
            f"to {available}."
        )
