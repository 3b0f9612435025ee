"""The kernels' text: the templates in csrc/elementwise, and lines that bind a scalar function and its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from retrograde.elementwise import dtypes
from retrograde.elementwise.axes import W, X, Y
from retrograde.elementwise.layout import Dim, Layout, size
from retrograde.elementwise.tiling import MOST_THREADS, Tiling, access
from retrograde.ir.types import BOOL, F64, I32, I64, POINTER, U32, Scalar
from retrograde.plan.plan import KernelCode

FUNCTION = "scalar_function"
FINISH_THREADS = 1024
_LIGHT_BYTES = 20  # a function that takes and gives no more than this does not spill under tighter bounds
NARROW_LIMIT = (1 << 31) - (1 << 20)  # for 32-bit indices, with room for a tile that overhangs its axis


class FunctionText(NamedTuple):
    """`text` defines FUNCTION, which takes a value of each type in `takes` and assigns one of each in `gives`.

    A complex number is passed as its two parts.
    """

    name: str
    text: str
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    fast_math: bool = False
    variables: int = 0  # the addresses of so many of the module's variables are passed too,
    variables_at: int = 0  # after so many of `takes`


@functools.cache
def _template(name: str) -> str:
    return (Path(__file__).parents[1] / "csrc" / "elementwise" / name).read_text(encoding="utf-8")


def _braced(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _axis_set(axes: int) -> str:
    return " | ".join(name for name, axis in zip("XYW", (X, Y, W), strict=True) if axes & axis) or "0"


class _Parameters:
    """A kernel's parameters: first those that change with each call, then those that the plan fixes."""

    def __init__(self, index: Scalar) -> None:
        self._index = index
        self._varying: list[tuple[str, Scalar]] = []
        self._fixed: list[tuple[str, Scalar]] = []
        self.values: list[int] = []

    def varying(self, name: str, scalar: Scalar) -> str:
        self._varying.append((name, scalar))
        return name

    def fixed(self, name: str, value: int, scalar: Scalar | None = None) -> str:
        self._fixed.append((name, scalar or self._index))
        self.values.append(value)
        return name

    def divisor(self, name: str, value: int) -> str:
        if self._index is I64:
            return _braced([self.fixed(name, value)])
        shift = (value - 1).bit_length()
        magic = (1 << 32) * ((1 << shift) - value) // value + 1
        return _braced(
            [self.fixed(name, value), self.fixed(f"{name}_magic", magic, U32), self.fixed(f"{name}_shift", shift, U32)]
        )

    @property
    def types(self) -> tuple[Scalar, ...]:
        return tuple(scalar for _, scalar in (*self._varying, *self._fixed))

    def __str__(self) -> str:
        declared = [f"{scalar.cuda} {name}" for name, scalar in (*self._varying, *self._fixed)]
        return ",".join("\n    " + ", ".join(declared[at : at + 5]) for at in range(0, len(declared), 5))


class _SweepWriter:
    """Arrays are numbered as in `Dim.strides`: the inputs that are not passed by value, then the outputs."""

    def __init__(self, body: FunctionText, tiling: Tiling, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> None:
        self.body, self.tiling, self.inputs, self.outputs = body, tiling, inputs, outputs
        axes = tiling.axes
        self.groups = {"x": axes.x, "y": axes.y, "w": axes.w, "z": axes.z}
        self.sizes = {name: size(dims) for name, dims in self.groups.items()}
        self.tail = axes.tail
        if not axes.y and tiling.tile.width > 1:
            self.tail = self.sizes["x"] % tiling.tile.width
            self.sizes["x"] -= self.tail
        arrays = range(len(axes.x[0].strides))
        reaches = [sum(abs(dim.strides[array]) * dim.extent for dim in axes.dims) for array in arrays]
        self.index = I32 if max(size(axes.dims), *reaches) < NARROW_LIMIT else I64
        self.parameters = _Parameters(self.index)

    def constants(self) -> str:
        axes, tile = self.tiling.axes, self.tiling.tile
        ranks = ", ".join(f"RANK_{name.upper()} = {len(dims)}" for name, dims in self.groups.items())
        short = all(dtypes.size_of(layout.dtype) == 2 for layout in self.outputs)
        prefetch = axes.loop == W or (axes.loop == Y and axes.reduces_each_step and short)
        return (
            f"using Index = {self.index.cuda};\n"
            f"constexpr int X = {X}, Y = {Y}, W = {W}, LOOP = {_axis_set(axes.loop)}, MOST_THREADS = {MOST_THREADS};\n"
            f"constexpr int ROWS = {tile.rows}, PACKS = {tile.packs}, WIDTH = {tile.width};\n"
            f"constexpr int {ranks};\n"
            f"constexpr bool STACKED = {int(tile.stacked)}, PREFETCH = {int(prefetch)}, "
            f"TAIL = {int(self.tail is not None)};\n"
        )

    def space(self) -> str:
        tiling, parameters = self.tiling, self.parameters
        axes = []
        for name, dims in self.groups.items():
            extents = [parameters.divisor(f"{name}{at}", dim.extent) for at, dim in enumerate(dims[:-1])]
            axes.append(_braced([parameters.fixed(f"{name}_size", self.sizes[name]), _braced(extents)] if dims else []))
        split = (X, Y, W) if tiling.axes.w else (X, Y) if tiling.axes.y else ()
        chunks = _braced(parameters.divisor(f"chunks_{_axis_set(axis).lower()}", tiling.chunks(axis)) for axis in split)
        steps = parameters.fixed("steps", tiling.steps, I32) if tiling.axes.loop else "1"
        shift = parameters.fixed("column_shift", tiling.column_shift, I32) if tiling.axes.y else "0"
        tail = "0" if self.tail is None else parameters.fixed("tail", self.tail)
        return f"const IndexSpace space = {_braced([*axes, chunks, steps, shift, tail])};"

    def _strides(self, name: str, array: int, slot_size: int = 0) -> tuple[str, int]:
        """An array's strides. With `slot_size`, each dimension that blocks leave unreduced selects its own slot."""

        def stride(label: str, dim: Dim, unreduced: bool) -> str:
            nonlocal slot_size
            if unreduced and array in dim.reductions:
                slot_size *= dim.extent
                return self.parameters.fixed(label, slot_size // dim.extent)
            return self.parameters.fixed(label, dim.strides[array]) if dim.strides[array] else "0"

        unreduced = "xz" if self.tiling.axes.mixed else "z"
        groups = [
            _braced(stride(f"{name}_{axis}{at}", dim, axis in unreduced) for at, dim in enumerate(dims))
            for axis, dims in self.groups.items()
        ]
        return _braced(groups), slot_size

    def input(self, name: str, array: int, layout: Layout) -> str:
        axes = self.tiling.axes
        how = access(axes, self.tiling.tile.width, array, layout)
        kind = f"InputArray<{dtypes.spell(layout.dtype)}, {_axis_set(axes.varied(array))}, {how}>"
        return f"{kind} {name}({self.parameters.varying(f'{name}_data', POINTER)}, {self._strides(name, array)[0]});"

    def output(self, name: str, array: int, layout: Layout) -> str:
        tiling, parameters = self.tiling, self.parameters
        reduced = tiling.axes.reduced(array)
        strides, slot_size = self._strides(name, array, math.prod(layout.shape))
        arguments = [parameters.varying(f"{name}_data", POINTER), strides]
        sum_type = dtypes.computed_as(layout.dtype)
        if any(array in dim.reductions for dim in tiling.axes.dims):
            slots = []
            for axis in (X, Y, W):
                label = f"{name}_slot_{_axis_set(axis).lower()}"
                slots.append(parameters.fixed(label, slot_size) if axis & reduced else "0")
                slot_size *= tiling.chunks(axis) if axis & reduced else 1
            arguments += [parameters.fixed(f"{name}_partial", tiling.slots(array) > 1, BOOL), _braced(slots)]
        how = access(tiling.axes, tiling.tile.width, array, layout)
        kind = f"OutputArray<{dtypes.spell(layout.dtype)}, {dtypes.spell(sum_type)}, {_axis_set(reduced)}, {how}>"
        return f"{kind} {name}({', '.join(arguments)});"

    def _number(self, name: str, dtype: str) -> str:
        if dtypes.is_complex(dtype):
            parts = (self.parameters.varying(f"{name}_{part}", F64) for part in ("re", "im"))
            return f"Complex<double>{_braced(parts)}"
        return self.parameters.varying(name, F64 if dtypes.is_inexact(dtype) else I64)

    def _bounds(self) -> str:
        """Left alone, the compiler takes too many registers for many accumulators, and too few along X."""
        axes, tile = self.tiling.axes, self.tiling.tile
        is_light = sum(map(dtypes.size_of, (*self.body.takes, *self.body.gives))) <= _LIGHT_BYTES
        if axes.keeps_many_accumulators:
            return f"MOST_THREADS, {3 if is_light and axes.loop != W else 2}"
        return "MOST_THREADS, 4" if axes.loop == X and is_light and tile.rows * tile.packs <= 2 else "MOST_THREADS"

    def kernel(self, name: str) -> str:
        declarations, loads, stores, arguments = [self.space()], [], [], []
        operands: list[str] = []

        def declare(variable: str, dtype: str, value: str) -> None:
            loads.append(f"{dtypes.spell(dtype)} {variable}{value};")
            arguments.extend([f"{variable}.re", f"{variable}.im"] if dtypes.is_complex(dtype) else [variable])

        for at, (layout, dtype) in enumerate(zip(self.inputs, self.body.takes, strict=True)):
            if layout.strides is None:
                value = self._number(f"in{at}", layout.dtype)
            else:
                declarations.append(self.input(f"in{at}", len(operands), layout))
                operands.append(f"in{at}")
                value = f"in{at}(j, i, v)"
            declare(f"a{at}", dtype, f" = convert<{dtypes.spell(dtype)}>({value})")
        addresses = [self.parameters.varying(f"variable{at}", POINTER) for at in range(self.body.variables)]
        position = sum(len(dtypes.parts_of(dtype)) for dtype in self.body.takes[: self.body.variables_at])
        arguments[position:position] = [f"AnyPointer{{{address}}}" for address in addresses]
        for at, (layout, dtype) in enumerate(zip(self.outputs, self.body.gives, strict=True)):
            declarations.append(self.output(f"out{at}", len(operands), layout))
            operands.append(f"out{at}")
            declare(f"r{at}", dtype, "")
            stores.append(f"out{at}.put(j, i, v, r{at});")
        element = [*loads, f"{FUNCTION}({', '.join(arguments)});", *stores]
        lines = [
            *declarations,
            "auto element = [&](int j, int i, int v) RG_UNROLLED {",
            *(f"  {line}" for line in element),
            "};",
            f"sweep(space, element, {', '.join(operands)});",
        ]
        head = f'extern "C" __global__ void __launch_bounds__({self._bounds()}) {name}({self.parameters}) {{'
        return "\n  ".join([head, *lines]) + "\n}\n"


def sweep_code(
    body: FunctionText, tiling: Tiling, inputs: Sequence[Layout], outputs: Sequence[Layout]
) -> tuple[KernelCode, tuple[int, ...]]:
    """The kernel, and its last arguments. Before them come the inputs, the module's variables and the outputs."""
    writer, name = _SweepWriter(body, tiling, inputs, outputs), f"{body.name}_sweep"
    kernel = writer.kernel(name)
    parts = [_template("numbers.cuh"), body.text, writer.constants(), _template("space.cuh"), _template("sweep.cuh")]
    text = "\n".join(['#include "retrograde.cuh"\n', *parts, kernel])
    cooperative = bool(tiling.axes.reductions)
    return KernelCode(name, text, writer.parameters.types, cooperative, body.fast_math), tuple(writer.parameters.values)


def finish_code(result_types: Sequence[str]) -> KernelCode:
    """The kernel that finishes several reductions at once.

    It takes the addresses of each one's target and partial sums, and then each one's count, slots, shift and blocks.
    """
    parameters = _Parameters(I64)
    lines = ["unsigned block = blockIdx.x;"]
    for at, dtype in enumerate(result_types):
        target, partials = (parameters.varying(f"{name}{at}", POINTER) for name in ("target", "partials"))
        count, slots, shift, blocks = (
            parameters.fixed(f"{name}{at}", 0) for name in ("count", "slots", "shift", "blocks")
        )
        pointers = f"({dtypes.spell(dtype)}*){target}, ({dtypes.spell(dtypes.computed_as(dtype))}*){partials}"
        lines += [
            f"if (block < {blocks}) return finish({pointers}, {count}, {slots}, {shift}, block);",
            f"block -= {blocks};",
        ]
    head = f'extern "C" __global__ void __launch_bounds__(MOST_THREADS) finish_sums({parameters}) {{'
    parts = [_template("numbers.cuh"), f"constexpr int MOST_THREADS = {FINISH_THREADS};\n", _template("finish.cuh")]
    text = "\n".join(['#include "retrograde.cuh"\n', *parts, "\n  ".join([head, *lines[:-1]]) + "\n}\n"])
    return KernelCode("finish_sums", text, parameters.types, cooperative=True)
