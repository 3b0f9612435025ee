"""A gradient that is zero or slow says so, once, at the user's line. Long work shows progress on a terminal."""

import io
import threading
import warnings

import numpy as np
import pytest

import retrograde as rg
from retrograde import notices

SOURCE = """__global__ void root(double* y, double* twice, double* polished, const double* x) {
  double lo = 0, hi = 9;
  for (int i = 0; i < 60; ++i) { double m = (lo + hi) / 2; if (m * m * m < x[0]) lo = m; else hi = m; }
  y[0] = lo;
  twice[0] = 2 * x[0];
  polished[0] = lo - (lo * lo * lo - x[0]) / (3 * lo * lo);
}"""


@pytest.mark.parametrize(
    ("names", "slope", "warned"), [("y, x", 0, 1), ("y, twice, x", 2, 1), ("twice, polished, x", 2 + 1 / 12, 0)]
)
def test_an_output_that_depends_on_no_named_input_warns_once(names, slope, warned):
    arguments, seeds = [*np.zeros((3, 1)), np.array([8.0])], dict.fromkeys(names.split(", ")[:-1], np.ones(1))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        grad = rg.gradient(rg.compile(SOURCE).root, names)
        for _ in range(2):
            assert grad.pullback(1, 1, *arguments, seeds=seeds)["x"] == pytest.approx(slope)
    assert [(str(one.message)[:35], one.filename) for one in said] == [
        ("y of root depends on no named input", __file__)
    ] * warned


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.written.set()
        return super().write(text)


def test_progress_appears_on_a_terminal_after_a_while_and_is_wiped(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(notices, "QUIET_SECONDS", 1e9)
    with notices.Progress() as progress:
        progress.show("brief")
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0)
    with notices.ticking("outer"), notices.ticking("inner"):
        assert terminal.written.wait(60)
    _, first, *_, wiped, rest = terminal.getvalue().split("\r")
    assert first.startswith("retrograde: outer (") and wiped == " " * len(wiped) and len(wiped) >= len(first)
    assert not rest and "inner" not in terminal.getvalue() and "brief" not in terminal.getvalue()


def test_a_pipe_gets_no_progress(monkeypatch, capsys):
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0)
    with notices.Progress() as progress:
        progress.show("work")
    assert not capsys.readouterr().err
