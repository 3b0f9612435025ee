import textwrap
from pathlib import Path

import pytest

import retrograde as rg

FOLDER = Path(__file__).parent


@pytest.fixture(scope="session")
def ext():
    return rg.torch.load([FOLDER / "wrappers.cu", FOLDER / "bindings.cpp", FOLDER / "launchers.cu"])


@pytest.fixture
def load(tmp_path):
    """Loads text that follows PyTorch's header, on line 2."""

    def load_text(text, **options):
        path = tmp_path / "own.cu"
        path.write_text("#include <torch/extension.h>" + textwrap.dedent(text))
        return rg.torch.load(path, **options)

    return load_text
