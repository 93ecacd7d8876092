"""Progress bars. One that nobody asked for appears only when work is slow and someone is watching."""

import io
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from flowmodel.text import progress
from flowmodel.text.progress import progress_bar, progress_if_slow


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_S", 0.0)
    monkeypatch.setenv("TERM", "xterm")


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_slow_work_shows_only_its_outermost_bar_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress_if_slow("Outer", 3) as advance, progress_if_slow("Inner"):
        advance()
        wait_for(lambda: "1/3" in screen.getvalue())
    assert "Inner" not in screen.getvalue()
    assert sys.stderr is screen


def test_quick_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_S", 60.0)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress_if_slow("Quick") as advance:
        advance()
    assert not screen.getvalue()


def test_piped_output_gets_no_bar(capsys):
    threads = threading.active_count()
    with progress_if_slow("Piped") as advance:
        advance()
        assert threading.active_count() == threads
    assert capsys.readouterr() == ("", "")


@pytest.fixture
def notebook(monkeypatch):
    """Each state of the one output that a bar shows in a notebook."""
    shown = []

    def display(bundle, **_):
        shown.append(bundle)
        return SimpleNamespace(update=display)

    shell = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=1), display=SimpleNamespace(display=display)
    )
    monkeypatch.setitem(sys.modules, "IPython", shell)
    return shown


def test_a_notebook_keeps_nothing_of_the_bar(notebook):
    with progress_if_slow("Runs"):
        wait_for(lambda: notebook)
    assert [bundle["text/plain"] for bundle in notebook] == ["Runs: 0", ""]


def test_a_bar_that_was_asked_for_updates_one_output(notebook, capsys):
    with progress_bar("Sweeping", 3, done=1) as advance:
        advance()
    assert 'value="1" max="3"' in notebook[0]["text/html"]
    assert "2 of 3" in notebook[-1]["text/html"]
    assert not capsys.readouterr().err
