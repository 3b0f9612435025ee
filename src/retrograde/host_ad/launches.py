"""Serves one kernel's launches and gradients to a host function's run."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.instances import Rehearsal
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.untyped import Typed
from retrograde.dispatch.variants import Convention, Variants
from retrograde.errors import Error, SourceError
from retrograde.host_ad.bridge import Argument
from retrograde.host_ad.code import FLOATS
from retrograde.ir.numbers import Number, from_bytes
from retrograde.ir.types import BF16, POINTER, PointerType, Scalar
from retrograde.plan.plan import DeviceStep, LaunchShape
from retrograde.plan.request import Request
from retrograde.plan.schedule import REDUCTION_LEVELS
from retrograde.plan.specialise import Places
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import layout
from retrograde.runtime.executor import Executable, Replayable
from retrograde.runtime.memo import Memo

if TYPE_CHECKING:
    from retrograde.ir.core import Entry
    from retrograde.ir.hosts import HostEntry

_SHAPE = struct.Struct("=6Iq")
_MOST_REMEMBERED = 4096
_WITHOUT_EXTENTS = REDUCTION_LEVELS | {"checkpoint", "save when taken", "fission"}  # they suit negative indices


class Backward(NamedTuple):
    """The gradient that was chosen for one launch."""

    executable: Executable
    adjoints: Places
    variants: Variants
    convention: Convention


class LaunchedKernel(Instantiation):
    """The kernel with this number among those of a host function."""

    def __init__(self, caller: Instantiation, number: int) -> None:
        self.caller, self.number = caller, number
        super().__init__(caller.library, caller.name, ("kernel", number))

    def lower(self) -> Entry:
        return cast("HostEntry", self.caller.lower()).kernels[self.number]


def _find_widened(entry: Entry) -> tuple[int, ...]:
    from retrograde.compiler.driver import as_launch
    from retrograde.host_ad.kernels import widened_arguments

    return widened_arguments(as_launch(entry), entry.signature)


def _column(field: str, formats: Sequence[str]) -> Callable[[bytes], tuple[Any, ...]]:
    """Reads one field of each `Argument` in a row of them."""
    before, size = getattr(Argument, field).offset, ctypes.sizeof(Argument)
    rows = [f"{before}x{format}{size - before - struct.calcsize(f'={format}')}x" for format in formats]
    return struct.Struct("=" + "".join(rows)).unpack


class Launcher:
    def __init__(self, function: Instantiation, options: Request, limit: int) -> None:
        self.function, self.limit = function, limit
        self.options = options = options._replace(widened=function.cached(("widened",), _find_widened))
        types = [POINTER if isinstance(leaf.type, PointerType) else leaf.type for leaf in function.signature.leaves()]
        self.types: list[Scalar] = [*types, *[POINTER] * len(function.variables)]
        self.pointers = [*function.pointers, *function.variables]
        self.bfloats = [at for at, type in enumerate(self.types) if type is BF16]
        self.row = Argument * len(self.types)
        self.values = _column("value", [layout([type]) for type in self.types])
        self.sizes, self.adjoints = (_column(field, "q" * len(self.types)) for field in ("size", "adjoint"))
        self.named, self.reach_back, self.holds = (
            _column(field, "B" * len(self.types)) for field in ("named", "reaches_back", "holds")
        )
        self.variants = Variants(function, options)
        self.cautious = Variants(function, options._replace(transforms=options.transforms & _WITHOUT_EXTENTS))
        self.shapes: Memo[LaunchShape] = Memo(_MOST_REMEMBERED)
        self.typed: dict[tuple[int, ...], Launcher] = {}

    def holding(self, holds: tuple[int, ...]) -> Launcher:
        """The one that knows which floats the run has found in the arrays that this kernel takes as another type."""
        if not any(holds) or isinstance(self.function, Typed):
            return self
        if holds not in self.typed:
            held = tuple((at, type) for at, code in enumerate(holds) for type in FLOATS if FLOATS[type] == code)
            self.typed[holds] = Launcher(Typed(self.function, held), self.options, self.limit)
        return self.typed[holds]

    def read(self, shape_at: int, arguments_at: int) -> tuple[LaunchShape, list[Number], bytes]:
        """The shape, the values, and the bytes of all the `Argument`s."""
        data = ctypes.string_at(shape_at, _SHAPE.size)
        shape = self.shapes.get(data)
        if shape is None:
            numbers = _SHAPE.unpack(data)
            shape = self.shapes.keep(data, launch_shape(numbers[:3], numbers[3:6], numbers[6]))
        row = ctypes.string_at(arguments_at, ctypes.sizeof(self.row))
        values = list(self.values(row))
        for at in self.bfloats:
            values[at] = from_bytes(values[at].to_bytes(2, "little"), BF16)
        return shape, values, row

    def launch(self, shape_at: int, arguments_at: int, device: int, stream: int, like: Array | None) -> None:
        shape, values, row = self.read(shape_at, arguments_at)
        self.function.forward(device).specialised(shape, values, self.sizes(row)).run(values, stream, like)

    def prepare(self, shape_at: int, arguments_at: int, device: int) -> Backward | Error:
        """An error matters only if a named output turns out to depend on this launch."""
        shape, values, row = self.read(shape_at, arguments_at)
        if (typed := self.holding(self.holds(row))) is not self:
            return typed.prepare(shape_at, arguments_at, device)
        count, sizes, adjoints = len(values), self.sizes(row), self.adjoints(row)
        places = tuple([(at, count + at) for at in compress(range(count), self.named(row))])
        null = tuple([at for at in self.pointers if not values[at]])
        aligned = not any((int(values[at]) | adjoints[at]) % 16 for at in self.pointers if sizes[at] > 4)
        backwards = set(compress(range(count), self.reach_back(row)))
        variants = self.cautious if backwards else self.variants
        convention = Convention(places, None, null, (), aligned)
        try:
            executable = variants.choose(convention, device, shape, values, sizes).executable
        except SourceError as error:
            return error
        if backwards and (unsound := backwards & executable.plan.positions("size")):
            return SourceError(
                None,
                f"{self.function.signature.name} may index '{self.function.labels[min(unsound)]}' below 0, and its "
                "gradient needs to know where that array starts",
                "Pass the start of the allocation, and the offset as an integer.",
            )
        arguments = self.row.from_address(arguments_at)
        for at in executable.read:
            arguments[at].read = True
        return Backward(executable, places, variants, convention)

    def pull_back(
        self, backward: Backward | Error, shape_at: int, arguments_at: int, stream: int, like: Array | None
    ) -> None:
        if isinstance(backward, Error):
            raise backward.with_traceback(None)
        replayable, values = self._specialised(backward, shape_at, arguments_at)
        replayable.run(values, stream, like)

    def rehearse(
        self, backward: Backward, shape_at: int, arguments_at: int, stream: int, like: Array | None
    ) -> Rehearsal:
        shape, values, row = self.read(shape_at, arguments_at)
        launch = backward.convention, backward.executable.device.index, shape, values, self.sizes(row)
        steps: list[DeviceStep | int] = []
        replayable, extended = self._specialised(backward, shape_at, arguments_at)
        replayable.run(extended, stream, like, steps)
        return Rehearsal(backward.variants.choose(*launch).variant, steps, backward.variants.estimate(*launch), None)

    def _specialised(self, backward: Backward, shape_at: int, arguments_at: int) -> tuple[Replayable, list[Number]]:
        shape, values, row = self.read(shape_at, arguments_at)
        values += self.adjoints(row)
        sizes, widened = self.sizes(row), self.holding(self.holds(row)).options.widened
        own = [sizes[at] if type is POINTER else type.size for at, type in enumerate(self.types)]
        sizes += tuple([2 * size if at in widened else size for at, size in enumerate(own)])
        return backward.executable.specialised(shape, values, sizes, backward.adjoints, (), self.limit), values
