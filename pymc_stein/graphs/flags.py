"""Set PyTensor's configuration flags while a graph is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import pytensor

flags_lock = RLock()


@contextmanager
def set_graph_flags() -> Iterator[None]:
    """Disable the C compiler and stack traces, under a lock because the flags are process-wide."""
    with flags_lock, pytensor.config.change_flags(cxx="", traceback__limit=0):
        yield
