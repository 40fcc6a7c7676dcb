"""The report of the checks, findings and corrections behind a result."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

# A child of PyMC's logger, so that it is shown or silenced together with pm.sample's messages.
logger = logging.getLogger("pymc.stein")
NO_PROBLEMS_MESSAGE = "No problems found."


def log_report(report: str) -> None:
    """Log the text of a report at level INFO if it found no problems, and otherwise WARNING."""
    level = logging.INFO if report.endswith(NO_PROBLEMS_MESSAGE) else logging.WARNING
    logger.log(level, report)


@dataclass(frozen=True)
class Report:
    """The text that accompanies a result.

    Attributes
    ----------
    source
        The first line, which describes the method and the draws.
    conditioned
        The variables whose gradient was not used, each with the reason.
    notes
        The problems found, and the corrections applied.
    remarks
        Informational lines, such as which checks ran.
    is_checked
        Whether the draws were checked. If not, the report never says "No problems found."
    """

    source: str
    conditioned: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    is_checked: bool = True

    def verdict(self) -> list[str]:
        """Return the lines that follow ``source``: the remarks, and then the findings."""
        findings = [
            f"The gradient of {name!r} is not used: {reason}."
            for name, reason in self.conditioned.items()
        ]
        findings += self.notes
        if not findings and self.is_checked:
            findings = [NO_PROBLEMS_MESSAGE]
        return [*self.remarks, *findings]

    def __str__(self) -> str:
        return "\n".join([self.source, *self.verdict()])


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular noun, such as ``"1 draw"`` or ``"4,000 draws"``."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
