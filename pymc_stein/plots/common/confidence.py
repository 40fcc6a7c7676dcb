"""The confidence level of a plotted band or interval."""

from typing import NamedTuple, Self

from scipy import special

from pymc_stein.errors import validate_probability


class ConfidenceLevel(NamedTuple):
    """A two-sided confidence level under a normal distribution.

    Attributes
    ----------
    critical_value
        The half-width of the interval in standard errors, ``Φ⁻¹((1 + ci_prob) / 2)``.
    label
        The level as a percentage, such as ``"95%"``.
    """

    critical_value: float
    label: str

    @classmethod
    def from_probability(cls, ci_prob: float) -> Self:
        """Validate the argument ``ci_prob`` and convert it."""
        probability = validate_probability("ci_prob", ci_prob)
        return cls(float(special.ndtri((1 + probability) / 2)), f"{100 * probability:g}%")
