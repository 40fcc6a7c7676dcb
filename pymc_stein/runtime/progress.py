"""Show PyMC's progress bar once a call has run for ``DISPLAY_DELAY_SECONDS``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from threading import Timer
from typing import Any, ParamSpec, Self, TypeVar

from pymc_stein.internals import create_simple_progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

DISPLAY_DELAY_SECONDS = 2.0


class ProgressBar:
    """The progress bar of one call to a public function.

    It tracks the outermost running loop, and is indeterminate until a loop starts.

    Attributes
    ----------
    is_in_use
        Whether a loop is reporting to the bar.
    display
        Rich's progress object and task ID, or ``None`` until the timer has fired.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.is_in_use = False
        self.display: tuple[Any, Any] | None = None
        self.exit_stack = ExitStack()
        self.timer = Timer(DISPLAY_DELAY_SECONDS, self.start_display)

    def __enter__(self) -> Self:
        self.timer.start()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.timer.cancel()
        self.timer.join()
        if exception_type is None:
            self.update_progress(None, 1, 1)
        self.exit_stack.close()

    def start_display(self) -> None:
        """Display the bar until the call ends, and then erase it."""
        progress = create_simple_progress(True)
        # In a marimo notebook, PyMC returns a context manager without Rich's attributes.
        if hasattr(progress, "live"):
            progress.live.transient = True
            # Output to a file or a pipe cannot be erased.
            progress.disable = not (progress.console.is_interactive or progress.console.is_jupyter)
        self.exit_stack.enter_context(progress)
        self.display = progress, progress.add_task(self.title, total=None)

    def update_progress(self, title: str | None, completed: int, total: int) -> None:
        if self.display:
            progress, task = self.display
            progress.update(task, description=title or self.title, completed=completed, total=total)


# Worker threads do not inherit this variable, so their loops report no progress.
current_bar: ContextVar[ProgressBar | None] = ContextVar("current_bar", default=None)


def show_progress(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function to show a progress bar, unless it is passed ``progressbar=False``."""

    @wraps(function)
    def call_with_progress(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with ExitStack() as exit_stack:
            bar = None
            if options.get("progressbar", True):
                bar = current_bar.get() or exit_stack.enter_context(ProgressBar(function.__name__))
            token = current_bar.set(bar)
            exit_stack.callback(current_bar.reset, token)
            return function(*arguments, **options)

    return call_with_progress


def track_progress(items: Iterable[Item], total: int, title: str | None = None) -> Iterator[Item]:
    """Yield ``items`` and advance the current bar, unless an outer loop is already using it."""
    bar = current_bar.get()
    if bar is None or bar.is_in_use or total < 2:
        yield from items
        return
    bar.is_in_use = True
    try:
        for completed, item in enumerate(items, 1):
            yield item
            bar.update_progress(title, min(completed, total), total)
    finally:
        bar.is_in_use = False
