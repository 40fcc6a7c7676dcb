"""Level functions and level sets, which tell the control variates how a quantity varies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Maps positions of shape (draw, coordinate) to three arrays: the function's values, (draw,); the
# indices of the coordinates that it depends on; and its gradient in those, (index, draw). It must
# be continuous. How closely it matches the quantity affects only the variance reduction.
LevelFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class LevelSet:
    """The surface on which a quantity jumps.

    Attributes
    ----------
    level_function
        A function of the position with a known gradient.
    threshold
        The value of ``level_function`` at the jump. ``None`` means that the quantity has no jump
        and varies continuously with ``level_function``.
    rank_uncertainty
        For a threshold fitted to the draws, roughly how many draws may lie on the wrong side.
    """

    level_function: LevelFunction
    threshold: float | None = None
    rank_uncertainty: float = 0.0


@dataclass(frozen=True)
class CoordinateLevel:
    """The level function of a quantity that is monotonic in one coordinate.

    ``sign`` is 1 if the quantity increases with the coordinate, and -1 if it decreases.
    """

    coordinate_index: int
    sign: float

    def __call__(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = self.sign * position[:, self.coordinate_index]
        gradient = np.full((1, len(position)), self.sign)
        return values, np.array([self.coordinate_index]), gradient


@dataclass(frozen=True, eq=False)
class MarginalLevelMap:
    """Maps a value of a quantity to the corresponding threshold of its level function.

    Attributes
    ----------
    level_function
        The quantity's level function.
    values
        The quantity at some draws, shape (draw,).
    position
        The positions of those draws, shape (draw, coordinate).
    is_identity
        Whether the level function equals the quantity. If not, the two are matched by rank.
    """

    level_function: LevelFunction
    values: np.ndarray
    position: np.ndarray
    is_identity: bool

    @cached_property
    def quantile_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted values of the quantity, and those of the level function."""
        return np.sort(self.values), np.sort(self.level_function(self.position)[0])

    def make_level_set(self, value: float) -> LevelSet:
        """Return the level set on which the quantity equals ``value``."""
        if self.is_identity:
            return LevelSet(self.level_function, value)
        return LevelSet(self.level_function, float(np.interp(value, *self.quantile_table)))
