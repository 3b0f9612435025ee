"""Checking mode: runs an instrumented kernel under several thread orders, and explains what the checker finds."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from retrograde.errors import Error, SourceError
from retrograde.ir.numbers import Number
from retrograde.plan.plan import Site, Triple
from retrograde.runtime.cpu.backend import FORWARD, REVERSED, CpuKernel
from retrograde.runtime.cpu.cxx import load_library
from retrograde.runtime.device import CPU, CompiledKernel, get_device

_ORDERS = (REVERSED, 2, 3, FORWARD)  # the last one's results stay
_RACE, _OUT_OF_BOUNDS, _NULL_POINTER, _DIVERGENT_BARRIER, _DEADLOCK = range(1, 6)
_VERBS = {1: "reads", 2: "writes", 3: "updates", 4: "atomically updates"}


class _Party(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_longlong) for name in ("block", "thread", "site", "mode"))


class _Report(ctypes.Structure):
    _fields_ = (
        ("problem", ctypes.c_longlong),
        ("party", _Party),
        ("other", _Party),
        *((name, ctypes.c_longlong) for name in ("offset", "size", "extent")),
    )


@functools.cache
def _checker() -> Any:
    library = load_library("the checker", '#include "cpu/checker.cpp"', ("-O2",))
    library.rg_checker_new.restype = ctypes.c_void_p
    library.rg_checker_delete.argtypes = (ctypes.c_void_p,)
    return library


def launch_checked(
    kernel: CompiledKernel,
    grid: Triple,
    block: Triple,
    shared: int,
    values: Sequence[Number],
    extents: Sequence[tuple[int, int]],
) -> None:
    """`extents` has the address and size of each array in reach. If there is a fault, they are left as they were."""
    if not isinstance(kernel, CpuKernel):
        raise Error("checking mode runs only on the CPU: pass arrays in host memory")
    if kernel.code.sites is None:
        return kernel.run(grid, block, shared, values)
    device, checker = get_device(CPU), _checker()
    originals = [(address, device.read(address, size, 0)) for address, size in extents]
    ranges = (ctypes.c_uint64 * (2 * len(extents)))(*(number for extent in extents for number in extent))
    for order in _ORDERS:
        report, failure = _Report(), None
        observer = checker.rg_checker_new(ctypes.byref(report), ranges, len(extents))
        try:
            kernel.run(grid, block, shared, values, observer, order)
        except Error as error:
            failure = error
        finally:
            checker.rg_checker_delete(observer)
        if report.problem:
            failure = _explain(report, kernel.code.sites, grid, block)
        if failure or order != FORWARD:
            for address, data in originals:
                if device.read(address, len(data), 0) != data:  # what is unchanged may be read-only
                    device.write(address, data, 0)
        if failure:
            raise failure


def index_in(flat: int, shape: Triple) -> str:
    x, y, z = flat % shape[0], flat // shape[0] % shape[1], flat // shape[0] // shape[1]
    return str((x, y, z) if shape[2] > 1 else (x, y) if shape[1] > 1 else x)


def _explain(report: _Report, sites: Sequence[Site], grid: Triple, block: Triple) -> SourceError:
    def site(party: _Party) -> Site:
        return sites[party.site] if 0 <= party.site < len(sites) else Site("memory", None)

    def who(party: _Party) -> str:
        return f"thread {index_in(party.thread, block)} of block {index_in(party.block, grid)}"

    def does(party: _Party) -> str:
        return f"{who(party)} {_VERBS[min(party.mode, 4)]} '{site(party).what}'"

    party, other = report.party, report.other
    element = report.offset // max(report.size, 1)
    other_side = ""
    if report.problem == _RACE:
        cause, other_side = f"data race: {does(party)} at element {element}", f"{does(other)} there too"
        advice = (
            "Nothing orders the two: put a barrier between them, or make both atomic."
            if party.block == other.block
            else "Nothing orders two blocks: give each its own elements, or make both accesses atomic."
        )
    elif report.problem == _OUT_OF_BOUNDS:
        cause = f"out of bounds: {does(party)} at element {element}, but it has {report.extent // report.size}"
        advice = "Guard the access, or pass a larger array or shared_mem."
    elif report.problem == _NULL_POINTER:
        cause, advice = f"null pointer: {does(party)}, which is null", "Pass an array in place of None."
    elif report.problem == _DIVERGENT_BARRIER:
        cause, other_side = f"divergent barrier: {who(party)} waits here", f"{who(other)} waits at another"
        advice = "Every thread of a block that has not returned must reach the same barrier."
    else:
        cause, other_side = f"deadlock: {who(party)} waits here for its warp", f"{who(other)} waits for something else"
        advice = "Every lane in the mask that has not returned must reach a like operation with the same mask."
    if other_side:
        advice = f"{SourceError(site(other).span, other_side)}\n{advice}"
    return SourceError(site(party).span, cause, advice)
