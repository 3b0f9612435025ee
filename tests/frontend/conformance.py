"""Runs the same probes under nvcc with the real headers, and under retrograde with a stand-in.

A probe is one line of C++. Most are written from the stand-in's own declarations: each macro, constant, type and field,
each function at its own parameters, and each overloaded one at mixed arguments. The rest are in `probes/NAME.cu`, after
the includes, the helpers and a line `// Probes`:

    // @T: float, double        a list: a line that says @T is probed with each, and nvcc must take at least one
    std::max(f, f2)             an expression, of which the type and the value are compared
    type __syncthreads_or(i)    only its type
    { f += 1; return f; }       only what it returns
    // Not compared: a b        names for which no probe is written or asked for, after a comment that says why

Whatever nvcc takes, the stand-in must take too. Without a GPU, the value of what only a device can run is left out.
"""

import itertools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from cuda.pathfinder import find_nvidia_header_directory

import retrograde as rg
from retrograde.frontend.clang import headers
from retrograde.frontend.clang.kinds import RECORDS, Kind
from retrograde.frontend.clang.parsing import settled_parse
from retrograde.frontend.environment import present_environment

STAND_INS = headers.FOLDER
PROBES = Path(__file__).parent / "probes"
THREADS = 64
SLOT = 4  # numbers for each probe

SCALARS = (
    "void, bool, char, signed char, unsigned char, short, unsigned short, int, unsigned, long, unsigned long, "
    "long long, unsigned long long, float, double, long double"
)
# `one` comes from the caller, so that no compiler knows these.
VARIABLES = (
    "double d = 0.7 * one, d2 = 2.6 * one, d3 = 1.3 * one, d4 = 5.1 * one; float f = d, f2 = d2, f3 = d3; "
    "int i = 3 * one, i2 = -7 * one; unsigned u = 5 * one; long l = 2 * one;"
)
MIXTURES = {  # by the number of parameters
    1: ["i", "u", "l", "f", "d"],
    2: ["f, f2", "f, i", "i, f", "f, d", "d, f", "d, i", "i, i2", "f, l", "u, i2"],
    3: ["f, f2, f3", "f, f2, i", "f, d, f", "i, i, i"],
}
ACT_ON_THE_MACHINE = re.compile(r"__shfl|.*_sync$|__sync|__nanosleep|cuda[A-Z]|exit|srand|__rg")
ON_THE_DEVICE_ONLY = re.compile(r"calling a (constexpr )?__device__ function")
APPROXIMATE_IN_16_BITS = re.compile(r"h2?(?:exp|log|sin|cos|tanh|sqrt|rsqrt|rcp)")
PRIVATE = 3  # CX_CXXPrivate
CLASSES = (*RECORDS, Kind.CLASS_TEMPLATE, Kind.PARTIAL_SPECIALIZATION)
NAMED = (
    *(*RECORDS, Kind.ENUM_CONSTANT, Kind.FIELD, Kind.FUNCTION, Kind.VARIABLE, Kind.TYPEDEF, Kind.METHOD, Kind.ALIAS),
    *(Kind.FUNCTION_TEMPLATE, Kind.CLASS_TEMPLATE, Kind.ALIAS_TEMPLATE, Kind.USING),
)


class Probe(NamedTuple):
    code: str
    aspect: str  # "type" or "value"
    family: str  # nvcc must take one probe of each

    def statement(self, at):
        if self.aspect == "type":
            return f"out[{SLOT * at}] = probe::Type<decltype({self.code})>::value;"
        return f"probe::record(out + {SLOT * at}, {f'[&] {self.code}()' if self.code[0] == '{' else self.code});"


def type_and_value(code, family):
    return [Probe(code, "type", family), Probe(code, "value", family)]


class Conformance:
    """The probes of one stand-in."""

    def __init__(self, stand_in):
        self.stand_in = STAND_INS / stand_in
        self.path = (PROBES / stand_in).with_suffix(".cu")
        text = self.path.read_text()
        self.preamble, written = text.split("// Probes\n")
        self.is_for_the_host = "// These run on the host." in text
        self.not_compared = set(" ".join(re.findall(r"// Not compared: (.*)", text)).split())
        self.parse = settled_parse(headers.Sources(self.preamble, str(self.path), [], {}, present_environment()), 900)
        self.declarations = [node for node in self._declarations() if self._is_compared(node.name)]
        self.macros = [macro for macro in self._macros() if self._is_compared(macro[0])]
        self.probes = list(dict.fromkeys([*self._declared_probes(), *_written_probes(written)]))

    def _is_compared(self, name):
        return name.isidentifier() and name not in self.not_compared and not name.startswith(("__rg", "RG_", "_LIBCPP"))

    def _macros(self):
        return re.findall(r"^#define (\w+)(\(?)(.*)", self.stand_in.read_text(), re.MULTILINE)

    def _declarations(self):
        scopes = [self.parse.tree.root]
        files = ["rg_math.h", "math_table.h"] if self.stand_in.name == "rg_math.h" else [self.stand_in.name]
        for scope in scopes:
            for node in scope.children:
                if node.name.startswith("__rg") or node.name == "detail" or node.name in self.not_compared:
                    continue
                if node.kind in (Kind.NAMESPACE, Kind.LINKAGE):
                    scopes.append(node)
                elif node.position.file and Path(self.parse._file(node.position.file).path).name in files:
                    if node.kind in NAMED and node.ask("getCXXAccessSpecifier") != PRIVATE:
                        yield node
                    if node.kind in (*CLASSES, Kind.ENUM):
                        scopes.append(node)

    def _declared_probes(self):
        for name, takes_arguments, body in self.macros:
            if not takes_arguments and body and not re.search(rf"\b{name}\b", self.preamble):
                yield from type_and_value(name, name)
        for node in self.declarations:
            name, is_member = node.qualified_name, node.parent.kind in CLASSES
            if node.kind == Kind.ENUM_CONSTANT:
                yield Probe(name, "value", node.name)
            elif node.kind == Kind.FIELD and node.parent.kind in RECORDS:
                yield Probe(name, "type", node.name)
                yield Probe(f"offsetof({node.parent.type}, {node.name})", "value", node.name)
            elif node.kind in (*RECORDS, Kind.TYPEDEF, Kind.ALIAS) and not is_member and not node.template:
                yield Probe(f"{{ return probe::Type<{name}>::value; }}", "value", node.name)
            elif node.kind == Kind.FUNCTION and not is_member:
                yield from _call_probes(node)

    def unprobed(self, accepted):
        """The stand-in's names that nothing which nvcc took has used."""
        text = re.sub(r"//.*", "", self.preamble) + " ".join(probe.code for probe in accepted)
        names = {node.name for node in self.declarations} | {macro[0] for macro in self.macros}
        return sorted(names - set(re.findall(r"\w+", text)))

    def source(self, probes, as_kernel):
        """Probe `n` is on line `n + 1` of the file "probes"."""
        start = f"out += {SLOT * len(probes)} * threadIdx.x;" if as_kernel else ""
        statements = "\n".join(probe.statement(at) for at, probe in enumerate(probes))
        return (
            f'{self.preamble}#define SCALARS {SCALARS}\n#include "record.h"\n'
            f"{'__global__' if as_kernel else ''} void probes(double* out, double one) {{ {start} {VARIABLES}\n"
            f'#line 1 "probes"\n{statements}\n}}\n'
        )

    def under_nvcc(self, folder, on_gpu):
        """The probes that nvcc takes, their numbers for each thread, and its error for each of the others."""
        probes, rejected = self.probes, {}
        while errors := _build(folder, self.source(probes, on_gpu) + _main(SLOT * len(probes), on_gpu), on_gpu):
            rejected |= {probes[line - 1]: message for line, message in errors.items()}
            probes = [probe for probe in probes if probe not in rejected]
        subprocess.run([folder / "real"], cwd=folder, check=True, capture_output=True)
        return probes, np.fromfile(folder / "numbers").reshape(-1, len(probes), SLOT), rejected

    def under_retrograde(self, probes, on_gpu):
        function = rg.compile(self.source(probes, not self.is_for_the_host), include_dirs=[PROBES]).probes
        threads = THREADS if on_gpu else 1
        out = torch.zeros(threads, len(probes), SLOT, dtype=torch.float64, device="cuda" if on_gpu else "cpu")
        if self.is_for_the_host:
            function(out.numpy(), 1.0)
        else:
            function.launch(1, threads, out, 1.0)
        return out.cpu().numpy()


def _call_probes(function):
    name, types = function.qualified_name, [parameter.type.referent.plain for parameter in function.arguments]
    yield Probe(f"{name}({', '.join(f'probe::any<{type}>()' for type in types)})", "type", function.name)
    if ACT_ON_THE_MACHINE.match(function.name):
        return
    if types and not any(type.is_pointer or type.size > 16 for type in types):
        samples = (f"probe::sample<{type}>({x})" for type, x in zip(types, ("d", "d2", "d3", "d4"), strict=False))
        yield from type_and_value(f"{name}({', '.join(samples)})", function.name)
    if "double" in map(str, types) and not name.startswith(("__", "make_")):
        for space, arguments in itertools.product(("", "std::"), MIXTURES.get(len(types), ())):
            yield Probe(f"{space}{name}({arguments})", "type", function.name)


def _written_probes(text):
    lists = {name: re.split(r", (?![^()]*\))", items) for name, items in re.findall(r"// @(\w+): (.*)", text)}
    for line in re.findall(r"^(?!//).+", text, re.MULTILINE):
        for code in _expanded(line, lists):
            if code.startswith("type "):
                yield Probe(code.removeprefix("type "), "type", line)
            elif code.startswith("{"):
                yield Probe(code, "value", line)
            else:
                yield from type_and_value(code, line)


def _expanded(line, lists):
    """A second @ ends a list's name within a word."""
    if not (used := re.search(r"@(\w+)", line)):
        return [line]
    lines = (re.sub(rf"{used[0]}\b@?", item, line) for item in lists[used[1]])
    return [code for line in lines for code in _expanded(line, lists)]


def _main(count, on_gpu):
    if on_gpu:
        count *= THREADS
        run = (
            f"cudaMallocManaged(&out, 8 * {count}); cudaMemset(out, 0, 8 * {count}); probes<<<1, {THREADS}>>>(out, 1);"
        )
        run += "if (cudaGetLastError() || cudaDeviceSynchronize()) return 1;"
    else:
        run = f"probes(out = new double[{count}](), 1);"
    return (
        '#line 1 "main"\n#include <cstdio>\n'
        f'int main() {{ double* out; {run} fwrite(out, 8, {count}, fopen("numbers", "wb")); }}'
    )


def _build(folder, source, on_gpu):
    """nvcc's first error for each line of the probes that has one."""
    (folder / "real.cu").write_text(source)
    of_torch = Path(torch.__file__).parent / "include"
    command = ["nvcc", "-std=c++17", "-w", "--expt-relaxed-constexpr", "-Xcudafe=--error_limit=100000"]
    command += [
        "-arch=native" if on_gpu else "-gencode=arch=compute_90,code=compute_90",
        f"-I{PROBES}",
        f"-I{of_torch}",
    ]
    command += [f"-I{of_torch}/torch/csrc/api/include", f"-Xcompiler=-idirafter,{curand_folder() or folder}"]
    done = subprocess.run([*command, "real.cu", "-o", "real"], cwd=folder, capture_output=True, text=True)
    errors = {}
    for report in re.split(r"\n(?=\S+\(\d+\): error)", done.stderr):
        if place := re.search(r"^probes\((\d+)\): error|at line (\d+) of probes", report):
            errors.setdefault(int(place[1] or place[2]), report.partition("\n")[0])
    assert errors or done.returncode == 0, done.stderr
    return errors


def curand_folder():
    return find_nvidia_header_directory("curand")


def type_name(code):
    """Reads the digits that record.h writes."""
    digits = re.fullmatch(r"(\d+)(...)(.)(.)(..)", f"{int(code):08}")
    size, alignment, reference, pointer, scalar = map(int, digits.groups())
    base = f"a class of {size} bytes aligned to {alignment}" if size else [*SCALARS.split(", "), "", "other"][scalar]
    return base + "*" * pointer + ("", "&", " const&")[reference]


def differences(probes, real, ours):
    for at, probe in enumerate(probes):
        want, got = real[:, at], ours[:, at]
        agrees = np.isclose(got, want, rtol=0, atol=_tolerance(probe, want), equal_nan=True).all(axis=1)
        thread = np.argmin(agrees)
        if probe.aspect == "type" and not agrees.all():
            yield f"{probe.code} is {type_name(want[0, 0])}, not {type_name(got[0, 0])}"
        elif not agrees.all():
            yield f"{probe.code} gives {want[thread].tolist()}, not {got[thread].tolist()}, in thread {thread}"


def _tolerance(probe, want):
    """A few roundings for what an expression computes in floats. All else must be equal."""
    want = want[np.isfinite(want)]
    if probe.code[0] == "{" or not re.search(r"\b[df]\d?\b", probe.code) or np.all(want == np.rint(want)):
        return 0
    if APPROXIMATE_IN_16_BITS.match(probe.code):
        return 2.0**-7 * np.abs(want).max()
    return 8 * np.finfo(np.float32 if np.all(want == np.float32(want)) else np.float64).eps * np.abs(want).max()
