import pytest
import torch

import retrograde as rg
from retrograde.elementwise import plan


@pytest.fixture(params=["cpu", "cpu with the GPU's blocks", "cuda"])
def device(request, monkeypatch):
    """PyTorch's name for a device. In blocks of the GPU's shape the CPU runs its shuffles and barriers too."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    if "blocks" in request.param:
        monkeypatch.setattr(plan, "CPU_THREADS", plan.GPU_THREADS)
    rg.ops._operator.cache_clear()  # its plans have the blocks of an earlier test
    torch.manual_seed(0)
    return request.param.split()[0]
