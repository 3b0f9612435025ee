"""The generated source, compiled as it stands over dual numbers. Nothing here comes from retrograde."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

_HERE = Path(__file__).parent
_MARGIN = 64  # NaNs on each side of an array, so that a stray read shows
DIGITS = {"": 53, "float16": 11, "bfloat16": 8}


class NoTruth(Exception):
    """The kernel is invalid, or at these inputs too near a branch's boundary or too sensitive to judge by."""


class Run(NamedTuple):
    values: dict  # of each floating-point argument, after the launch
    slopes: dict
    closest: float  # how near a branch came to its boundary


def _build(text, output, *flags):
    command = ["g++", "-std=c++17", "-fPIC", "-pipe", "-w", "-I", _HERE, "-x", "c++", "-", "-o", output]
    done = subprocess.run([*command, *flags], input=text, text=True, capture_output=True, check=False)
    if done.returncode:
        raise NoTruth(f"g++ refuses it: {done.stderr[:600]}")


@functools.cache
def _emulator():
    digest = hashlib.sha256(b"".join((_HERE / name).read_bytes() for name in ("emulator.h", "emulator.cpp")))
    folder = Path(os.environ.get("RETROGRADE_CACHE") or Path.home() / ".cache" / "retrograde-fuzz")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"emulator-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        _build('#include "emulator.cpp"', own := f"{path}.{os.getpid()}", "-shared", "-O2")
        os.replace(own, path)
    library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_double
    return library


class Truth:
    def __init__(self, case):
        self.parameters, self.fibres = case.parameters, "_sync" in case.text
        self.digits = DIGITS[case.narrow]
        arguments = ", ".join(
            f"({type})values[{at}]" if "*" in type else f"*({type}*)values[{at}]"
            for at, type in enumerate(self.parameters.values())
        )
        text = f"""#include "emulator.h"
            thread_local real dynamic[{4 * case.shared + 1}];
            {case.text}
            extern "C" void entry(void** values) {{ kernel({arguments}); }}"""
        with tempfile.TemporaryDirectory() as folder:
            code, library = f"{folder}/kernel.o", f"{folder}/kernel.so"
            _build(text, code, "-c")
            subprocess.run(["ld", "-shared", "-Bsymbolic", code, _emulator()._name, "-o", library], check=True)
            self.library = ctypes.CDLL(library)

    def run(self, launch, arguments, direction, *, backwards=False, as_floats=False):
        """`direction` has the slopes of some arguments. The others' are zero."""
        held, duals = [], {}
        for name in self.parameters:
            array = np.atleast_1d(arguments[name])
            if array.dtype.kind == "f":
                duals[name] = np.full((array.size + 2 * _MARGIN, 2), np.nan)[_MARGIN:-_MARGIN]
                duals[name][:, 0], duals[name][:, 1] = array, direction.get(name, 0)
            held.append(duals[name] if name in duals else array.astype(np.int32))
        values = (ctypes.c_void_p * len(held))(*(array.ctypes.data for array in held))
        shape = (ctypes.c_uint * 6)(*launch.grid, *launch.block)
        closest = _emulator().launch(self.library.entry, values, shape, self.fibres, backwards, as_floats, self.digits)
        if closest < 0:
            raise NoTruth("it deadlocks")
        if not all(np.all(np.abs(array) < 1e15) for array in duals.values()):
            raise NoTruth("it is not finite")
        return Run(*({name: array[:, part] for name, array in duals.items()} for part in (0, 1)), closest)
