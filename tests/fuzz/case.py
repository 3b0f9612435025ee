"""A kernel and its launches, as plain data."""

import functools
import re
from typing import NamedTuple

from fuzz.contests import atomics
from fuzz.marks import unmarked

_NARROW = {
    "": "",
    "float16": "#include <cuda_fp16.h>\ntypedef __half narrow;\n",
    "bfloat16": "#include <cuda_bf16.h>\ntypedef __nv_bfloat16 narrow;\n",
}


class Launch(NamedTuple):
    grid: tuple
    block: tuple
    numbers: dict  # each integer's value, and each array's length in scalars


class Case(NamedTuple):
    seed: int  # of the data
    real: str  # "double" or "float"
    helpers: str
    body: str
    declared: dict  # the C++ type of each parameter that the body may use
    unnamed: tuple  # floating-point parameters that are left out of the gradient
    launches: tuple
    shared: int = 0  # scalars of dynamic shared memory
    narrow: str = ""  # "float16" or "bfloat16", if it uses one

    @property
    def parameters(self):
        return {name: type for name, type in self.declared.items() if name in _words(self.body)}

    @property
    def names(self):
        return [name for name, type in self.parameters.items() if holds_reals(type) and name not in self.unnamed]

    @property
    def leaves_an_order_to_chance(self):
        """Even with `deterministic`: threads that cooperate store one value to one place in an argument."""
        return "same" in self.body and "_sync" in self.body

    @property
    def text(self):
        """The source, but for the meanings of `real`, `narrow`, `steeper` and the atomic extrema."""
        parameters = ", ".join(f"{type} {name}" for name, type in self.parameters.items())
        return indented(unmarked(f"{self.helpers}\n__global__ void kernel({parameters}) {{\n{self.body}\n}}"))

    @property
    def source(self):
        steeper = "__device__ real steeper(real x) { return x; }\n" * ("steeper" in self.helpers)
        extrema = atomics(self.real, self.seed) * ("take_" in self.body)
        return f"typedef {self.real} real;\n{_NARROW[self.narrow]}{steeper}{extrema}{self.text}"


@functools.lru_cache(4)
def _words(text):
    return frozenset(re.findall(r"\w+", text))


def holds_reals(type):
    return "real" in type or "Pair" in type or "narrow" in type


def indented(text):
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
