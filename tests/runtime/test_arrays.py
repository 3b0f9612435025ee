"""Each library's arrays, streams and memory."""

import gc

import numpy as np
import pytest
import torch
from runtime.handwritten import code

import retrograde as rg
from retrograde.plan.plan import Plan
from retrograde.runtime.arrays.views import view
from retrograde.runtime.executor import Executable

SOURCE = """
__constant__ float scale = 2;
__global__ void twice(float* y, const float* x) { y[threadIdx.x] = scale * x[threadIdx.x]; }
"""


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def make(library, device, values):
    if library in ("cupy", "interface") and device == "cpu":
        pytest.skip("only on a GPU")
    if library == "numpy":
        return values
    if library == "cupy":
        return pytest.importorskip("cupy").asarray(values)
    if library == "jax":
        jax = pytest.importorskip("jax")
        if device == "cuda" and jax.default_backend() != "gpu":
            pytest.skip("this JAX has no GPU")
        return jax.device_put(values, jax.devices(device)[0])
    wrap = {"torch": lambda tensor: tensor, "dlpack": OnlyDLPack, "interface": OnlyInterface}[library]
    return wrap(torch.tensor(values, device=device))


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.mark.parametrize("library", ["numpy", "torch", "cupy", "jax", "dlpack", "interface"])
def test_an_array_is_read_and_a_new_one_is_filled(module, library, device):
    x = make(library, device, np.float32([[1, 2, 3], [4, 5, 6]]))
    array = view(x)
    assert (array.dtype, array.shape, array.strides, array.nbytes) == ("float32", (2, 3), (3, 1), 24)
    y, other = array.empty_like(), array.empty_like()
    assert y.address != other.address
    call = module.twice._target.fixed.bind((y.object, x))
    module.twice._target.fixed.add_variables(call)
    module.twice._target.fixed.forward(call.device).run((1, 1, 1), (6, 1, 1), 0, call.values, call.sizes, 0, call.like)
    result = y.object if hasattr(y.object, "tolist") else torch.as_tensor(y.object, device="cuda")
    assert result.tolist() == [[2, 4, 6], [8, 10, 12]]
    if library not in ("dlpack", "interface"):
        assert type(result) is type(x)
    if library in ("numpy", "torch", "cupy"):
        assert array.empty((2, 3, 4), "complex64", (1, 8, 2)).strides == (1, 8, 2)


def test_a_jax_array_is_never_written(module):
    x = make("jax", "cpu", np.float32([1]))
    with pytest.raises(rg.ArgumentError, match=r"rg\.jax\.function"):
        module.twice.launch(1, 1, x, x)


def test_dlpack_keeps_strides_and_the_read_only_flag():
    array = view(OnlyDLPack(np.broadcast_to(np.int16([1, 2, 3])[::-1], (2, 3))))
    assert (array.dtype, array.strides, array.writable, array.item()) == ("int16", (0, -1), False, 3)
    assert array.extent() == (array.address - 4, array.address + 2)


def test_no_gpu(module):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    x = np.float32([1])
    claimed = type("Claimed", (), {"__cuda_array_interface__": x.__array_interface__})()
    with pytest.raises(rg.Error, match="no GPU can be used"):
        module.twice.launch(1, 1, claimed, claimed)


PLAN = """
def run(host, grid, block, shared_mem, values, sizes):
    host.clear(values[0], 4)
    scratch = host.allocate(values[1])
    host.clear(scratch, 4)
    host.launch(0, (host.resident_blocks(0, 32, 0), 1, 1), block, shared_mem, (scratch,))
    host.copy(values[0] + 4, scratch, 4)
    return scratch % 256, host.read(scratch, "float32")
"""


@pytest.mark.parametrize("library", ["torch", "cupy", "dlpack"])
def test_a_plan_fails_before_it_writes(library, device):
    y = view(make(library, device, np.float32([7, 7])))
    executable = Executable(Plan((code("float* y", "atomicAdd(y, 1.0f);"),), PLAN), y.device)

    def run(scratch, shared=0):
        return executable.run((1, 1, 1), (32, 1, 1), shared, [y.address, scratch], [8, 0], y.stream(), y)

    for scratch, shared, message in (1 << 47, 0, "out of memory"), (4, 1 << 20, "shared memory"):
        with pytest.raises(rg.Error, match=message):
            run(scratch, shared)
    assert y.item() == 7
    misalignment, count = run(4)
    assert (misalignment, count % (32 * executable.device.processors), y.item()) == (0, 0, 0)
    assert count > 0


def test_work_follows_the_current_or_the_given_stream(module, gpu):
    x, y, side = torch.zeros(4, device=gpu), torch.zeros(2, 4, device=gpu), torch.cuda.Stream()
    module.twice.launch(1, 4, y[0], x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        x.fill_(3)
        module.twice.launch(1, 4, y[0], x)
    module.twice.launch(1, 4, y[1], x, stream=side)
    side.synchronize()
    assert (y == 6).all()


def test_cupy_and_cuda_core_streams(module, gpu):
    cupy, core = pytest.importorskip("cupy"), pytest.importorskip("cuda.core")
    core.Device().set_current()
    for stream in cupy.cuda.Stream(), core.Device().create_stream():
        x, y = cupy.ones(4, "f"), cupy.zeros(4, "f")
        cupy.cuda.Device().synchronize()
        module.twice.launch(1, 4, y, x, stream=stream)
        cupy.cuda.Device().synchronize()
        assert y.tolist() == [2] * 4


def test_a_captured_launch_keeps_the_constants_that_it_saw(gpu):
    module, x, y = rg.compile(SOURCE), torch.ones(4, device=gpu), torch.zeros(4, device=gpu)
    module.twice.launch(1, 4, y, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module.twice.launch(1, 4, y, x)
    module["scale"] = 100
    gc.collect()
    module.twice.launch(1, 4, y, x.fill_(5))
    graph.replay()
    assert y.tolist() == [10] * 4
