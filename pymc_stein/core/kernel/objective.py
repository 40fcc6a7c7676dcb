"""Greedy selection and replacement sweeps over a running sum of kernel columns."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from pymc_stein.core.draws import find_unique_rows
from pymc_stein.runtime.progress import track_progress


class RunningObjective(AbstractContextManager["RunningObjective"]):
    """The increase in the squared discrepancy that selecting each draw would cause."""

    def __exit__(self, *_: object) -> None:
        pass

    def add_point(self, index: int, weight: float) -> int:
        """Add ``2 × weight × K[:, index]`` to the values, and return the index of their minimum.

        A negative ``weight`` removes a selected draw. Ties resolve to the lowest index.
        """
        raise NotImplementedError

    def subtract_reward(self, reward: np.ndarray) -> None:
        raise NotImplementedError

    def get_values(self) -> np.ndarray:
        raise NotImplementedError

    def evict_column(self, index: int) -> None:
        """Evict the column of a draw that is no longer selected, if the backend caches it."""

    def select_indices(
        self, thinned_count: int, *, reward: np.ndarray | None = None, sweep_count: int = 0
    ) -> np.ndarray:
        """Select draws greedily, then replace each in turn with the best candidate.

        Parameters
        ----------
        thinned_count
            The number of draws to select.
        reward
            A (sample,) array that is subtracted from the values before each greedy step.
        sweep_count
            The number of replacement passes over the selected draws.

        Returns
        -------
        numpy.ndarray
            The draw indices, as (thinned_count,). An index may repeat.
        """
        selected: list[int] = []
        for _ in track_progress(range(thinned_count), thinned_count, "Selecting draws"):
            if reward is not None:
                self.subtract_reward(reward)
            if selected:
                selected.append(self.add_point(selected[-1], +1))
            else:
                selected.append(int(self.get_values().argmin()))
        # The sum now includes every selected draw except the last, as each swap expects.
        swap_count = sweep_count * thinned_count
        for step in track_progress(range(swap_count), swap_count, "Refining the selection"):
            slot = step % thinned_count
            self.add_point(selected[slot - 1], +1)
            previous_index = selected[slot]
            selected[slot] = self.add_point(previous_index, -1)
            if selected[slot] != previous_index:
                self.evict_column(previous_index)
        return np.array(selected)


def map_to_first_occurrences(
    keys: np.ndarray, get_rows: Callable[[np.ndarray], np.ndarray], indices: np.ndarray
) -> np.ndarray:
    """Replace each of ``indices`` with the index of the first identical draw.

    A matrix product can round identical draws differently, which breaks their ties arbitrarily.

    Parameters
    ----------
    keys
        One coordinate of each draw, as (sample,). Only draws with matching keys are compared.
    get_rows
        Maps draw indices to all the coordinates of those draws.
    """
    candidates = np.flatnonzero(np.isin(keys, keys[indices]))
    first_indices, inverse_indices = find_unique_rows(get_rows(candidates))
    return candidates[first_indices[inverse_indices[candidates.searchsorted(indices)]]]
