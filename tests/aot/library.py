"""Builds emitted headers into a shared library, and calls their `execute_kernel` with NumPy arrays."""

import ctypes
import re
import subprocess
from typing import NamedTuple

import numpy as np

from retrograde.cli import main

_DRIVER = """
#define API extern "C" __attribute__((visibility("default")))

struct Any {
  void* address;
  long long bytes;
  template <class Element> operator rg::Array<Element>() const {
    return bytes < 0 ? rg::Array<Element>((Element*)address) : rg::sized((Element*)address, bytes / sizeof(Element));
  }
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  operator Number() const { return std::is_integral_v<Number> ? Number(bytes) : Number(*(double*)address); }
};

template <class Call> const char* caught(Call call) {
  static char message[1000];
  try {
    return call();
  } catch (const rg::Error& error) {
    snprintf(message, sizeof message, "!%s", error.what());
    return message;
  }
}

API void* allocate(size_t bytes) { void* address = nullptr; cudaMalloc(&address, bytes); return address; }
API void release(void* address) { cudaFree(address); }
API int copy(void* target, void* source, size_t bytes) { return cudaMemcpy(target, source, bytes, cudaMemcpyDefault); }
"""
_HALVES = "struct __half { short bits; };\nstruct __nv_bfloat16 { short bits; };\n"
_ENTRY = """
API const char* {name}_call(unsigned* n, Any* a) {{
  const dim3 grid(n[0], n[1], n[2]), block(n[3], n[4], n[5]);
  return caught([&] {{ return {name}::execute_kernel(grid, block, n[6], nullptr, {arguments}); }});
}}
"""


class Refused(Exception):
    """An `rg::Error`."""


class Pointer(NamedTuple):
    address: int
    like: np.ndarray
    sized: bool = False


class _Any(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("bytes", ctypes.c_longlong))


class Library:
    """`gradients` has the arguments of `retrograde emit` for each namespace."""

    def __init__(self, nvcc, folder, gradients):
        includes, entries = [], []
        for name, arguments in gradients.items():
            header = folder / f"{name}.cuh"
            assert main(["emit", *map(str, arguments), f"--namespace={name}", f"-o{header}"]) == 0
            call = re.search(r"execute_kernel\(grid, block,([^)]*)", header.read_text())[1]
            includes.append(f'#include "{header.name}"\n')
            entries.append(_ENTRY.format(name=name, arguments=", ".join(f"a[{i}]" for i in range(call.count(",") + 1))))
        (folder / "driver.cu").write_text("".join([*includes, _HALVES, _DRIVER, *entries]))
        subprocess.run([*nvcc, "-shared", "-Xcompiler=-fPIC", "driver.cu", "-o", "driver.so"], cwd=folder, check=True)
        self.native = ctypes.CDLL(str(folder / "driver.so"))
        self.native.allocate.restype = ctypes.c_void_p
        self.allocations = []

    def put(self, *arrays, sized=False):
        """The arrays, back to back in one allocation."""
        address = self.native.allocate(ctypes.c_size_t(sum(array.nbytes for array in arrays)))
        self.allocations.append(address)
        pointers = []
        for array in map(np.ascontiguousarray, arrays):
            self._copy(address, array.ctypes.data, array.nbytes)
            pointers.append(Pointer(address, array, sized))
            address += array.nbytes
        return pointers

    def get(self, pointer):
        array = np.empty_like(pointer.like)
        self._copy(array.ctypes.data, pointer.address, array.nbytes)
        return array

    def _copy(self, target, source, size):
        assert self.native.copy(ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(size)) == 0

    def execute(self, name, grid, block, *arguments, shared_mem=0):
        """Gives the name of the variant that ran."""
        shape = [*(*np.ravel(grid), 1, 1)[:3], *(*np.ravel(block), 1, 1)[:3], shared_mem]
        reals = [ctypes.c_double(value) if isinstance(value, float) else None for value in arguments]
        packed = (_Any * len(arguments))()
        for slot, value, real in zip(packed, arguments, reals, strict=True):
            if isinstance(value, Pointer):
                slot.address, slot.bytes = value.address, value.like.nbytes if value.sized else -1
            else:
                slot.address = None if real is None else ctypes.addressof(real)
                slot.bytes = value if isinstance(value, int) else -1
        function = self.native[f"{name}_call"]
        function.restype = ctypes.c_char_p
        answer = function((ctypes.c_uint * 7)(*shape), packed).decode()
        if answer.startswith("!"):
            raise Refused(answer[1:])
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for address in self.allocations:
            self.native.release(ctypes.c_void_p(address))
