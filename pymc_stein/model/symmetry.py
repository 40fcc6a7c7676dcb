"""Find symmetries of the posterior that map the draws to a mode that no chain visited.

A symmetry is a combination of moves: swaps of components or variables, and reflections. Each move
fixes the origin of the unconstrained space. So a symmetry still holds when only some variables
take their values and the others are at the origin, and the search can add one variable at a time.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations, compress, islice
from typing import NamedTuple

import numpy as np

from pymc_stein.errors import SteinError
from pymc_stein.model.normalization import get_rv_op_name
from pymc_stein.model.scores import ModelScores
from pymc_stein.runtime.slicing import subsample_evenly

logger = logging.getLogger(__name__)

BALANCE_DRAW_COUNT = 200
VERIFICATION_DRAW_COUNT = 8
# A visited symmetry moves an element up as often as down.
MIN_MINORITY_FRACTION = 0.05
MAX_COMPONENT_COUNT = 50
MAX_COMPONENT_DISTANCE = 4
MAX_VARIABLE_DISTANCE = 12
MAX_CANDIDATE_COUNT = 2000
BATCH_SIZE = 256


class Move(NamedTuple):
    """A swap or a reflection of some variables.

    Attributes
    ----------
    description : str
        A phrase for error messages, such as "negating 'x'".
    variables : tuple of int
        The indices of the variables that it changes.
    apply : callable
        Maps the (draw, ...) array of each of those variables to its image.
    components : tuple of int, optional
        The two indices or labels that it swaps, if any.
    """

    description: str
    variables: tuple[int, ...]
    apply: Callable[..., Sequence[np.ndarray]]
    components: tuple[int, int] | None = None


class Candidate(NamedTuple):
    """Moves that may be part of a symmetry, and the variables that are not at the origin."""

    moves: tuple[Move, ...]
    active: frozenset[int]

    def extend(self, move: Move) -> "Candidate":
        """Return a copy with ``move`` added, and its variables active."""
        return Candidate((*self.moves, move), self.active.union(move.variables))

    def accepts(self, move: Move) -> bool:
        """Return whether ``move`` swaps the same components as the other moves."""
        pairs = {other.components for other in (*self.moves, move)}
        return len(pairs - {None}) <= 1

    def apply(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the image of each variable's (draw, ...) ``values`` under the moves."""
        images = list(values)
        for move in self.moves:
            move_images = move.apply(*(values[k] for k in move.variables))
            for k, image in zip(move.variables, move_images, strict=True):
                images[k] = image
        return images


def find_unvisited_symmetry(scores: ModelScores) -> str | None:
    """Describe a symmetry that maps the draws to an unvisited region, or return ``None``."""
    indices = subsample_evenly(np.arange(len(scores.x)), BALANCE_DRAW_COUNT)
    values = [array[indices] for array in scores.values]
    discrete_indices = frozenset(k for k, array in enumerate(values) if array.dtype.kind != "f")
    moves = list(generate_moves(scores, values))
    label_moves = list(generate_label_moves(scores, values, discrete_indices))
    # A discrete variable has no origin that its relabeling fixes, so it is always active.
    empty = Candidate((), discrete_indices)
    roots = [
        empty.extend(move) for move in (*moves, *label_moves) if has_unvisited_values(move, values)
    ]
    roots += [
        root.extend(move)
        for root in roots
        for move in label_moves
        if root.accepts(move) and not set(root.moves[0].variables) & set(move.variables)
    ]
    # The last draw is past any burn-in.
    filter_candidates = partial(select_invariant, scores, [array[-1:] for array in values])
    with np.errstate(all="ignore"):
        candidates = filter_candidates(roots[:MAX_CANDIDATE_COUNT])
        for index in range(len(values)):
            variable_moves = [move for move in moves if index in move.variables]
            pending = [candidate for candidate in candidates if index not in candidate.active]
            candidates = [candidate for candidate in candidates if index in candidate.active]
            extensions = generate_extensions(pending, index, variable_moves)
            candidates += filter_candidates(list(islice(extensions, MAX_CANDIDATE_COUNT)))
        probes = [subsample_evenly(array, VERIFICATION_DRAW_COUNT) for array in values]
        symmetries = select_invariant(scores, probes, candidates)
    for symmetry in sorted(symmetries, key=lambda candidate: len(candidate.moves)):
        if has_unvisited_positions(scores, symmetry.apply(values), scores.x[indices]):
            return ", and ".join(move.description for move in symmetry.moves)
    return None


def has_unvisited_positions(scores: ModelScores, images: list[np.ndarray], x: np.ndarray) -> bool:
    """Return whether the positions of ``images`` are separated from the (draw, coordinate) ``x``.

    A transform can map an image outside the support, such as a negated Cholesky factor, to the
    position of the original.
    """
    try:
        image_x = scores.density.space.compute_positions(images, offsets=()).x
    except SteinError as error:
        logger.debug("An image lies outside the support: %s", error)
        return False
    return is_one_sided(x, np.where(np.isclose(image_x, x, rtol=1e-9, atol=1e-12), x, image_x))


def generate_extensions(
    candidates: Sequence[Candidate], index: int, moves: Sequence[Move]
) -> Iterator[Candidate]:
    """Activate the variable ``index`` in each candidate: unchanged, or by one of ``moves``."""
    for candidate in candidates:
        yield Candidate(candidate.moves, candidate.active | {index})
    for candidate in candidates:
        for move in moves:
            if candidate.active.isdisjoint(move.variables) and candidate.accepts(move):
                yield candidate.extend(move)


def select_invariant(
    scores: ModelScores, values: Sequence[np.ndarray], candidates: Sequence[Candidate]
) -> list[Candidate]:
    """Select the ``candidates`` that preserve the density at each (draw, ...) of ``values``."""
    if not candidates:
        return []
    draw_count = len(values[0])
    if len(candidates) * draw_count <= BATCH_SIZE:
        try:
            is_invariant = compare_densities(scores, values, candidates)
            return list(compress(candidates, is_invariant))
        except (IndexError, ValueError) as error:
            # An image outside the support fails its whole batch.
            if len(candidates) == 1:
                logger.debug("Rejected %s: %s", candidates[0].moves[-1].description, error)
                return []
    middle = len(candidates) // 2
    return [
        *select_invariant(scores, values, candidates[:middle]),
        *select_invariant(scores, values, candidates[middle:]),
    ]


def compare_densities(
    scores: ModelScores, values: Sequence[np.ndarray], candidates: Sequence[Candidate]
) -> np.ndarray:
    """Return a (candidate,) mask of those that preserve the density at each draw of ``values``."""
    density = scores.density
    images = zip(values, *(candidate.apply(values) for candidate in candidates), strict=True)
    positions = density.space.compute_positions([np.concatenate(parts) for parts in images], ()).x
    positions = positions.reshape(len(candidates) + 1, len(values[0]), -1)
    variable_sizes = [columns.stop - columns.start for columns in density.input_slices]
    is_active = np.array(
        [[k in candidate.active for k in range(len(values))] for candidate in candidates]
    )
    masks, mask_indices = np.unique(is_active, axis=0, return_inverse=True)
    originals = np.repeat(masks, variable_sizes, axis=1)[:, None] * positions[0]
    transformed = np.repeat(is_active, variable_sizes, axis=1)[:, None] * positions[1:]
    points = np.concatenate([originals, transformed])
    logp = density(points.reshape(-1, points.shape[2])).logp.reshape(points.shape[:2])
    expected = logp[mask_indices.ravel()]
    tolerance = max(1e-9, 30 * density.epsilon)
    actual = logp[len(masks) :]
    return np.isclose(actual, expected, rtol=tolerance, atol=1e-6, equal_nan=True).all(axis=1)


def has_unvisited_values(move: Move, values: Sequence[np.ndarray]) -> bool:
    """Return whether ``move`` is one-sided for any of its variables, whose draws are ``values``."""
    arrays = [values[k] for k in move.variables]
    return any(map(is_one_sided, arrays, move.apply(*arrays)))


def is_one_sided(array: np.ndarray, image: np.ndarray) -> bool:
    """Return whether ``image - array``, as (draw, ...), has an element of nearly constant sign."""
    counts = np.array([(image > array).sum(axis=0), (image < array).sum(axis=0)])
    is_frequent = counts.max(axis=0) > len(array) / 2
    return bool((is_frequent & (counts.min(axis=0) < MIN_MINORITY_FRACTION * len(array))).any())


def generate_moves(scores: ModelScores, values: Sequence[np.ndarray]) -> Iterator[Move]:
    """Generate the reflections and swaps of the variables, whose draws are ``values``."""
    names = [repr(rv.name) for rv in scores.variables]
    groups: dict[object, list[int]] = {}
    for k, (rv, array) in enumerate(zip(scores.variables, values, strict=True)):
        groups.setdefault((get_rv_op_name(rv), array.shape, array.dtype), []).append(k)
        if array.dtype.kind != "f" or not array.size:
            continue
        transform = scores.density.space.transforms[rv]
        transform_name = getattr(transform, "name", None)
        if transform_name not in ("log", "logodds", "simplex", "ordered"):
            yield Move(f"negating {names[k]}", (k,), lambda value: [-value])
        if transform_name in ("logodds", "interval") and 0 <= array.min() <= array.max() <= 1:
            yield Move(f"subtracting {names[k]} from 1", (k,), lambda value: [1 - value])
    for group in groups.values():
        for i, j in generate_pairs(len(group), MAX_VARIABLE_DISTANCE):
            description = f"swapping {names[group[i]]} with {names[group[j]]}"
            yield Move(description, (group[i], group[j]), lambda first, second: [second, first])
    for k, array in enumerate(values):
        if array.dtype.kind == "f":
            yield from generate_component_swaps(k, names[k], array.shape)


def generate_component_swaps(index: int, name: str, shape: tuple[int, ...]) -> Iterator[Move]:
    """Generate swaps along each axis of a (draw, ...) ``shape``, and along equal axes at once."""
    for length in sorted({size for size in shape[1:] if size <= MAX_COMPONENT_COUNT}):
        axes = [axis for axis in range(1, len(shape)) if shape[axis] == length]
        for subset in [*combinations(axes, 1), *combinations(axes, 2)]:
            for i, j in generate_pairs(length, MAX_COMPONENT_DISTANCE):
                description = f"swapping two of the {length} components of {name} ({i} and {j})"
                yield Move(description, (index,), partial(swap_components, subset, i, j), (i, j))


def generate_label_moves(
    scores: ModelScores, values: Sequence[np.ndarray], discrete_indices: frozenset[int]
) -> Iterator[Move]:
    """Generate swaps of two labels, in each of the discrete variables and in all at once."""
    label_variables = [
        k
        for k in sorted(discrete_indices)
        if values[k].size and 0 <= values[k].min() <= values[k].max() < MAX_COMPONENT_COUNT
    ]
    for subset in dict.fromkeys([*combinations(label_variables, 1), tuple(label_variables)]):
        label_count = max((max(int(values[k].max()) + 1, 2) for k in subset), default=0)
        names = ", ".join(repr(scores.variables[k].name) for k in subset)
        for i, j in generate_pairs(label_count, MAX_COMPONENT_DISTANCE):
            description = f"swapping the labels {i} and {j} in {names}"
            yield Move(description, subset, partial(swap_labels, i, j), (i, j))


def generate_pairs(count: int, max_distance: int) -> Iterator[tuple[int, int]]:
    """Generate the pairs ``i < j < count`` with ``j - i <= max_distance``, nearest first."""
    for distance in range(1, max_distance + 1):
        yield from ((i, i + distance) for i in range(count - distance))


def swap_components(axes: Sequence[int], i: int, j: int, array: np.ndarray) -> list[np.ndarray]:
    """Swap the indices ``i`` and ``j`` along each of the ``axes`` of ``array``."""
    order = np.arange(array.shape[axes[0]])
    order[[i, j]] = j, i
    for axis in axes:
        array = array.take(order, axis=axis)
    return [array]


def swap_labels(i: int, j: int, *arrays: np.ndarray) -> list[np.ndarray]:
    """Swap the values ``i`` and ``j`` in each of the ``arrays``."""
    return [np.where(array == i, j, np.where(array == j, i, array)) for array in arrays]
