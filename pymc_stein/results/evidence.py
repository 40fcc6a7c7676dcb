"""The result of ``log_evidence``."""

from dataclasses import dataclass
from html import escape

import xarray as xr

from pymc_stein.results.estimate import format_with_mcse
from pymc_stein.results.report import Report


@dataclass(frozen=True, repr=False)
class Evidence:
    """The log marginal likelihood: the log probability of the observations under a model.

    Attributes
    ----------
    value, mcse
        The log evidence in nats, and its Monte Carlo standard error.
    observations
        A hash of the observed values, which :func:`compare_evidence` uses to check that the models
        were fitted to the same data.
    report
        The checks that ran, their findings and any corrections.
    likelihood_data
        A hash of the observed values together with the data inside any ``Potential``, if known.
    """

    value: float
    mcse: float
    observations: str
    report: Report
    likelihood_data: str | None = None

    def to_dataset(self) -> xr.Dataset:
        """Return the estimate in the format of the ``evidence`` group."""
        attrs = {"observations": self.observations, "report": str(self.report)}
        if self.likelihood_data is not None:
            attrs["likelihood_data"] = self.likelihood_data
        return xr.Dataset({"log_evidence": self.value, "mcse": self.mcse}, attrs=attrs)

    def __repr__(self) -> str:
        estimate = f"log evidence = {format_with_mcse(self.value, self.mcse)}"
        return "\n\n".join([self.report.source, estimate, "\n".join(self.report.verdict())])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"
