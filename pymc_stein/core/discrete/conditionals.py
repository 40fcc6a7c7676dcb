"""Compute the full conditionals of a finite discrete variable, for many elements at once.

The log density is a sum of entries. If no entry depends on two elements of a group, the group is
conditionally independent, and one evaluation per value serves all its elements. Groups are
found by probing and verified at every draw, so the method applies to any graph.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
import scipy

from pymc_stein.errors import SteinError
from pymc_stein.runtime.slicing import subsample_evenly

PROBE_DRAW_COUNT = 8  # Fewer draws miss more dependencies, each of which costs a retry.
MAX_RETRIES = 3
ELEMENTS_PER_CHUNK = 4_000_000
MAX_PROBABILITIES_PER_GROUP = 30_000_000
MAX_COST = 1e10
# The owner index of an entry that depends on no element of the group.
NO_OWNER = -1


@dataclass(frozen=True)
class IndependentGroup:
    """Elements of a variable that are conditionally independent.

    Attributes
    ----------
    element_indices
        The indices of the elements in the flattened variable, with shape (element,).
    owner_indices
        For each entry of the log density, the index into ``element_indices`` of the one element
        that it depends on, or ``NO_OWNER``. The shape is (entry,).
    """

    element_indices: np.ndarray
    owner_indices: np.ndarray


class FullConditionals:
    """An iterable of the full conditionals of one variable, one group of elements at a time.

    Parameters
    ----------
    name
        The name of the variable, for error messages.
    evaluate_entries
        ``evaluate_entries(draw_indices, z)`` returns the (draw, entry) terms of the log density at
        those draws, with the variable's values replaced by ``z``.
    z
        The draws of the variable, with shape (draw, element).
    low, high
        The inclusive bounds of the support, with shape (draw, element).
    """

    def __init__(
        self,
        name: str,
        evaluate_entries: Callable[[np.ndarray, np.ndarray], np.ndarray],
        z: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
    ) -> None:
        outside_count = np.count_nonzero(((z < low) | (z > high)).any(axis=1))
        if outside_count:
            raise SteinError(
                f"{outside_count} draws of {name!r} lie outside its support in this model. Pass "
                "the model that was sampled."
            )
        self.name = name
        self.evaluate_entries = evaluate_entries
        self.z = z
        self.low = low
        self.high = high
        sample_count, element_count = z.shape
        self.draw_indices = np.arange(sample_count)
        self.probe_indices = subsample_evenly(self.draw_indices, PROBE_DRAW_COUNT)
        # The seed is fixed so that the same input gives the same groups.
        self.rng = np.random.default_rng(0)
        first_entries = evaluate_entries(self.draw_indices[:1], z[:1])
        self.entry_count = first_entries.shape[1]
        self.tolerance = 100 * float(np.finfo(first_entries.dtype).eps)

        self.value_count = int(high.max()) - int(low.min()) + 1
        if sample_count * self.value_count > MAX_PROBABILITIES_PER_GROUP:
            raise self._make_cost_error()
        self.support_values = int(low.min()) + np.arange(self.value_count)
        max_group_size = MAX_PROBABILITIES_PER_GROUP // (sample_count * self.value_count)
        batches = np.array_split(np.arange(element_count), ceil(element_count / max_group_size))
        self.planned_cost = 0
        self.groups = [group for batch in batches for group in self._plan_groups(batch)]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield element indices and their (draw, element, value) probabilities.

        Only an impossible value has a probability of exactly zero.
        """
        for group in self.groups:
            yield from self._evaluate_group(group, self.probe_indices, MAX_RETRIES)

    def _make_cost_error(self) -> SteinError:
        return SteinError(
            f"The conditionals of {self.name!r} exceed the cost limit: {len(self.z):,} draws, "
            f"{self.value_count:,} values, {self.entry_count:,} entries of the log density, and "
            f"{self.z.shape[1]:,} elements, of which those that share an entry need separate "
            "passes. Use every k-th draw, or leave the variable out of var_names."
        )

    def _plan_groups(self, element_indices: np.ndarray) -> Iterator[IndependentGroup]:
        """Split the elements recursively until each group is independent at the probe draws."""
        group = self._probe_owners(element_indices, self.probe_indices)
        if group is None:
            yield from self._split_group(element_indices)
            return
        self.planned_cost += len(self.z) * self.value_count * self.entry_count
        if self.planned_cost > MAX_COST:
            raise self._make_cost_error()
        yield group

    def _split_group(self, element_indices: np.ndarray) -> Iterator[IndependentGroup]:
        """Separate adjacent elements, which are the most likely to share an entry."""
        yield from self._plan_groups(element_indices[::2])
        yield from self._plan_groups(element_indices[1::2])

    def _probe_owners(
        self, element_indices: np.ndarray, draw_indices: np.ndarray
    ) -> IndependentGroup | None:
        """Find each entry's owner, or return ``None`` if an entry depends on two elements.

        Bit ``b`` of an owner's index is set if the entry changes with the elements whose indices
        have bit ``b`` set.
        """
        element_count = len(element_indices)
        owner_indices = np.zeros(self.entry_count, int)
        if element_count == 1:
            return IndependentGroup(element_indices, owner_indices)
        baseline = self.evaluate_entries(draw_indices, self.z[draw_indices])
        other_values = self._sample_other_values(draw_indices, element_indices)

        def find_changed_entries(mask: np.ndarray) -> np.ndarray:
            entries = self._evaluate_with_values(
                draw_indices, element_indices[mask], other_values[:, mask]
            )
            return self._is_different(entries, baseline).any(axis=0)

        has_owner = np.zeros(self.entry_count, bool)
        for bit in range((element_count - 1).bit_length()):
            is_bit_set = (np.arange(element_count) >> bit) % 2 == 1
            depends_on_unset = find_changed_entries(~is_bit_set)
            depends_on_set = find_changed_entries(is_bit_set)
            if (depends_on_unset & depends_on_set).any():
                return None
            owner_indices |= depends_on_set.astype(int) << bit
            has_owner |= depends_on_unset | depends_on_set
        has_owner &= owner_indices < element_count
        return IndependentGroup(element_indices, np.where(has_owner, owner_indices, NO_OWNER))

    def _evaluate_group(
        self, group: IndependentGroup, probe_indices: np.ndarray, retry_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the group's probabilities. If its owners are wrong, probe again or split it."""
        chunk_count = ceil(len(self.z) * self.entry_count / ELEMENTS_PER_CHUNK)
        probabilities = np.empty((len(self.z), len(group.element_indices), self.value_count))
        mismatched_indices = []
        for draw_indices in filter(len, np.array_split(self.draw_indices, chunk_count)):
            probabilities[draw_indices], is_mismatched = self._evaluate_chunk(group, draw_indices)
            mismatched_indices.extend(draw_indices[is_mismatched])
        if not mismatched_indices:
            yield group.element_indices, probabilities
            return

        # A dependency can be absent at the probe draws and present at others.
        del probabilities
        new_probes = subsample_evenly(np.array(mismatched_indices), 16 * PROBE_DRAW_COUNT)
        probe_indices = np.concatenate([probe_indices, new_probes])
        if retry_count:
            revised_group = self._probe_owners(group.element_indices, np.tile(probe_indices, 2))
            if revised_group is not None:
                yield from self._evaluate_group(revised_group, probe_indices, retry_count - 1)
                return
        for subgroup in self._split_group(group.element_indices):
            yield from self._evaluate_group(subgroup, probe_indices, MAX_RETRIES)

    def _evaluate_chunk(
        self, group: IndependentGroup, draw_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the group's conditionals at some draws, and verify its owners there.

        Returns
        -------
        probabilities
            The conditional probabilities, with shape (draw, element, value).
        is_mismatched
            A (draw,) mask of the draws at which the owners are wrong.
        """
        element_indices = group.element_indices
        owner_indices = group.owner_indices
        selection = np.ix_(draw_indices, element_indices)
        drawn_values = self.z[selection]
        low = self.low[selection]
        high = self.high[selection]
        baseline = self.evaluate_entries(draw_indices, self.z[draw_indices])
        nonfinite_count = np.count_nonzero(~np.isfinite(baseline).all(axis=1))
        if nonfinite_count:
            raise SteinError(
                f"The terms of the log density that involve {self.name!r} are not finite at "
                f"{nonfinite_count} or more draws, so they are not from this posterior. Pass the "
                "model that was sampled, with the data that it had then."
            )
        has_owner = owner_indices != NO_OWNER
        owned_entries = np.flatnonzero(has_owner)
        ownership_matrix = scipy.sparse.csr_array(
            (np.ones(len(owned_entries)), (owned_entries, owner_indices[owned_entries])),
            (self.entry_count, len(element_indices)),
        )

        # Correct owners predict every entry when a random half of the elements change.
        perturbed_values = np.where(
            self.rng.random(drawn_values.shape) < 0.5,
            self._sample_other_values(draw_indices, element_indices),
            drawn_values,
        )
        owner_values = perturbed_values[:, owner_indices]
        predicted = baseline.copy()
        is_mismatched = np.zeros(len(draw_indices), bool)
        logits = np.empty((*drawn_values.shape, self.value_count))
        unowned = np.s_[:, ~has_owner]
        for value_index, value in enumerate(self.support_values):
            entries = self._evaluate_with_values(
                draw_indices, element_indices, np.clip(value, low, high)
            )
            np.copyto(predicted, entries, where=(owner_values == value) & has_owner)
            is_mismatched |= self._is_different(entries[unowned], baseline[unowned]).any(axis=1)
            logp_change = (entries - baseline) @ ownership_matrix
            # A sampler rejects a value at which the log density is NaN.
            is_possible = (low <= value) & (value <= high) & ~np.isnan(logp_change)
            logits[..., value_index] = np.where(is_possible, logp_change, -np.inf)
        entries = self._evaluate_with_values(draw_indices, element_indices, perturbed_values)
        is_mismatched |= self._is_different(entries, predicted).any(axis=1)
        if len(element_indices) == 1:
            is_mismatched[:] = False

        probabilities = scipy.special.softmax(logits.clip(max=1e300), axis=-1)
        min_probabilities = np.where(logits > -np.inf, np.finfo(float).tiny, 0.0)
        return np.maximum(probabilities, min_probabilities), is_mismatched

    def _sample_other_values(
        self, draw_indices: np.ndarray, element_indices: np.ndarray
    ) -> np.ndarray:
        """Sample (draw, element) values of the support that differ from the drawn, if any do."""
        selection = np.ix_(draw_indices, element_indices)
        low = self.low[selection]
        support_size = self.high[selection] - low + 1
        offsets = self.rng.integers(1, np.maximum(support_size, 2))
        return low + (self.z[selection] - low + offsets) % support_size

    def _evaluate_with_values(
        self, draw_indices: np.ndarray, element_indices: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Evaluate the (draw, entry) log density terms with some elements set to ``values``."""
        z = self.z[draw_indices]
        z[:, element_indices] = values
        return self.evaluate_entries(draw_indices, z)

    def _is_different(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return ~np.isclose(first, second, rtol=self.tolerance, atol=self.tolerance, equal_nan=True)
