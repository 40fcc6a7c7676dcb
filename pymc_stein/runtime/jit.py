"""Decorators that compile every loop with the same Numba options."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numba import njit
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])
JIT_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}


def compile_cached(function: Callable[..., Any]) -> Any:
    """Compile a function that releases the GIL, and cache it on disk if possible."""
    dispatcher = njit(nogil=True, **JIT_OPTIONS)(function)
    # Numba raises RuntimeError if it finds no writable cache directory.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def compile_inline(function: Function) -> Function:
    """Register a function for inlining in compiled code, with literal arguments kept constant."""
    options = {**JIT_OPTIONS, "forceinline": True}
    register_overload = overload(function, strict=False, prefer_literal=True, jit_options=options)
    register_overload(lambda *_: function)
    return function
