"""Serves one kernel's launches and gradients to a host function's run."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.untyped import Typed
from retrograde.dispatch.variants import Variants
from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.host_ad.bridge import Argument
from retrograde.host_ad.code import FLOATS
from retrograde.ir.numbers import Number, from_bytes
from retrograde.ir.types import BF16, POINTER, PointerType, Scalar
from retrograde.plan.request import Request
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import Triple, get_device, layout
from retrograde.runtime.executor import Executable
from retrograde.runtime.memo import Memo

if TYPE_CHECKING:
    from retrograde.ir.core import Entry
    from retrograde.ir.hosts import HostEntry

_SHAPE = struct.Struct("=6Iq")
_MOST_REMEMBERED = 4096
_MOST_SPARE = 8  # of one kernel; its launch and its gradient take fewer
_WITHOUT_EXTENTS = frozenset({"ownership", "registers", "warp sums", "checkpoints"})  # they suit negative indices

# A gradient and the positions that it names, or why there is none.
Plan = tuple[Executable, tuple[int, ...]] | Error

# Lowering a host function lowers all its kernels. What one kernel leaves over waits here for the others.
_spare_kernels: WeakKeyDictionary[Instantiation, defaultdict[int, deque[Entry]]] = WeakKeyDictionary()


class LaunchedKernel(Instantiation):
    """The kernel with this number among those of a host function."""

    def __init__(self, host: Instantiation, number: int) -> None:
        self.host, self.number = host, number
        super().__init__(host.library, host.name, ("kernel", number))

    def lower(self) -> Entry:
        with contextlib.suppress(IndexError):
            return self._unused.pop()
        spare = _spare_kernels.setdefault(self.host, defaultdict(lambda: deque(maxlen=_MOST_SPARE)))
        while True:
            with contextlib.suppress(IndexError):
                return spare[self.number].pop()
            for number, kernel in enumerate(cast("HostEntry", self.host.lower()).kernels):
                spare[number].append(kernel)


def _find_widened(entry: Entry) -> tuple[int, ...]:
    from retrograde.compiler.pipeline import as_launch
    from retrograde.host_ad.kernels import widened_arguments

    return widened_arguments(as_launch(entry), entry.signature)


class Launcher:
    def __init__(self, function: Instantiation, options: Request, limit: int) -> None:
        self.function, self.limit = function, limit
        self.options = options._replace(widened=function.cached(("widened",), _find_widened))
        signature = function.signature
        types = [POINTER if isinstance(leaf.type, PointerType) else leaf.type for leaf in signature.leaves()]
        self.types: list[Scalar] = [*types, *[POINTER] * len(signature.variables)]
        self.pointers = [at for at, type in enumerate(self.types) if type is POINTER]
        self.integers = [at for at, type in enumerate(self.types) if type is not POINTER and not type.is_float]
        self.bfloats = [at for at, type in enumerate(self.types) if type is BF16]
        self.layout = struct.Struct("=" + "".join(f"{layout([t])}{8 - t.size}xqQ???B4x" for t in self.types))
        self.variants = Variants(function)
        self.shapes: Memo[tuple[Triple, Triple, int]] = Memo(_MOST_REMEMBERED)
        self.plans: Memo[Plan] = Memo(_MOST_REMEMBERED)
        self.typed: dict[tuple[int, ...], Launcher] = {}

    def holding(self, holds: tuple[int, ...]) -> Launcher:
        """The one that knows which floats the run has found in the arrays that this kernel takes as another type."""
        if not any(holds) or isinstance(self.function, Typed):
            return self
        if holds not in self.typed:
            held = tuple((at, type) for at, code in enumerate(holds) for type in FLOATS if FLOATS[type] == code)
            self.typed[holds] = Launcher(Typed(self.function, held), self.options, self.limit)
        return self.typed[holds]

    def read(
        self, shape_at: int, arguments_at: int
    ) -> tuple[tuple[Triple, Triple, int], list[Number], tuple[Any, ...]]:
        """The shape, the values, and the seven fields of each `Argument` in a row."""
        data = ctypes.string_at(shape_at, _SHAPE.size)
        shape = self.shapes.get(data)
        if shape is None:
            numbers = _SHAPE.unpack(data)
            shape = self.shapes.keep(data, launch_shape(numbers[:3], numbers[3:6], numbers[6]))
        fields = self.layout.unpack(ctypes.string_at(arguments_at, self.layout.size))
        values = list(fields[::7])
        for at in self.bfloats:
            values[at] = from_bytes(values[at].to_bytes(2, "little"), BF16)
        return shape, values, fields

    def launch(self, shape_at: int, arguments_at: int, device: int, stream: int, like: Array | None) -> None:
        shape, values, fields = self.read(shape_at, arguments_at)
        self.function.forward(device).run(*shape, values, fields[1::7], stream, like)

    def prepare(self, shape_at: int, arguments_at: int, device: int) -> Plan:
        shape, values, fields = self.read(shape_at, arguments_at)
        if (typed := self.holding(fields[6::7])) is not self:
            return typed.prepare(shape_at, arguments_at, device)
        sizes, adjoints = fields[1::7], fields[2::7]
        null = tuple(at for at in self.pointers if not values[at])
        aligned = not any((int(values[at]) | adjoints[at]) % 16 for at in self.pointers if sizes[at] > 4)
        key = (device, shape, sizes, fields[3::7], fields[5::7], null, aligned, *(values[at] for at in self.integers))
        plan = self.plans.get(key)
        if plan is None:
            named = tuple(at for at, is_named in enumerate(fields[3::7]) if is_named)
            backwards = {at for at, reaches_back in enumerate(fields[5::7]) if reaches_back}
            request = self.options._replace(named=named, null=null, aligned=aligned)
            try:
                plan = self.choose(request, device, shape, values, sizes, backwards), named
            except SourceError as error:
                plan = error  # it matters only if a named output turns out to depend on this launch
            self.plans.keep(key, plan)
        if not isinstance(plan, Error):
            arguments = (Argument * len(self.types)).from_address(arguments_at)
            for at in plan[0].program.used:
                arguments[at].read = True
        return plan

    def choose(
        self,
        request: Request,
        device: int,
        shape: tuple[Triple, Triple, int],
        values: list[Number],
        sizes: tuple[int, ...],
        backwards: set[int],
    ) -> Executable:
        (grid, block, shared), most_shared = shape, get_device(device).most_shared
        if shared > most_shared:
            raise ArgumentError(f"a launch asks for {shared:,} bytes of shared memory, but only {most_shared:,} fit")
        request = request._replace(
            grid=(int(grid == (1, 1, 1) and self.function.usage.signals), int(grid[1] == 1), int(grid[2] == 1)),
            block=block,
            shared_limit=most_shared,
            optimisations=request.optimisations & _WITHOUT_EXTENTS if backwards else request.optimisations,
        )
        inputs = [*grid, *block, shared, *values, *(values[at] for at in request.named)]
        executable = self.variants.find(request, device, inputs, self.with_adjoints(sizes, request.named)).executable
        if unsound := backwards & executable.program.sized:
            signature = self.function.signature
            names = [*(leaf.path for leaf in signature.leaves()), *(one.name for one in signature.variables)]
            raise SourceError(
                None,
                f"{signature.name} may index '{names[min(unsound)]}' below 0, and its gradient needs to know where "
                "that array starts",
                "Pass the start of the allocation, and the offset as an integer.",
            )
        return executable

    def with_adjoints(self, sizes: tuple[int, ...], named: tuple[int, ...]) -> list[int]:
        own = [sizes[at] if type is POINTER else type.size for at, type in enumerate(self.types)]
        return [*sizes, *(own[at] * (2 if at in self.options.widened else 1) for at in named)]

    def pull_back(self, plan: Plan, shape_at: int, arguments_at: int, stream: int, like: Array | None) -> None:
        if isinstance(plan, Error):
            raise plan.with_traceback(None)
        (executable, named), (shape, values, fields) = plan, self.read(shape_at, arguments_at)
        values += [*(fields[7 * at + 2] for at in named), self.limit]
        sizes = self.holding(fields[6::7]).with_adjoints(fields[1::7], named)
        executable.run(*shape, values, [*sizes, 0], stream, like)
