import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_memory_holds_nans():
    """So that a gradient or scratch array that is read before it is written cannot pass by luck."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")
