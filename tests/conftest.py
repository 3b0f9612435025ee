"""What all tests share: a cache of their own, and the devices to run on."""

import os
import shutil
import tempfile

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU from the others


def pytest_xdist_auto_num_workers(config):
    """The whole suite runs on all cores, up to eight; files or tests that are named run in this process."""
    if any(".py" in argument for argument in config.args):
        return 0
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # parallel workers inherit the folder, and so compile shared parts once
        folder = os.environ["RETROGRADE_CACHE"] = tempfile.mkdtemp(prefix="retrograde-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def gpu():
    """Skips the test where there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The name of a PyTorch device."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"
