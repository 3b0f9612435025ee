"""Running out of memory changes nothing, and calls leak none."""

import contextlib
import gc
import mmap
import resource
import sys
from pathlib import Path

import pytest
import torch

import retrograde as rg

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Threads store to one place, so the backward pass needs a private copy of `y`, and `pullback` one of the seed.
SOURCE = """__global__ void k(float* y, const float* x) {
  y[threadIdx.x / 2] = x[threadIdx.x / 2];
  __syncthreads();
  if (threadIdx.x == 0) y[2] = y[0] * y[1];
}"""


def mapped_and_resident():
    return [int(pages) * mmap.PAGESIZE for pages in Path("/proc/self/statm").read_text().split()[:2]]


@contextlib.contextmanager
def room_for(nbytes, device):
    if device == "cpu":
        usual = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (mapped_and_resident()[0] + nbytes, usual[1]))
    else:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1]
        )
    try:
        yield
    finally:
        if device == "cpu":
            resource.setrlimit(resource.RLIMIT_AS, usual)
        else:
            torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_leaves_the_adjoints_alone(device):
    gradient, (y, x, d_y, d_x) = rg.gradient(rg.compile(SOURCE).k), torch.empty(4, 1 << 26, device=device)
    for array in y, x, d_y, d_x:
        array[:4] = 2
    gradient.execute_kernel(1, 4, y, x, d_y, d_x)
    assert (d_y[:4].tolist(), d_x[:4].tolist()) == ([0, 0, 0, 2], [8, 8, 2, 2])
    d_y[:4] = 2
    with room_for(32 << 20, device):
        with pytest.raises(rg.Error, match="out of memory: 268,435,456 more bytes"):
            gradient.execute_kernel(1, 4, y, x, d_y, d_x)
        if device != "cpu":  # on the host, PyTorch reports a result that does not fit in its own way
            with pytest.raises(rg.Error, match="out of memory"):
                gradient.pullback(1, 4, y, x, seeds={"y": d_y})
    assert (d_y[:4].tolist(), d_x[:4].tolist()) == ([2, 2, 2, 2], [8, 8, 2, 2])
    gradient.execute_kernel(1, 4, y, x, d_y, d_x)
    assert d_x[:4].tolist() == [14, 14, 2, 2]


def test_a_hundred_thousand_calls_leak_nothing(device):
    kernel = rg.compile(SOURCE).k
    gradient, (y, x, d_y, d_x) = rg.gradient(kernel), torch.ones(4, 256, device=device)

    def held_after(rounds):
        for _ in range(rounds):
            kernel.launch(1, 4, y, x)
            gradient.execute_kernel(1, 4, y, x, d_y, d_x)
            gradient.pullback(1, 4, y, x, seeds={"y": d_y})
        gc.collect()
        return sys.getallocatedblocks(), mapped_and_resident()[1], torch.cuda.memory_allocated()

    before, after = held_after(3000), held_after(33_334)
    assert after[0] - before[0] < 2500  # a bounded table of recent addresses may be fuller
    assert after[1] - before[1] < 4 << 20
    assert after[2] == before[2]
