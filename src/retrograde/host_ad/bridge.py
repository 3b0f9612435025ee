"""The layouts and the entry points of csrc/host_ad/bridge.cpp."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_bool, c_char, c_char_p, c_double, c_int, c_int64, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from retrograde.errors import SourceError
from retrograde.host_ad.code import HostCode
from retrograde.runtime.cpu.cxx import load_library

HOST, DEVICE, BOTH = range(3)  # Space
WITHIN_DEVICE, TO_DEVICE, TO_HOST = range(3)  # Direction
FAR = 1 << 60

_FLAGS = ("-fexceptions", "-frtti", "-Wno-frame-larger-than")

Serve = ctypes.CFUNCTYPE(None, c_int, c_uint64, c_uint64, c_uint64, c_uint64)


class BridgeInput(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("value", c_uint64), ("size", c_int64), ("adjoint", c_uint64), ("gradient", c_double)),
        *((flag, c_bool) for flag in ("is_pointer", "named", "read_only", "may_free")),
        *(("space", c_ubyte), ("floats", c_ubyte), ("has_integers", c_bool), ("written", c_bool)),
    )


class BridgeOperand(ctypes.Structure):
    _fields_ = (("value", c_uint64), ("id", c_uint), ("reach", c_int64 * 2))


class Argument(ctypes.Structure):
    _fields_ = (
        *(("value", c_uint64), ("size", c_int64), ("adjoint", c_uint64)),
        *((flag, c_bool) for flag in ("named", "read", "reaches_back")),
        ("holds", c_ubyte),
    )


class BridgeOptions(ctypes.Structure):
    _fields_ = (("limit", c_int64), ("available", c_int64), ("processors", c_int), ("is_repeat", c_bool))


class Outcome(ctypes.Structure):
    _fields_ = (("most_kept", c_int64), ("repeated", c_int64), ("site", c_int), ("cause", c_char * 1024))


@functools.cache
def runner() -> Any:
    library = load_library("the run of host functions", '#include "host_ad/bridge.cpp"', ("-O1", *_FLAGS))
    for function, result, parameters in (
        (library.rg_open, c_void_p, (Serve, c_void_p, c_void_p)),
        (library.rg_close, None, (c_void_p,)),
        (library.rg_record, c_bool, (c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int)),
        (library.rg_reverse, c_bool, (c_void_p, c_void_p, c_void_p)),
    ):
        function.restype, function.argtypes = result, parameters
    return library


def load_function(name: str, code: HostCode) -> int:
    """The address of the printed function. Its library stays loaded."""
    text = (
        f'#include "host_ad/program.h"\nnamespace rg::host_ad::printed {{\n{code.text}}}\n'
        'extern "C" __attribute__((visibility("default"))) const rg::host_ad::Function rg_function = '
        "rg::host_ad::printed::record;\n"
    )
    return c_uint64.in_dll(load_library(name, text, ("-O1", *_FLAGS)), "rg_function").value


def require_linked(code: HostCode) -> None:
    process = ctypes.CDLL(None)
    for symbol, (span, name, advice) in code.linked:
        if not hasattr(process, symbol):
            raise SourceError(
                span,
                f"'{name}' is declared but has no body here, and no library that is loaded has it",
                "Include its definition, or first load its library with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)."
                f" A call into a library needs a derivative if a named output depends on it.\n{advice}".rstrip(),
            )
