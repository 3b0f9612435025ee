"""A texture is a constant table, which only the GPU can read. Where it interpolates, its position has a slope."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.lower.frame import Frame
from retrograde.frontend.lower.memory import held_as
from retrograde.ir.builder import Builder
from retrograde.ir.core import Value
from retrograde.ir.ops import Opaque, TexelScale
from retrograde.ir.types import F32, Scalar, StructType, leaves

_DIMENSIONS = {"tex1D": 1, "tex2D": 2, "tex2DLayered": 2, "tex3D": 3}
_ADVICE = "Interpolate from an array, or give the function that reads the texture a custom derivative."


def read_texture(f: Frame, name: str, arguments: list[Value], result: Type) -> list[Value]:
    b, layout = f.b, f.layouts.of(result)
    parts = list(leaves(layout))
    if not (isinstance(layout, Scalar) or (isinstance(layout, StructType) and layout.kind == "vector")):
        raise refusal(f"a texture of '{result}' is not supported", "Read floats, integers or vectors of them.")
    spelled = layout.cuda if isinstance(layout, Scalar) else layout.name.split()[-1]
    operands = ", ".join(f"{{{at}}}" for at in range(len(arguments)))
    call = f"{name}<{spelled}>({operands})"  # for each part, as a local name could hide the user's; nvcc fetches once
    template = " ".join(f"{{r{at}}} = {call}{part.path};" for at, part in enumerate(parts))
    types, texture, end = [held_as(part) for part in parts], arguments[0], 1 + _DIMENSIONS.get(name, 0)

    def fetch(position: Sequence[Value]) -> list[Value]:
        given = [texture, *position, *arguments[end:]]
        return b.add(Opaque(f"the position of {name}", template, given, types, "none", True, _ADVICE)).results

    def interpolated(corner: list[Value], cells: Sequence[tuple[Value, Value, Value]]) -> list[Value]:
        if not cells:
            return fetch(corner)
        low, high = (interpolated([*corner, centre], cells[1:]) for centre in cells[0][:2])
        return [b.apply("fmaf", b.apply("sub", y, x), cells[0][2], x) for x, y in zip(low, high, strict=True)]

    values = fetch(arguments[1:end])
    if end == 1 or types[0] is not F32:
        return values
    cells = [_cell(b, texture, axis, place) for axis, place in enumerate(arguments[1:end])]
    return [b.apply("with_slope", *pair) for pair in zip(values, interpolated([], cells), strict=True)]


def _cell(b: Builder, texture: Value, axis: int, place: Value) -> tuple[Value, Value, Value]:
    """The centres of the texels on either side of `place`, and how far it is from the first to the second."""
    scale = b.add(TexelScale(texture, axis)).result
    is_linear, texels = b.apply("ne", scale, 0), b.apply("sub", b.apply("mul", place, scale), 0.5)
    first = b.apply("floorf", texels)
    low, high = (b.apply("div", b.apply("add", first, offset), scale) for offset in (0.5, 1.5))
    return low, high, b.apply("select", is_linear, b.apply("sub", texels, first), 0, name="fraction")
