import shutil
from pathlib import Path

import pytest

STAND_IN = str(Path(__file__).parent / "stand_in/nvcc")


@pytest.fixture
def real_nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc")


@pytest.fixture
def nvcc(device, request):
    """The command that builds a program for `device`."""
    return [STAND_IN] if device == "cpu" else [request.getfixturevalue("real_nvcc"), "-arch=native"]
