"""The result of ``zvcv``, and the formatting of an estimate with its MCSE."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.groups.labels import columns_to_dataset, make_row_labels
from pymc_stein.groups.names import encode_names
from pymc_stein.results.datasets import concatenate_values
from pymc_stein.results.propagation import propagate_errors
from pymc_stein.results.report import Report, format_count

STATISTICS = ("mean", "mcse", "plain_mean", "plain_mcse", "variance_reduction")
MAX_PRINTED_ROWS = 20
# Above this variance reduction, the remaining error is floating-point rounding.
EXACT_VARIANCE_REDUCTION = 1e16


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Posterior means and their Monte Carlo standard errors, beside those of the plain mean.

    Attributes
    ----------
    mean, mcse
        The estimates, with a variable for each quantity. ``mean ± 1.96 mcse`` is a 95% interval.
    plain_mean, plain_mcse
        The same for the average of all the draws in ``posterior``.
    variance_reduction
        ``(plain_mcse / mcse)²``: how many times more draws the plain mean would need.
    report
        The checks that ran, their findings and any corrections. It ends the printout.
    """

    mean: xr.Dataset
    mcse: xr.Dataset
    plain_mean: xr.Dataset
    plain_mcse: xr.Dataset
    variance_reduction: xr.Dataset
    report: Report
    # The batch errors of the estimates and of the plain means, each with shape (element, batch).
    _batch_errors: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def from_columns(
        cls,
        template: xr.Dataset,
        columns: Iterable[np.ndarray],
        report: Report,
        batch_errors: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Self:
        """Build an estimate from flat arrays.

        Parameters
        ----------
        template
            The variables, dims and coords of the quantities.
        columns
            ``mean``, ``mcse``, ``plain_mean`` and ``plain_mcse``, each with shape (element,).
        report
            The report to attach.
        batch_errors
            The batch errors of ``mean`` and of ``plain_mean``, each with shape (element, batch).
            Without them, :meth:`apply` assumes that the errors are perfectly correlated.
        """
        mean, mcse, plain_mean, plain_mcse = columns
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            variance_reduction = np.where(plain_mcse == mcse, 1.0, (plain_mcse / mcse) ** 2)
        return cls(
            mean=columns_to_dataset(template, mean),
            mcse=columns_to_dataset(template, mcse),
            plain_mean=columns_to_dataset(template, plain_mean),
            plain_mcse=columns_to_dataset(template, plain_mcse),
            variance_reduction=columns_to_dataset(template, variance_reduction),
            report=report,
            _batch_errors=batch_errors,
        )

    def apply(self, fn: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> Self:
        """Apply a smooth function to the means, and propagate their correlated errors.

        Parameters
        ----------
        fn
            A function whose parameters are named after these quantities, called once on symbolic
            inputs; or a dict of names to such functions. If it has a discontinuity, a kink or a
            pole within a few MCSEs of the estimates, the MCSE is infinite.

        Returns
        -------
        Estimate
            With a variable for each function, named ``"fn"`` if ``fn`` is not a dict.

        Examples
        --------
        >>> result = pm.zvcv(idata, model, {"a": lambda mu: mu**2, "b": lambda mu: mu**4})
        >>> round(result.apply(lambda a, b: b / a**2).mean["fn"].item(), 4)
        3.0
        """
        functions = dict(fn) if isinstance(fn, Mapping) else {"fn": fn}
        zvcv_batch_errors, plain_batch_errors = self._batch_errors or (None, None)
        template, zvcv = propagate_errors(functions, self.mean, self.mcse, zvcv_batch_errors)
        _, plain = propagate_errors(functions, self.plain_mean, self.plain_mcse, plain_batch_errors)
        report = self.report
        if np.isinf(zvcv.mcse).any():
            note = (
                "A function is not smooth at the estimates, or one of them has no finite error. "
                "Its MCSE is infinite."
            )
            report = replace(report, notes=(*report.notes, note))
        columns = (zvcv.value, zvcv.mcse, plain.value, plain.mcse)
        return self.from_columns(template, columns, report, (zvcv.batch_errors, plain.batch_errors))

    @property
    def source(self) -> str:
        """A description of the draws that the estimates were computed from."""
        return self.report.source

    @property
    def conditioned(self) -> Mapping[str, str]:
        """The variables that gave no control variates, each with the reason."""
        return self.report.conditioned

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings about the estimates, and any corrections applied to the draws."""
        return self.report.notes

    def summary(self) -> pd.DataFrame:
        """Return a table with one row per element and one column per statistic."""
        columns = {name: concatenate_values(getattr(self, name)) for name in STATISTICS}
        return pd.DataFrame(columns, index=make_row_labels(self.mean))

    def to_dataset(self) -> xr.Dataset:
        """Return the five statistics along a dim ``statistic``, as in the ``zvcv`` group.

        A name that netCDF or Zarr cannot store is replaced: ``"% change"`` by ``"change"``. The
        attr ``original_names`` then maps the new names to yours, as JSON.
        """
        index = pd.Index(STATISTICS, name="statistic", dtype=object)
        datasets = [encode_names(getattr(self, name)) for name in STATISTICS]
        return xr.concat(datasets, index, data_vars="all").assign_attrs(report=str(self.report))

    def __repr__(self) -> str:
        footer = "\n".join(self._format_footer())
        return "\n\n".join([self.source, self._format_table().to_string(), footer])

    def _repr_html_(self) -> str:
        footer = "<br>".join(map(escape, self._format_footer()))
        return f"<p>{escape(self.source)}</p>{self._format_table().to_html()}<p>{footer}</p>"

    def _format_table(self) -> pd.DataFrame:
        """Format the first ``MAX_PRINTED_ROWS`` rows of the summary as strings."""
        rows = self.summary().head(MAX_PRINTED_ROWS)
        estimates = map(format_with_mcse, rows["mean"], rows["mcse"], rows["plain_mcse"])
        plain_means = map(format_with_mcse, rows["plain_mean"], rows["plain_mcse"])
        reductions = map(format_variance_reduction, rows["variance_reduction"])
        columns = {
            "estimate ± MCSE": list(estimates),
            "plain mean ± MCSE": list(plain_means),
            "variance reduction": list(reductions),
        }
        return pd.DataFrame(columns, index=rows.index)

    def _format_footer(self) -> list[str]:
        """Format the lines below the table: the number of omitted rows, and the report."""
        lines = self.report.verdict()
        omitted_count = sum(values.size for values in self.mean.values()) - MAX_PRINTED_ROWS
        if omitted_count > 0:
            lines.insert(0, f"... and {format_count(omitted_count, 'more row')}: see .summary().")
        return lines


def format_with_mcse(value: float, mcse: float, plain_mcse: float = 0.0) -> str:
    """Format ``value ± mcse``, rounded at the second significant digit of ``mcse``.

    At most five digits are shown after the leading digit of ``plain_mcse``. If ``mcse`` is only
    rounding error compared with ``plain_mcse``, the value is marked as exact.
    """
    if not 0 < mcse < np.inf:
        return f"{value:.6g} ± {mcse:g}"
    precision = max(mcse, plain_mcse * 1e-4 if plain_mcse < np.inf else 0)
    decimals = 1 - int(np.floor(np.log10(precision)))
    if mcse * EXACT_VARIANCE_REDUCTION**0.5 < plain_mcse < np.inf:
        # Adding 0.0 converts -0.0 to 0.0.
        return f"{round(value, decimals) + 0.0:.15g} (exact)"
    if 0 <= decimals <= 6 and mcse == precision:
        return f"{value:.{decimals}f} ± {mcse:.{decimals}f}"
    significant_digits = decimals + int(np.floor(np.log10(max(abs(value), precision)))) + 1
    return f"{value:#.{min(significant_digits, 15)}g} ± {mcse:.1e}"


def format_variance_reduction(ratio: float) -> str:
    if np.isnan(ratio):
        return "nan"
    if ratio >= 1e6:
        return "exact" if ratio > EXACT_VARIANCE_REDUCTION else "over 1,000,000×"
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"
