"""The adjoints of 16-bit floats are summed in float through a whole host function, and rounded once."""

from pathlib import Path

import pytest
import torch

import retrograde as rg

STEPS = 64
SLOPES = {  # of each output by the two inputs, at 1
    "launches": (1, 0),
    "own_allocation": (0, 1),
    "copies": (0, 1),
    "host_code": (1, 0),
    "by_value": (1, 0),
    "state_in_place": (1, 0),
    "one_array_twice": (2, 0),
    "data_decide": (0, 1),
    "arena": (1, 1),
    "moved_as_floats": (0, 1),
    "custom_derivative": (1, 0),
}


@pytest.fixture(scope="module")
def module():
    return rg.load(Path(__file__).with_name("narrow.cu"))


def check(function, slopes, dtype, device, **options):
    """The last seed is so large that a sum in 16 bits loses all the others."""
    x, y, d_y = (torch.ones(length, dtype=dtype, device=device) for length in (2, STEPS, STEPS))
    d_y[-1] = 4 / torch.finfo(dtype).eps
    d_x = torch.tensor([16, 32], dtype=dtype, device=device)
    wanted = (d_x.double() + d_y.double().sum() * torch.tensor(slopes, device=device)).to(dtype)
    gradient = rg.gradient(function, "y, x", **options)
    gradient.execute(y, x, d_y, d_x)
    assert d_x.tolist() == wanted.tolist()
    assert not d_y.any()
    return gradient


@pytest.mark.parametrize("name", SLOPES)
def test_bfloat16(module, name, device):
    check(module[f"{name}<__nv_bfloat16>"], SLOPES[name], torch.bfloat16, device)


def test_half(module, device):
    check(module["arena<__half>"], SLOPES["arena"], torch.float16, device)


def test_across_checkpoints(module, device):
    gradient = check(module["squares<__nv_bfloat16>"], (2, 0), torch.bfloat16, device, scratch_limit=2000)
    assert gradient.cost.repeated_steps


def test_deterministic(module, device):
    check(module["data_decide<__nv_bfloat16>"], SLOPES["data_decide"], torch.bfloat16, device, deterministic=True)
