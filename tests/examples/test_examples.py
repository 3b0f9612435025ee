"""Each example, at a small size, makes its error much smaller and saves a picture."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "size", "steps"),
    [("fit_photograph", 32, 60), ("recover_conductivity", 48, 60), ("calibrate_volatility", 20, 300)],
)
def test_example(name, size, steps, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, f"--size={size}", f"--steps={steps}", f"--output={picture}"])
    runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups())
    assert after < before / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
