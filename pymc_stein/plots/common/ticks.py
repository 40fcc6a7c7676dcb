"""Tick values and tick labels for logarithmic axes."""

from math import ceil

import numpy as np
from matplotlib.ticker import LogLocator

# The mantissas of the ticks in each decade, from the densest choice to the sparsest.
MANTISSA_CHOICES = (range(1, 10), (1, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def compute_log_ticks(values: np.ndarray, max_count: int) -> np.ndarray:
    """Compute up to ``max_count`` round ticks in the range of the positive, finite ``values``.

    If the range contains fewer than two round numbers, return its endpoints.
    """
    positive = values[np.isfinite(values) & (values > 0)]
    lower = positive.min()
    upper = positive.max()
    for mantissas in MANTISSA_CHOICES:
        locator = LogLocator(subs=mantissas, numticks=999)
        ticks = np.array(locator.tick_values(lower, upper), float)
        ticks = ticks[(ticks > 0.999 * lower) & (ticks < 1.001 * upper)]
        if len(ticks) <= max_count:
            break
    if len(ticks) < 2:
        return np.unique([lower, upper])
    return ticks[:: ceil(len(ticks) / max_count)]


def format_tick(value: float) -> str:
    """Format a positive tick as ``0.02`` or ``5,000``, or if extreme, as ``2·10⁻⁵`` or ``10⁶``."""
    if 1e-4 <= value < 1e5:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    mantissa, exponent = f"{value:.0e}".split("e")
    superscript = str(int(exponent)).translate(SUPERSCRIPTS)
    return f"{mantissa}·10{superscript}".removeprefix("1·")
