"""Base kernels, each a function φ of the squared distance."""

from collections.abc import Callable

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

Profile = Callable[[TensorVariable], TensorVariable]

# A square root has no derivative at zero. Adding this offset to the squared distance avoids that
# point and keeps the kernel positive definite.
OFFSET = 1e-8


def imq(squared_distance: TensorVariable) -> TensorVariable:
    """The inverse multiquadric kernel, ``φ(r) = (1 + r)^(-1/2)``."""
    return 1 / pt.sqrt(1 + squared_distance)


def gaussian(squared_distance: TensorVariable) -> TensorVariable:
    """The Gaussian kernel, ``φ(r) = exp(-r)``."""
    return pt.exp(-squared_distance)


def rq(squared_distance: TensorVariable) -> TensorVariable:
    """The rational quadratic kernel, ``φ(r) = 1 / (1 + r)``."""
    return 1 / (1 + squared_distance)


def matern(squared_distance: TensorVariable) -> TensorVariable:
    """The Matérn kernel of smoothness 5/2, ``φ(r) = (1 + a + a²/3) exp(-a)`` with ``a = √(5r)``."""
    a = pt.sqrt(5 * (squared_distance + OFFSET))
    return (1 + a + a**2 / 3) * pt.exp(-a)


KERNELS: dict[str, Profile] = {kernel.__name__: kernel for kernel in (imq, gaussian, rq, matern)}
