from pathlib import Path

import pytest

import retrograde as rg


@pytest.fixture(scope="session")
def source():
    return Path(__file__).with_name("kernels.cu")


@pytest.fixture(scope="session")
def module(source):
    return rg.load(source)
