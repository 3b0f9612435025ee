"""The field kernels, at their small sizes, against float64 PyTorch."""

import subprocess
import sys
from pathlib import Path

FIELD = Path(__file__).parents[2] / "benchmarks" / "field"


def test_each_is_right():
    """In a process of its own, as it sets PyTorch's default device. That is the GPU if there is one."""
    names = sorted(path.stem for path in FIELD.glob("*.cu"))
    done = subprocess.run([sys.executable, FIELD / "run.py", "--untimed", *names], capture_output=True, text=True)
    assert done.stdout.count("right=True") == len(names) == 19, done.stdout + done.stderr
