import shutil
from pathlib import Path

import pytest

from retrograde.cli import main

STAND_IN = str(Path(__file__).parent / "stand_in/nvcc")


@pytest.fixture(autouse=True)
def stand_in_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STAND_IN_CACHE", str(tmp_path_factory.getbasetemp()))


@pytest.fixture
def real_nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc")


@pytest.fixture
def nvcc(device, request):
    """The command that builds a program for `device`."""
    return [STAND_IN] if device == "cpu" else [request.getfixturevalue("real_nvcc"), "-arch=native"]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a source with `retrograde nvcc` and a given compiler, and gives the program's path."""

    def build(nvcc, source, *options):
        monkeypatch.setenv("NVCC", nvcc[0])
        program = tmp_path / Path(source).stem
        assert main(["nvcc", *nvcc[1:], *map(str, options), str(source), "-o", str(program)]) == 0
        return program

    return build
