"""Runs kernels that are written by hand, so that a back end is tested without the compiler."""

import re

import torch

from retrograde.dispatch.launching import launch_shape
from retrograde.ir.types import POINTER
from retrograde.plan.plan import KernelCode
from retrograde.runtime.arrays.views import view
from retrograde.runtime.device import get_device


def code(parameters, body, types=None, cooperative=True):
    text = (
        '#include "retrograde.cuh"\n'
        f'extern "C" __global__ void test({parameters}) {{\n'
        f"[[maybe_unused]] const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body}\n}}\n"
    )
    return KernelCode("test", text, tuple(types or [POINTER] * len(re.findall(r"\*", parameters))), cooperative)


def run(kernel, grid, block, *args, shared=0):
    """The first argument is a tensor."""
    first = view(args[0])
    values = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
    get_device(first.device).load(kernel).launch(*launch_shape(grid, block, shared), values, first.stream())
