"""Normal equations with a small ridge, for designs that may be collinear."""

import numpy as np


def solve_ridge(
    gram: np.ndarray, products: np.ndarray, relative_ridge: float, absolute_ridge: float
) -> np.ndarray:
    """Solve ``(G + relative_ridge diag(G) + absolute_ridge I) β = products`` for ``β``.

    Parameters
    ----------
    gram
        The Gram matrices ``G``, shape (..., term, term). Their diagonals are overwritten.
    products
        The right-hand sides, shape (term,) or (..., term, response).
    relative_ridge, absolute_ridge
        The first handles collinear terms, and the second terms that are identically zero.
    """
    diagonal = np.einsum("...ii->...i", gram)
    diagonal += relative_ridge * diagonal + absolute_ridge
    return np.linalg.solve(gram, products)
