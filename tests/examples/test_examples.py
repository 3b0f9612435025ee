"""Each example, at a small size, makes its error much smaller and saves a picture."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "size", "steps"),
    [
        ("fit_photograph", 32, 60),
        ("recover_conductivity", 48, 60),
        ("calibrate_volatility", 20, 300),
        ("train_extension", 128, 60),
        ("invert_waveform", 48, 20),
    ],
)
def test_example(name, size, steps, tmp_path):
    picture = tmp_path / "picture.png"
    options = [f"--size={size}", f"--steps={steps}", f"--output={picture}"]
    printed = subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py", *options], text=True)
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", printed).groups())
    assert after < before / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
    if name == "train_extension":
        assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-3
