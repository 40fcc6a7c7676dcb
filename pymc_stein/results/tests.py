"""The results of ``stein_test`` and ``joint_test``."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

import pandas as pd

from pymc_stein.core.diagnostics.goodness_of_fit import SIGNIFICANCE_LEVEL

MAX_PRINTED_FINDINGS = 10
FAULT_MESSAGES = {
    "shifted": "shifted by {:+.2g} sd",
    "too narrow": "too narrow, at {:.2g} times the posterior's width",
    "too wide": "too wide, at {:.2g} times the posterior's width",
    "wrong shape": "wrong shape, as when a Gaussian is fitted to a skewed posterior",
    "correlation missed": "correlation missed, by {:+.2g}",
    "modes misweighted": "the chains give a mode the wrong weight, by {:+.2g}",
}


@dataclass(frozen=True, eq=False, repr=False)
class SteinTest:
    """The result of :func:`stein_test`.

    Attributes
    ----------
    statistic
        An unbiased estimate of the squared kernel Stein discrepancy, which can be negative.
    pvalue
        The combined p-value of both tests. Below 0.05, the draws are not from the posterior.
    off
        The variables with significant faults, each with the names of its faults.
    findings
        One row for each fault that is significant at 0.05, the clearest first: its
        ``coordinates`` in the unconstrained space, the ``fault``, its ``size`` and ``pvalue``.
    source
        A description of the input that was tested.
    conditioned
        The variables that could not be tested, each with the reason.
    notes
        Further warnings, such as that the model is not the one that was sampled.
    """

    statistic: float
    pvalue: float
    off: Mapping[str, tuple[str, ...]]
    findings: pd.DataFrame
    source: str
    conditioned: Mapping[str, str]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        verdict = "The draws are not from the posterior."
        if self.pvalue >= SIGNIFICANCE_LEVEL:
            verdict = "No sign that the draws are not from the posterior."
        elif self.findings.empty:
            verdict += " No mean, width or correlation explains it."
        lines = [self.source, "", *self.notes, f"p = {self.pvalue:.2g}. {verdict}"]
        printed_findings = self.findings.head(MAX_PRINTED_FINDINGS)
        for coordinates, fault, size, _ in printed_findings.itertuples(index=False):
            lines.append(f"  {coordinates}: {FAULT_MESSAGES[fault].format(size)}")
        omitted_count = len(self.findings) - MAX_PRINTED_FINDINGS
        if omitted_count > 0:
            lines.append(f"  ... and {omitted_count:,} more: see .findings.")
        for name, reason in self.conditioned.items():
            lines.append(f"Not tested: {name!r}, because {reason}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


@dataclass(frozen=True, repr=False)
class JointTest:
    """The result of :func:`joint_test`.

    Attributes
    ----------
    pvalues
        The p-value of each free and observed variable, adjusted for multiple comparisons.
    moved
        The fraction of the steps that changed each free variable.
    source
        A description of the input that was tested.
    notes
        Further warnings about the result.
    """

    pvalues: Mapping[str, float]
    moved: Mapping[str, float]
    source: str
    notes: tuple[str, ...]

    @property
    def pvalue(self) -> float:
        """The p-value for the hypothesis that the sampler and forward sampling are both correct."""
        return min(self.pvalues.values())

    @property
    def off(self) -> Mapping[str, tuple[str, ...]]:
        """The variables with a p-value below 0.05, lowest first, each with its fault."""
        sorted_names = sorted(self.pvalues, key=self.pvalues.__getitem__)
        return {
            name: ("distribution not kept",)
            for name in sorted_names
            if self.pvalues[name] < SIGNIFICANCE_LEVEL
        }

    def summary(self) -> pd.DataFrame:
        """Return a table with one row per variable."""
        return pd.DataFrame({"pvalue": self.pvalues, "moved": self.moved}, index=list(self.pvalues))

    def __repr__(self) -> str:
        table = self.summary().to_string(float_format="{:.2g}".format, na_rep="", max_rows=20)
        verdict = f"p = {self.pvalue:.2g}. No problems found."
        if self.off:
            verdict = (
                f"p = {self.pvalue:.2g}. Off: {', '.join(map(repr, self.off))}. The step does not "
                "preserve the posterior of the simulated data, or a logp disagrees with its "
                "random draws."
            )
        return "\n\n".join([self.source, table, "\n".join([verdict, *self.notes])])
