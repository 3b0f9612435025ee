"""Each library's arrays, streams and memory."""

import gc

import numpy as np
import pytest
import torch
from runtime.handwritten import code

import retrograde as rg
from retrograde.ir.types import I32, POINTER
from retrograde.plan.plan import AllocateStep, FillStep, LaunchStep, OccupancyStep, Plan, PlanSlot, ReadBackStep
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
    call = module.twice._target.fixed.bind((y, x))
    module.twice._target.fixed.launch(((1, 1, 1), (6, 1, 1), 0), call)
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


def counting_plan():
    """Clears `y`, has each resident thread count itself in scratch, and hands that count to a second kernel."""
    slots = {
        "y": ("output", 0),
        "size": ("integer", 1),
        "threads": ("shape", 3),
        "shared": ("shape", 6),
        **{str(value): ("constant", value) for value in (0, 1, 4)},
        "scratch": ("scratch", 0),
        "blocks": ("computed", 0),
        "count": ("computed", 0),
    }
    y, size, threads, shared, zero, one, four, scratch, blocks, count = range(len(slots))
    steps = (
        FillStep(y, None, four),
        AllocateStep(scratch, size),
        FillStep(scratch, None, four),
        OccupancyStep(blocks, 0, threads, zero),
        LaunchStep(0, (blocks, one, one), (threads, one, one), (shared,), (scratch,)),
        ReadBackStep(count, scratch, zero, I32),
        LaunchStep(1, (one, one, one), (one, one, one), (), (y, scratch, count)),
    )
    report = "y[1] = count, y[2] = (unsigned long long)scratch % 256;"
    kernels = (
        code("int* n", "atomicAdd(n, 1);"),
        code("float* y, int* scratch, int count", report, [POINTER] * 2 + [I32]),
    )
    return Plan(kernels, tuple(PlanSlot(name, *rest) for name, rest in slots.items()), steps)


@pytest.mark.parametrize("library", ["torch", "cupy", "dlpack"])
def test_a_plan_fails_before_it_writes(library, device):
    y = view(make(library, device, np.float32([7, 7, 7])))
    executable = Executable(counting_plan(), y.device)

    def run(scratch, shared=0):
        values = [y.address, scratch]
        executable.specialised(((1, 1, 1), (32, 1, 1), shared), values, [12, 0]).run(values, y.stream(), y)

    for scratch, shared, message in (1 << 47, 0, "out of memory"), (4, 1 << 20, "shared memory"):
        with pytest.raises(rg.Error, match=message):
            run(scratch, shared)
    assert y.item() == 7
    run(4)
    cleared, count, misalignment = np.frombuffer(executable.device.read(y.address, 12, y.stream()), np.float32)
    assert (misalignment, count % (32 * executable.device.processors), cleared) == (0, 0, 0)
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
