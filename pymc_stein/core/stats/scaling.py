"""Choose scales at which squares and fourth powers neither underflow nor overflow."""

import numpy as np


def get_binary_scale(magnitudes: np.ndarray) -> np.ndarray:
    """Return the smallest power of two above each of ``magnitudes``, or 1 for a zero.

    Dividing by a power of two is exact, so results at ordinary scales keep every bit.
    """
    _, exponents = np.frexp(magnitudes)
    return np.ldexp(1.0, exponents.clip(max=np.finfo(float).maxexp - 1))
