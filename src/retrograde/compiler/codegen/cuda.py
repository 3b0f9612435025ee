"""Launches as CUDA kernels, and scalar functions as `__device__` functions."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from retrograde.compiler.codegen.expressions import Expression, literal
from retrograde.compiler.codegen.helpers import GUARDED_TRIPS as GUARDED_TRIPS
from retrograde.compiler.codegen.helpers import with_helpers
from retrograde.compiler.codegen.names import Names, identifier, names_for
from retrograde.compiler.codegen.statements import Statements
from retrograde.compiler.codegen.warp_sums import outline_warp_sums
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.core import Buffer, Const, Region, Space, Value, const, free_in
from retrograde.ir.launch import AXES, threads_of
from retrograde.ir.numbers import from_bytes
from retrograde.ir.ops import Access, Alloc, Opaque, Parallel, TexelScale
from retrograde.ir.types import BF16, F16, F32, UNSIGNED
from retrograde.plan.plan import ByValue, KernelCode, Site

INCLUDE = '#include "retrograde.cuh"\n'
_HEADERS = {
    "mma::": "retrograde_mma.cuh",
    "add_exactly": "retrograde_exact.cuh",
    "exact_total": "retrograde_exact.cuh",
    "drops": "retrograde_watch.cuh",
}
_WIDTH = 120
_MOST_PARAMETER_BYTES = 4096  # on any GPU


def kernel_name(blocks: Parallel) -> str:
    return identifier(blocks.name)


def kernel_params(blocks: Parallel, order: Sequence[Value]) -> list[Value]:
    """What a kernel takes from the host: those in `order` first, and in that order."""
    threads = threads_of(blocks)
    hardware = {*blocks.operands, *threads.operands, *blocks.body.params, *threads.body.params}
    sizes = [op.operands[0] for op in blocks.body.ops if isinstance(op, Alloc) and op.operands]
    taken = [
        value
        for value in dict.fromkeys([*free_in(threads.body.ops), *sizes[:-1]])
        if value not in hardware
        and not isinstance(value, Const)
        and not (isinstance(value, Buffer) and value.space is not Space.GLOBAL)
    ]
    position = {value: place for place, value in enumerate(order)}
    return sorted(taken, key=lambda value: position.get(value, len(order)))


def kernel(blocks: Parallel, params: Sequence[Value], *, fast_math: bool, checked: bool, file: str = "") -> KernelCode:
    """`file` is the one that the kernel was written in."""
    blocks = blocks.clone({})
    threads = threads_of(blocks)
    body = threads.body
    if not checked:
        outline_warp_sums(body)
    params, scales = _with_texel_scales(body, params)
    constants = {} if checked else _constants(body, params)
    shared = [op for op in blocks.body.ops if isinstance(op, Alloc)]
    limits = [str(limit) for limit in (blocks.most_threads, min(blocks.least_resident, 16)) if limit]
    bounds = f"__launch_bounds__({', '.join(limits)}) " if blocks.most_threads else ""

    def printed(names: Names, by_value: bool = False) -> tuple[str, list[Site]]:
        out = Statements(body, names, checked=checked, file=file)
        hardware = {"gridDim": blocks.operands, "blockDim": threads.operands}
        for what, values in (hardware | {"blockIdx": blocks.body.params, "threadIdx": body.params}).items():
            out.bound |= {value: Expression(f"{what}.{axis}") for value, axis in zip(values, AXES, strict=True)}
        declarations = [_parameter(out, param) for param in params]
        for array in constants.values() if by_value else ():
            declarations.append(_constant_parameter(out, array))
        _shared_memory(out, shared)
        _tables(out, body)
        out.region(body)
        head = f'extern "C" __global__ void {bounds}{kernel_name(blocks)}'
        return _function(head, declarations, out.lines), out.sites

    text, sites = printed(names_for(lambda names: printed(names)[0]))
    headers = dict.fromkeys(header for function, header in _HEADERS.items() if f"rg::{function}" in text)
    includes = "".join([INCLUDE, *(f'#include "{header}"\n' for header in headers)])
    by_value, asks_for_lanes = None, any(op.what == "__activemask" for op in body.find(Opaque))
    if constants:
        other = printed(names_for(lambda names: printed(names, True)[0]), True)[0]
        sizes = tuple((at, array.size or 0) for at, array in constants.items())
        by_value = ByValue(f"{includes}\n{with_helpers(other)}", sizes)
    return KernelCode(
        name=kernel_name(blocks),
        text=f"{includes}\n{with_helpers(text)}",
        params=tuple(param.type for param in params),
        cooperative=bool(shared) or asks_for_lanes or any(op.collective for op in body.walk()),
        fast_math=fast_math,
        sites=tuple(sites) if checked else None,
        gpu_only=next((op.span for op in body.find(Opaque) if op.gpu_only), None),
        by_value=by_value,
        texel_scales=scales,
    )


def scaled_textures(body: Region, params: Sequence[Value]) -> list[tuple[Value, int]]:
    """The texture and the axis of each `TexelScale`. A kernel takes these after its other parameters."""
    return list(dict.fromkeys((op.operands[0], op.axis) for op in body.find(TexelScale) if op.operands[0] in params))


def _with_texel_scales(body: Region, params: Sequence[Value]) -> tuple[list[Value], tuple[tuple[int, int], ...]]:
    scales = {key: Value(F32, f"{key[0].name}_scale_{AXES[key[1]]}") for key in scaled_textures(body, params)}
    if scales:
        given = {op: [scales[key]] for op in body.find(TexelScale) if (key := (op.operands[0], op.axis)) in scales}
        rewrite(lambda _, op: given.get(op) if isinstance(op, TexelScale) else None, body)
    return [*params, *scales.values()], tuple((at, axis) for at, (_, axis) in enumerate(scales, len(params)))


def _constants(body: Region, params: Sequence[Value]) -> dict[int, Buffer]:
    """The `__constant__` arrays that are only loaded from and that fit among the parameters, by their positions."""
    found = {at: param for at, param in enumerate(params) if isinstance(param, Buffer) and param.is_constant}
    others = [op for op in body.walk() if not isinstance(op, Access) or op.writes or op.hint or op.volatile]
    escaping = {value for op in others for value in op.operands} if found else set()
    room, fitting = _MOST_PARAMETER_BYTES - 8 * len(params), {}
    for at, array in sorted(found.items(), key=lambda item: item[1].size or 0):
        if array.size and array not in escaping and (room := room - array.size - 32) >= 0:
            fitting[at] = array
    return fitting


def _constant_parameter(out: Statements, array: Buffer) -> str:
    name, copy = out.of(array).text, out.names.new(f"{array.name}_values")
    out.line(f"{name} = (const {out.element(array).cuda}*){copy}.bytes;")
    return f"const __grid_constant__ rg::Constants<{array.size}> {copy}"


def device_function(name: str, params: Sequence[Value], body: Region, divide: str = "") -> str:
    """A function that gives what `body` yields through references, after `params`."""

    def printed(names: Names) -> str:
        out = Statements(body, names, divide=divide)
        declarations = [_parameter(out, param) for param in params]
        results = [out.names.new("result") for _ in body.yields]
        declarations += [f"{value.type.cuda}& {result}" for value, result in zip(body.yields, results, strict=True)]
        _tables(out, body)
        out.region(body)
        for result, value in zip(results, body.yields, strict=True):
            out.line(f"{result} = {out.of(value)};")
        return _function(f"__device__ __forceinline__ void {identifier(name)}", declarations, out.lines)

    return with_helpers(printed(names_for(printed)))


def _function(head: str, declarations: Sequence[str], lines: Sequence[str]) -> str:
    opening = f"{head}({', '.join(declarations)}) {{"
    if len(opening) > _WIDTH:
        unbreakable = ", ".join(declaration.replace(" ", "\0") for declaration in declarations) + ")\0{"
        wrapped = textwrap.fill(unbreakable, _WIDTH, initial_indent="    ", subsequent_indent="    ")
        opening = f"{head}(\n" + wrapped.replace("\0", " ")
    return "\n".join([opening, *lines, "}\n"])


def _parameter(out: Statements, param: Value) -> str:
    if not isinstance(param, Buffer):
        return f"{param.type.cuda} {out.name(param)}"
    pointer = f"{'' if param in out.written else 'const '}{out.element(param).cuda}*"
    return f"{pointer}{' __restrict__' if param.restrict else ''} {out.name(param, 'array')}"


def _shared_memory(out: Statements, shared: Sequence[Alloc]) -> None:
    start = ["rg_shared"]
    for op in shared:
        if not op.operands:
            out.declare(op.buffer, "__shared__ ")
    carved = [op for op in shared if op.operands]
    if carved:
        out.line("RG_EXTERN_SHARED(rg_shared);")
    for op in carved:
        element = out.element(op.buffer).cuda
        out.line(f"{element}* const {out.name(op.buffer, 'shared')} = ({element}*)({' + '.join(start)});")
        if op is not carved[-1]:
            start.append(out.of(op.operands[0]).text)


def _tables(out: Statements, body: Region) -> None:
    for table in free_in(body.ops):
        if isinstance(table, Buffer) and table.space is Space.TABLE:
            element = out.element(table)
            if element in (F16, BF16):  # these have no constant initialiser, so hold their bits
                element = UNSIGNED[2]
                out.elements[table] = element
            data = table.contents.ljust(table.size or 0, b"\0")
            numbers = [from_bytes(data[at : at + element.size], element) for at in range(0, len(data), element.size)]
            items = ", ".join(literal(const(element, number)).text for number in numbers)
            finite = "_as_" not in items
            out.declare(table, "static const " if finite else "const ", f" = {{{items}}}")
