"""What the compiler hands to the runtime. Plain data, so that the cache can keep it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from retrograde.errors import Span
from retrograde.ir.types import Scalar

Triple = tuple[int, int, int]
LaunchShape = tuple[Triple, Triple, int]  # the grid, the block, and the bytes of dynamic shared memory

Role = Literal[
    # These belong to one of the kernel's flattened arguments, and `number` is its position.
    "argument",  # an array that the plan only reads
    "output",  # an array that the plan may write
    "scalar",  # a number that the plan only hands to its kernels
    "integer",  # a number that the plan's expressions read
    "size",  # of an array, in bytes
    "adjoint",
    "seed",
    # The others.
    "shape",  # `number` counts through the grid, the block and the bytes of shared memory
    "scratch limit",  # negative for none
    "constant",  # `number` is its value
    "computed",
    "residual",  # scratch that holds forward values for the backward pass
    "scratch",
]


class Site(NamedTuple):
    """A place that checking mode can report: an access to the array `what`, or a collective."""

    what: str
    span: Span | None


class ByValue(NamedTuple):
    """A kernel's text with some `__constant__` arrays after its parameters, which puts them in constant memory."""

    text: str
    arrays: tuple[tuple[int, int], ...]  # the position of each one's address among the parameters, and its bytes


class KernelCode(NamedTuple):
    """One `extern "C" __global__` function. `text` includes "retrograde.cuh", and serves both back ends."""

    name: str
    text: str
    params: tuple[Scalar, ...]
    cooperative: bool  # it has barriers, warp operations or shared memory
    fast_math: bool = False
    sites: tuple[Site, ...] | None = None  # given if the text is instrumented for checking mode
    gpu_only: Span | None = None  # the first texture read or piece of inline PTX
    by_value: ByValue | None = None
    texel_scales: tuple[tuple[int, int], ...] = ()  # the position and the axis of each, for which a texture is passed


class PlanSlot(NamedTuple):
    """An integer, a float or an address that a plan's steps refer to, by its index in `Plan.slots`."""

    name: str
    role: Role
    number: int = 0


class ComputeStep(NamedTuple):
    """An integer expression, as `ir.numbers.evaluate` takes it."""

    target: int
    function: str
    operands: tuple[int, ...]
    source: Scalar
    type: Scalar


class OccupancyStep(NamedTuple):
    """Asks how many blocks of a kernel the device holds at once."""

    target: int
    kernel: int  # an index in `Plan.kernels`
    threads: int
    shared: int


class RequireStep(NamedTuple):
    condition: int
    message: str  # formatted with `details`
    details: tuple[int, ...]


class AllocateStep(NamedTuple):
    target: int
    size: int


class FillStep(NamedTuple):
    target: int
    source: int | None  # None for zeros
    size: int


class LaunchStep(NamedTuple):
    kernel: int
    grid: Triple
    block: Triple
    shared: tuple[int, ...]  # the bytes of each dynamic shared array
    arguments: tuple[int, ...]


class ReadBackStep(NamedTuple):
    """Reads a count from an array on the device."""

    target: int
    source: int
    element: int
    type: Scalar
    # "exact": the host waits for it. "guessable": it does so outside a CUDA graph; the kernels read it too.
    # "forecast": the later steps store it, for the next call. They are right with any number.
    kind: Literal["exact", "guessable", "forecast"] = "exact"


DeviceStep = AllocateStep | FillStep | LaunchStep
Step = ComputeStep | OccupancyStep | RequireStep | ReadBackStep | DeviceStep


class Plan(NamedTuple):
    """What the host does for one call. No step depends on the value of a float or of an address."""

    kernels: tuple[KernelCode, ...] = ()
    slots: tuple[PlanSlot, ...] = ()
    steps: tuple[Step, ...] = ()
    results: tuple[int, ...] = ()  # slots: the bytes of each array that it keeps for a gradient

    def positions(self, role: Role) -> frozenset[int]:
        """Of the arguments that have a slot with this role. What no step refers to has no slot."""
        return frozenset(slot.number for slot in self.slots if slot.role == role)
