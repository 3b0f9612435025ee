"""An H100 that runs nothing and notes what it is asked to do. Its arrays are PyTorch's meta tensors."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import torch

from retrograde.plan.target import Target
from retrograde.runtime.arrays import views
from retrograde.runtime.arrays.torch import DTYPES, NAMES
from retrograde.runtime.cuda import backend, driver
from retrograde.runtime.device import CompiledKernel, Device, get_device

ORDINAL = 1000  # no real GPU's
COUNT = 200  # what each count of a loop's iterations gives, as there are no data


class Step(NamedTuple):
    kind: str  # "scratch", "zero", "copy", "wait" or "launch"
    addresses: tuple = ()  # of a launch: all its arguments
    nbytes: int = 0  # of a launch: its dynamic shared memory
    grid: tuple = ()
    block: tuple = ()
    text: str = ""


class H100(Device):
    index, processors, target = ORDINAL, 132, Target(132, 2048, 232448)

    def __init__(self):
        self.steps, self.addresses = [], itertools.count(1 << 40, 1 << 40)

    def load(self, code):
        return _Kernel(self, code)

    def allocate(self, nbytes, stream):
        self.steps.append(Step("scratch", nbytes=nbytes))
        return self.allocate_lasting(nbytes)

    def allocate_lasting(self, nbytes):
        return next(self.addresses), lambda address: None

    def clear(self, address, nbytes, stream):
        self.steps.append(Step("zero", (address,), nbytes))

    def copy(self, target, source, nbytes, stream):
        self.steps.append(Step("copy", (source, target), nbytes))

    def read(self, address, nbytes, stream):
        self.steps.append(Step("wait", (address,), nbytes))
        return COUNT.to_bytes(nbytes, "little")

    def send(self, word, address, stream):
        """Nobody waits for it."""
        word.value = COUNT

    def write(self, address, data, stream):
        """Only a module's variables are written so, and that is no decision."""

    def synchronize(self, stream):
        """Nothing runs."""


class _Kernel(CompiledKernel):
    def __init__(self, device, code):
        self.device, self.code = device, code

    def prepare(self, block, shared):
        assert shared <= self.device.target.shared_per_block

    def launch(self, grid, block, shared, values, stream):
        self.device.steps.append(Step("launch", tuple(values), shared, grid, block, self.code.text))

    def resident_blocks(self, threads, shared):
        """By threads and dynamic shared memory. A real one may hold fewer, by the registers that ptxas takes."""
        return self.device.processors * min(32, 2048 // threads, (228 << 10) // (shared + 1024))


class _Array(views.Array):
    def __init__(self, tensor):
        if not hasattr(tensor, "address"):
            tensor.address = next(get_device(ORDINAL).addresses)
        self.object, self.address, self.nbytes, self.dtype = tensor, tensor.address, tensor.nbytes, NAMES[tensor.dtype]
        self.device, self.contiguous, self.writable = ORDINAL, tensor.is_contiguous(), True

    def empty(self, shape, dtype=None, strides=None, stream=None):
        return _Array(torch.empty(shape, dtype=DTYPES[dtype or self.dtype], device="meta"))


@contextlib.contextmanager
def h100():
    """Within this every tensor is on the H100, and has an `address` once a call has seen it."""
    with (
        mock.patch.object(backend, "CudaDevice", lambda index: H100()),
        mock.patch.object(driver, "architecture_of", lambda index: 900),
        mock.patch.dict(views._adapters, {torch.Tensor: _Array}),
    ):
        device = get_device(ORDINAL)
        device.steps.clear()
        yield device
