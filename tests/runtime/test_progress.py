"""The progress bar appears only in long calls, tracks the outermost loop, and is erased."""

import inspect
import io
from unittest.mock import MagicMock

import pymc as pm
import pytest
from rich.console import Console
from rich.progress import Progress

import pymc_stein
from pymc_stein.runtime import progress

ERASE_LINE = "\x1b[2K"
FUNCTION_NAMES = """compute_scores stein_thin zvcv summary ksd stein_test stein_weights log_evidence
correlation burn_in""".split()  # noqa: SIM905


@pytest.fixture
def bars(monkeypatch):
    """Record each progress bar that is created during the test."""
    created_bars = []
    create_bar = pm.progress_bar.create_simple_progress

    def create_and_record_bar(is_enabled):
        created_bars.append(create_bar(is_enabled))
        return created_bars[-1]

    monkeypatch.setattr(progress, "create_simple_progress", create_and_record_bar)
    return created_bars


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_long_call_shows_one_bar_and_closes_it(idata, model, bars, monkeypatch, name):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    getattr(pymc_stein, name)(idata, model, progressbar=False)
    assert bars == []
    getattr(pymc_stein, name)(idata, model)
    (bar,) = bars
    assert bar.tasks[0].finished
    assert not bar.live.is_started


def test_bar_tracks_outermost_loop(bars, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)

    @progress.show_progress
    def run_loops():
        progress.current_bar.get().timer.join()
        for _ in progress.track_progress(range(3), 3, "outer"):
            list(progress.track_progress(range(7), 7, "inner"))
            (task,) = bars[0].tasks
            states.append((task.description, task.completed, task.total))

    states = []
    run_loops()
    assert states == [("run_loops", 0, None), ("outer", 1, 3), ("outer", 2, 3)]


def test_short_call_shows_no_bar(idata, model, bars, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 1e4)
    pm.stein_thin(idata, model)
    assert bars == []


def test_functions_with_progressbar_argument_are_decorated():
    functions = filter(
        inspect.isfunction, (getattr(pymc_stein, name) for name in pymc_stein.__all__)
    )
    with_progressbar = [
        function
        for function in functions
        if "progressbar" in inspect.signature(function).parameters
    ]
    assert len(with_progressbar) >= len(FUNCTION_NAMES)
    assert {function.__code__ for function in with_progressbar} == {
        progress.show_progress(print).__code__
    }


@progress.show_progress
def wait_for_bar():
    progress.current_bar.get().timer.join()
    list(progress.track_progress(range(3), 3))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_bar_leaves_no_output(monkeypatch, is_terminal):
    stream = io.StringIO()
    bar = Progress(console=Console(file=stream, force_terminal=is_terminal, _environ={}))
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "create_simple_progress", lambda _: bar)
    wait_for_bar()
    output = stream.getvalue()
    assert ("wait_for_bar" in output) == is_terminal
    assert output.rpartition(ERASE_LINE)[2] == ""


def test_bar_uses_only_the_protocol_of_pymc_backends(monkeypatch):
    """In a marimo notebook, PyMC's bar has no ``start``, ``stop`` or ``live``."""
    bar = MagicMock(spec=["__enter__", "__exit__", "add_task", "update"])
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "create_simple_progress", lambda _: bar)
    wait_for_bar()
    bar.__enter__.assert_called_once()
    bar.__exit__.assert_called_once()
