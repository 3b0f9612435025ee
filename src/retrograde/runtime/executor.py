"""Running a `Plan`: its host text does all its work through a `Host`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from retrograde.ir.numbers import Number, from_bytes
from retrograde.plan.plan import Plan
from retrograde.runtime.arrays.views import SCALARS, Array
from retrograde.runtime.device import Allocation, CompiledKernel, Device, Triple, get_device

_CLEAR, _COPY = -1, -2  # steps that are not kernels


class Executable:
    """A program on one device. Each kernel is compiled when a run first needs it."""

    def __init__(self, program: Plan, device: int) -> None:
        self.program, self.device = program, get_device(device)
        self.kernels: dict[int, CompiledKernel] = {}
        self._host = CheckingHost if any(code.sites is not None for code in program.kernels) else Host
        scope: dict[str, Any] = {}
        exec(compile(program.host, "<retrograde plan>", "exec"), scope)
        self._run: Callable[..., Any] = scope["run"]

    def load(self, indices: set[int]) -> None:
        missing = sorted(indices - self.kernels.keys())
        codes = [self.program.kernels[index] for index in missing]
        if len(missing) > 1:
            with ThreadPoolExecutor() as pool:
                self.kernels.update(zip(missing, pool.map(self.device.load, codes), strict=True))
        elif missing:
            self.kernels[missing[0]] = self.device.load(codes[0])

    def run(
        self,
        grid: Triple,
        block: Triple,
        shared_mem: int,
        values: Sequence[Number],
        sizes: Sequence[int],
        stream: int = 0,
        like: Array | None = None,
    ) -> Any:
        """Run the host text, and give what it returns. Scratch comes from the library of the array `like`."""
        host = self._host(self, stream, like, values, sizes)
        try:
            result = self._run(host, grid, block, shared_mem, values, sizes)
            host.flush()
        finally:
            for address, free in host.scratch:
                free(address)
        if like is not None and like.synchronous:
            self.device.synchronize(stream)
        return result

    def record(
        self,
        grid: Triple,
        block: Triple,
        shared_mem: int,
        values: Sequence[Number],
        sizes: Sequence[int],
        stream: int,
        like: Array,
    ) -> Recording | None:
        """The steps of a run, made ready to repeat and not yet taken. None if it waits for a count, or is checked."""
        if self._host is not Host or "read" in self._run.__code__.co_names:
            return None
        host = Host(self, stream, like, values, sizes)
        try:
            self._run(host, grid, block, shared_mem, values, sizes)
        finally:
            for address, free in host.scratch:
                free(address)
        return Recording(
            self.device, host.packed(), host.scratch_sizes, [address for address, _ in host.scratch], stream
        )


class Recording(NamedTuple):
    device: Device
    steps: list[Callable[[], None]]
    sizes: list[int]  # of its scratch
    addresses: list[int]
    stream: int

    def replay(self, like: Array | None) -> bool:
        """Does nothing, and says so, unless the pool of `like` gives the same scratch again, as it mostly does."""
        scratch: list[Allocation] = []
        try:
            for size, address in zip(self.sizes, self.addresses, strict=True):
                assert like
                scratch.append(like.allocate(size, self.stream))
                if scratch[-1][0] != address:
                    return False
            self.device.take_steps(self.steps)
        finally:
            for address, free in scratch:
                free(address)
        return True


class Host:
    """One run's access to the device.

    Work is held back until the text ends or reads a value. So whatever can fail (compiling, allocating, a block
    that does not fit) does so before anything is written.
    """

    __slots__ = ("_executable", "_like", "_steps", "_stream", "scratch", "scratch_sizes")

    def __init__(
        self, executable: Executable, stream: int, like: Array | None, values: Sequence[Number], sizes: Sequence[int]
    ) -> None:
        self._executable, self._stream, self._like = executable, stream, like
        self._steps: list[tuple[Any, ...]] = []
        self.scratch: list[Allocation] = []
        self.scratch_sizes: list[int] = []

    def resident_blocks(self, kernel: int, threads: int, shared: int) -> int:
        executable = self._executable
        if kernel not in executable.kernels:
            executable.load({kernel})
        return executable.kernels[kernel].resident_blocks(threads, shared)

    def allocate(self, nbytes: int) -> int:
        device = self._executable.device
        if nbytes >> 48:
            raise device.out_of_memory(nbytes)
        allocation = (self._like or device).allocate(nbytes or 1, self._stream)
        self.scratch.append(allocation)
        self.scratch_sizes.append(nbytes or 1)
        return allocation[0]

    def launch(self, kernel: int, grid: Triple, block: Triple, shared: int, values: Sequence[Number]) -> None:
        if 0 not in grid:
            self._steps.append((kernel, grid, block, shared, values))

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            self._steps.append((_CLEAR, address, nbytes))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._steps.append((_COPY, target, source, nbytes))

    def read(self, address: int, dtype: str) -> Number:
        self.flush()
        scalar = SCALARS[dtype]
        return from_bytes(self._executable.device.read(address, scalar.size, self._stream), scalar)

    def flush(self) -> None:
        executable, steps, stream = self._executable, self._steps, self._stream
        kernels = executable.kernels
        for step in steps:
            if step[0] >= 0:
                if step[0] not in kernels:
                    executable.load({other[0] for other in steps if other[0] >= 0})
                if step is not steps[0]:  # the first one's own failure comes early enough
                    kernels[step[0]].prepare(step[2], step[3])
        for step in steps:
            if step[0] >= 0:
                self._launch(kernels[step[0]], step[1], step[2], step[3], step[4])
            elif step[0] == _CLEAR:
                executable.device.clear(step[1], step[2], stream)
            else:
                executable.device.copy(step[1], step[2], step[3], stream)
        steps.clear()

    def packed(self) -> list[Callable[[], None]]:
        """What `flush` would do."""
        executable, stream = self._executable, self._stream
        executable.load({step[0] for step in self._steps if step[0] >= 0})
        others: dict[int, Callable[..., None]] = {_CLEAR: executable.device.clear, _COPY: executable.device.copy}
        steps: list[tuple[int, Any]] = [(kind, (*rest, stream)) for kind, *rest in self._steps]
        return [executable.kernels[kind].packed(*a) if kind >= 0 else partial(others[kind], *a) for kind, a in steps]

    def _launch(
        self, kernel: CompiledKernel, grid: Triple, block: Triple, shared: int, values: Sequence[Number]
    ) -> None:
        kernel.launch(grid, block, shared, values, self._stream)


class CheckingHost(Host):
    """For kernels that are instrumented for checking mode, which must be told where each array ends."""

    __slots__ = ("_extents",)

    def __init__(
        self, executable: Executable, stream: int, like: Array | None, values: Sequence[Number], sizes: Sequence[int]
    ) -> None:
        super().__init__(executable, stream, like, values, sizes)
        self._extents = [(int(value), size) for value, size in zip(values, sizes, strict=True) if size]

    def allocate(self, nbytes: int) -> int:
        address = super().allocate(nbytes)
        self._extents.append((address, nbytes))
        self._executable.device.write(address, b"\xff" * nbytes, self._stream)  # reading it unwritten gives NaN
        return address

    def _launch(
        self, kernel: CompiledKernel, grid: Triple, block: Triple, shared: int, values: Sequence[Number]
    ) -> None:
        from retrograde.runtime.cpu.checking import launch_checked

        launch_checked(kernel, grid, block, shared, values, self._extents)
