"""The package's exceptions, and validators for simple arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import get_args


class SteinError(ValueError):
    """The call cannot give a correct result. The message states the cause and the fix."""


class ModelMismatchError(SteinError):
    """The information stored with the draws shows that they come from a different model."""


@contextmanager
def wrap_errors(cause: str, hint: str) -> Iterator[None]:
    """Re-raise an exception as a ``SteinError`` with the given ``cause`` and ``hint``.

    Use it around a user's graph or function, which can raise any type of exception.
    """
    try:
        yield
    except (MemoryError, SteinError):
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise SteinError(f"{cause} ({type(error).__name__}: {detail}). {hint}") from error


def require_one_of(name: str, value: object, literal: object) -> None:
    """Raise if argument ``name`` is not one of the values of the ``Literal`` type ``literal``."""
    if value not in get_args(literal):
        choices = ", ".join(map(repr, get_args(literal)))
        raise SteinError(f"{name}={value!r} is unknown. Use one of {choices}.")


def validate_probability(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise SteinError(
            f"{name}={value!r} is not a probability strictly between 0 and 1. For 95%, pass 0.95."
        )
    return float(value)
