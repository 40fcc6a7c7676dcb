"""Estimate the probabilities of a discrete variable's values, from conditionals and by counting."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from pymc_stein.core.draws import Draws, flatten_chains, to_quantity_major
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.stats.mcse import compute_residual_mcse, compute_student_factor
from pymc_stein.core.stats.plain_mean import (
    PerQuantityRecord,
    PlainMean,
    QuantityMetadata,
    make_column_slices,
)

# The two estimates are inconsistent if they differ by more than this many standard errors.
DISAGREEMENT_Z_THRESHOLD = 5.0
MIN_MCSE = 1e-14
TAIL_RANK = 10  # A larger rank increases the MCSE.


@dataclass(frozen=True)
class ProbabilityEstimates(PerQuantityRecord):
    """The probability of each value of each element. Each field has shape (element × value,).

    Attributes
    ----------
    mean, mcse
        The mean of the conditional probabilities, and its standard error.
    plain_mean, plain_mcse
        The fraction of the draws that have the value, and its standard error.
    ess
        The effective sample size of the conditional probabilities.
    """

    mean: np.ndarray
    mcse: np.ndarray
    plain_mean: np.ndarray
    plain_mcse: np.ndarray
    ess: np.ndarray

    @classmethod
    def from_conditionals(
        cls, groups: Iterable[tuple[np.ndarray, np.ndarray]], z: np.ndarray, values: np.ndarray
    ) -> Self:
        """Average the conditionals, one group of elements at a time.

        Parameters
        ----------
        groups
            Pairs of element indices and their (chain × draw, element, value) probabilities.
        z
            The draws, with shape (chain, draw, element).
        values
            The support, with shape (value,).
        """
        arrays = {field.name: np.empty((z.shape[2], len(values))) for field in fields(cls)}
        for element_indices, conditionals in groups:
            by_chain = conditionals.reshape(*z.shape[:2], *conditionals.shape[1:])
            estimates = average_conditionals(by_chain, z[..., element_indices], values)
            for name, array in arrays.items():
                array[element_indices] = getattr(estimates, name).reshape(-1, len(values))
        return cls(**{name: array.ravel() for name, array in arrays.items()})

    @property
    def is_inconsistent(self) -> bool:
        """Whether the two estimates of any probability differ significantly."""
        tolerance = DISAGREEMENT_Z_THRESHOLD * (self.mcse + self.plain_mcse)
        return bool((abs(self.mean - self.plain_mean) > tolerance).any())

    def stack_statistics(self) -> np.ndarray:
        """Stack ``mean``, ``mcse``, ``plain_mean`` and ``plain_mcse`` as (4, element × value).

        If the two estimates are inconsistent, the MCSE includes their difference.
        """
        mcse = self.mcse
        if self.is_inconsistent:
            mcse = np.hypot(mcse, self.mean - self.plain_mean)
        return np.array([self.mean, mcse, self.plain_mean, self.plain_mcse])


def average_conditionals(
    conditionals: np.ndarray, z: np.ndarray, values: np.ndarray
) -> ProbabilityEstimates:
    """Average (chain, draw, element, value) ``conditionals``, and count ``values`` in ``z``."""
    probabilities = conditionals.reshape(*z.shape[:2], -1)
    indicators = (z[..., None] == values).reshape(probabilities.shape)
    draws = Draws.from_arrays(z, np.zeros(z.shape), smooth=np.zeros(z.shape[2], bool))
    # If the other variables always determine an element, its conditional is just an indicator.
    is_determined = ((conditionals > 0).sum(axis=-1) == 1).all(axis=(0, 1)).repeat(len(values))
    estimates = []
    for batch in make_column_slices(probabilities):
        metadata = QuantityMetadata.from_events(np.ones_like(is_determined[batch]))
        plain = PlainMean.from_batch(indicators[..., batch].astype(float), metadata, draws)
        mean = probabilities[..., batch].mean(axis=(0, 1))
        ess = compute_ess(probabilities[..., batch])
        mcse = compute_probability_mcse(probabilities[..., batch], ess)
        mcse = np.where(is_determined[batch], plain.mcse, mcse)
        estimates.append(ProbabilityEstimates(mean, mcse, plain.mean, plain.mcse, ess))
    return ProbabilityEstimates.concatenate_records(estimates)


def compute_probability_mcse(probabilities: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Compute the MCSE of the mean of (chain, draw, column) conditional ``probabilities``.

    A small conditional probability spans orders of magnitude, so its mean can depend on draws that
    the run missed. The MCSE allows for one, whose deviation exceeds the largest observed by the
    same factor as that exceeds the ``TAIL_RANK``-th largest.
    """
    deviations = np.abs(flatten_chains(probabilities) - probabilities.mean(axis=(0, 1)))
    partitioned = np.partition(deviations, [-TAIL_RANK, -1], axis=0)
    unobserved_deviation = partitioned[-1] ** 2 / np.maximum(partitioned[-TAIL_RANK], 1e-300)
    unobserved_mcse = np.minimum(unobserved_deviation, 1) / len(partitioned)
    observed_mcse = compute_residual_mcse(to_quantity_major(probabilities), len(probabilities))
    return np.hypot(observed_mcse * compute_student_factor(ess), unobserved_mcse).clip(min=MIN_MCSE)
