"""What the parser sees in place of the CUDA toolkit's, PyTorch's and the C library's headers."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from retrograde.errors import Error
from retrograde.frontend.clang.depth import is_deep
from retrograde.frontend.clang.expansion import without_comments
from retrograde.frontend.clang.libclang import native_folder
from retrograde.frontend.environment import Environment, Findings, Lookup
from retrograde.frontend.lower.xorwow import jump_table
from retrograde.frontend.source_file import read_source

FOLDER = Path(__file__).parents[1] / "stubs"
TOOLKIT, STANDARD = FOLDER / "toolkit", FOLDER / "standard"  # these exist only in the parser's memory
FIRST = STANDARD / "rg_first.h"  # it includes the prelude, and what the sources use without including it

# Our header, and the names that it stands in for. The first match counts.
_TOOLKIT_HEADERS = {
    "rg_half.h": "cuda_fp16.h* cuda_bf16.h*",
    "rg_fp8.h": "cuda_fp8.h*",
    "rg_optional.h": "cuda/std/optional",
    "rg_span.h": "cuda/std/span",
    "rg_atomic.h": "cuda/atomic cuda/std/atomic",
    "rg_barrier.h": "cuda/barrier cuda/pipeline",
    "rg_complex.h": "cuda/std/complex thrust/complex.h cuComplex.h",
    "rg_groups.h": "cooperative_groups.h cooperative_groups/*",
    "rg_pipeline.h": "cuda_pipeline.h cuda_pipeline_primitives.h",
    "rg_mma.h": "mma.h",
    "libraries/cub_device.h": "cub/cub.cuh cub/device/*",
    "rg_cub.h": "cub/*",
    "libraries/cublas.h": "cublas_v2.h cublas_api.h",
    "rg_curand.h": "curand_kernel.h curand_philox4x32_x.h curand_normal.h curand_uniform.h",
    "rg_torch.h": "torch/* ATen/* c10/* THC/* pybind11/*",
    "rg_constants.h": "math_constants.h",
    "rg_std.h": "cuda/std/* cuda/functional thrust/version.h",
    "libraries/thrust.h": "thrust/* clad/*/Thrust*",
    "rg_clad.h": "clad/*",
    "prelude.h": "cuda.h cuda_runtime.h cuda_runtime_api.h cuda_profiler_api.h cuda_device_runtime_api.h "
    "device_launch_parameters.h device_functions.h device_atomic_functions.h device_double_functions.h device_types.h "
    "vector_types.h vector_functions.h* driver_types.h builtin_types.h host_defines.h math_functions.h "
    "sm_??_*.h cublas.h cublas[LX]t.h cudnn.h cudnn_v*.h cufft.h cufftXt.h cufftw.h "
    "cusparse.h cusparse_v2.h cusparseLt.h cusolver[A-Z]*.h cusolver_common.h curand.h nvtx3/* nvToolsExt*.h",
}
# A stand-in hides a file in `include_dirs` only if that is the library's own, as a header in the same folder shows.
_LANDMARKS = {
    "cub/*": "cub/cub.cuh",
    "thrust/*": "thrust/version.h",
    "cuda/*": "cuda/std/version",
    "torch/*": "torch/library.h torch/torch.h torch/extension.h",
    "ATen/* c10/* THC/*": "ATen/ATen.h",
    "pybind11/*": "pybind11/pybind11.h",
    "clad/*": "clad/Differentiator/Differentiator.h",
    "cublas*": "cublas_v2.h",
    "cudnn*": "cudnn_version.h",
    "cufft*": "cufftXt.h",
    "cusparse*": "cusparse_v2.h cusparseLt.h",
    "cusolver*": "cusolverDn.h",
    "curand*": "curand_kernel.h",
    "nvtx3/* nvToolsExt*": "nvtx3/nvToolsExt.h nvToolsExt.h",
    "*": "cuda_runtime.h cuda_runtime_api.h cuda_fp16.h cuda_bf16.h cooperative_groups.h",
}
# PyTorch's device helpers are read from its own headers, if there are any, after the stand-in for the rest of it.
_READ_FROM_TORCH = (
    "ATen/*.cuh ATen/native/* ATen/cuda/PhiloxCudaState.h ATen/NumericUtils.h ATen/detail/FunctionTraits.h "
    "ATen/jiterator_macros.h ATen/jit_macros.h c10/util/MathConstants.h c10/util/TypeSafeSignMath.h "
    "c10/util/Load.h"
)
_BROUGHT_IN_BY = dict.fromkeys(["c10/core/DynamicCast.h", "c10/util/TypeCast.h"], "c10/util/Load.h")
_IN_THE_TORCH_STAND_IN = "ATen/cuda/Atomic.cuh ATen/cuda/cub*"
# The parser lacks these, but they set no macro that a kernel's meaning is likely to turn on.
_NOT_MISSED = (
    "sys/* GL/* GLFW/* arpa/* netinet/* windows.h io.h direct.h process.h conio.h intrin.h *mmintrin.h x86intrin.h "
    "pthread.h semaphore.h signal.h dirent.h dlfcn.h getopt.h libgen.h strings.h execinfo.h locale.h setjmp.h mpi.h "
    "Python.h nccl.h nvml.h nvrtc.h cuda/* cuda_fp[46].h cuda_gl_interop.h"
)
# What stands in for the standard headers that are slow to parse. The prelude has what device code can use of the first.
_STANDARD_HEADERS = {
    (): "assert.h cassert math.h cmath stdio.h cstdio stdlib.h cstdlib string.h cstring stdint.h cstdint cstddef "
    "cfloat climits ctype.h cctype errno.h cerrno unistd.h memory.h malloc.h inttypes.h cinttypes "
    "sys/types.h sys/stat.h fcntl.h omp.h wchar.h",
    (
        "rg_host.h",
    ): "algorithm numeric iosfwd iostream istream ostream fstream sstream iomanip string string_view vector map "
    "set unordered_map unordered_set list deque queue stack memory random thread mutex atomic stdexcept exception "
    "filesystem regex future condition_variable iterator typeinfo bitset locale valarray cwchar",
    ("rg_host.h", "rg_std.h"): "functional",
    ("rg_host.h", "rg_chrono.h"): "chrono",
    ("rg_clocks.h",): "time.h ctime sys/time.h",
    ("rg_complex.h",): "complex",
}
# Files often rely on another header to bring these in. A pattern that starts with a literal is quick to search for.
_NAMED = {
    "rg_containers.h": (r"::(?:array|tuple|tie|make_tuple|pair|make_pair|swap|initializer_list|\w*_sequence)\b",),
    "rg_long_double.h": (
        r"\b(?:a?(?:sin|cos|tan)h?|atan2|exp|log|sqrt|cbrt|pow|fabs|hypot|erf|fmod|floor|ceil)\w{0,2}l\(",
    ),
    "rg_half.h": ("__half", "__nv_bfloat16"),
    "rg_std.h": (r"std::(?:numeric_limits|is_|enable_if|conditional|integral_const|remove_|decay|move|forward|plus)",),
    "initializer_list": (r"for\s*\([^;()]*:\s*\{",),
}
_INCLUDE = re.compile(r'include(?:_next)?[ \t]*(?:\([ \t]*)?([<"])([^>"\n]+)[>"]')  # `__has_include` too
_COMPUTED_INCLUDE = r"include(?:[ \t]+|[ \t]*\([ \t]*)[A-Z_]"
_MACRO_FOR_A_HEADER = re.compile(r'define[ \t]+\w+[ \t]+([<"])([^>"\n]+)[>"]')
_DEFINED = re.compile(r"#[ \t]*define[ \t]+(\w+)")
_SPACED_LAUNCH = re.compile(r"<<[ \t]+<(?=[^;]*?>>[ \t]*>)|>>[ \t]+>(?=\s*\()")
_SPECIAL_REGISTER = re.compile(r'("mov\.\w+\s+%\d+\s*,\s*%)(?=[a-z])')

_HALF_A_CHARACTER = re.compile(r"(//(?=.*\ufffd).*[^\0-\x7f])\\$", re.MULTILINE)


def _for_clang(text: str) -> str:
    """Mend what nvcc takes and clang does not: the `<< <` that editors make, and PTX's `%laneid` with one `%`."""
    if "\ufffd" in text:  # a comment's last byte in a two-byte code page, which must not take the next line in
        text = _HALF_A_CHARACTER.sub(r"\1", text)
    if re.search(r"<<[ \t]+<", text):
        text = _SPACED_LAUNCH.sub(lambda match: (match[0][0] * 3).ljust(len(match[0])), text)
    return _SPECIAL_REGISTER.sub(r"\1%", text)


class Sources:
    """The text of a file and of the user's headers, decoded, and a stand-in for each other header that they name."""

    def __init__(
        self, text: str, path: str, include_dirs: Sequence[str], defines: Mapping[str, str], environment: Environment
    ) -> None:
        self.path, self.defines, self.environment = path, dict(defines), environment
        self.include_dirs = [*include_dirs, *environment.include_dirs]
        self.texts = {path: _for_clang(text)}
        self.findings: Findings = {}
        self.library_headers: set[str] = set()  # the names that no file of the user's answers
        self.reads_torch = True
        self.torch_markers: dict[str, str] = {}  # for each of PyTorch's own headers, the name that is declared after it
        self.redirections: dict[str, str] = {}  # the text at each place that only Windows would find
        self.asked_nvcc = False
        self.stand_ins = {
            str(STANDARD / name): _including(ours)
            for ours, names in _STANDARD_HEADERS.items()
            for name in names.split()
        }
        self._followed: set[str] = set()
        self._follow_includes()

    def _follow_includes(self) -> None:
        """Reads ahead of the parser, whatever `#if` says. What the text does not show, the parser reports."""
        while pending := [path for path in self.texts if path not in self._followed]:
            self._followed.update(pending)
            for path in pending:
                names = _INCLUDE.findall(self.texts[path])
                if re.search(_COMPUTED_INCLUDE, self.texts[path]):
                    texts = [*self.texts.values(), *(f"define _ {value}" for value in self.defines.values())]
                    names += [found for text in texts for found in _MACRO_FOR_A_HEADER.findall(text)]
                for bracket, name in names:
                    self._look_for(name, path if bracket == '"' else None)
        if self.mention("curand") and str(STANDARD / "rg_xorwow_jumps.h") not in self.stand_ins:
            self.stand_ins[str(STANDARD / "rg_xorwow_jumps.h")] = jump_table()
        self.is_deep = is_deep(self.texts, self.defines)
        self.implied = [header for header, patterns in _NAMED.items() if self.mention(*patterns)]
        if self.mention("ValueAndPushforward") and not self.mention(r"struct\s+ValueAndPushforward"):
            self.implied.append("rg_clad.h")

    def shielded(self, settled: Mapping[str, str | None]) -> dict[str, str]:
        """The stand-ins and FIRST, each with those of the user's macros set aside that would spoil our headers.

        FIRST ends by giving the `settled` macros these definitions, or none, and no stand-in changes them.
        """
        macros = {name.partition("(")[0] for name in self.defines}
        macros.update(name for text in self.texts.values() for name in _DEFINED.findall(text))
        clashing = sorted(macros & _our_names()) if macros else []
        first = _including([str(FOLDER / "prelude.h"), *self.implied])
        if settled:
            first += _including(["version"])  # libc++ notes its compiler once, and must see clang then
        texts = {path: text and _restoring(text, [*clashing, *settled]) for path, text in self.stand_ins.items()}
        texts[str(FIRST)] = _restoring(first, clashing)
        for name, definition in settled.items():
            texts[str(FIRST)] += f"#undef {name}\n" + ("" if definition is None else f"#define {name}{definition}\n")
        return texts

    def mention(self, *patterns: str) -> bool:
        return any(re.search(pattern, text) for pattern in patterns for text in self.texts.values())

    def code_with(self, pattern: str) -> list[str]:
        """The texts and the options' macros that have `pattern` outside a comment, without their comments."""
        texts = (text for text in (*self.texts.values(), *self.defines.values()) if re.search(pattern, text))
        return [code for text in texts if re.search(pattern, code := without_comments(text))]

    def note_opened(self, opened: Iterable[tuple[str, str]]) -> None:
        """The parser has read these files of the user's, each for its includer."""
        known = {os.path.realpath(os.path.join(self.environment.folder, path)) for path in self.texts}
        for header, includer in opened:
            if os.path.realpath(header) in known:
                continue
            for folder in self._folders(includer, with_system=True):
                if header.startswith(start := os.path.join(folder or self.environment.folder, "")):
                    self._look_for(header.removeprefix(start), includer)
            self._take(Lookup(*os.path.split(header)))
        self._follow_includes()

    def note_missing(self, name: str, includer: str) -> None:
        """The parser has not found this. A macro may have hidden its name from us, or it was typed on Windows."""
        size = self.size
        self._look_for(name, includer)
        if self.size == size:
            self._look_as_on_windows(name, includer)
        if self.size == size and (known := self._known_in_any_case(name)):
            self.redirections[str(TOOLKIT / name)] = _including([known])
            self._look_for(known, None)
        self._follow_includes()

    def _look_as_on_windows(self, name: str, includer: str) -> None:
        for folder in self._folders(includer, with_system=True):
            lookup = Lookup(folder, name, as_on_windows=True)
            if lookup.find(self.environment) and _is_of_a_library(self._known_in_any_case(name) or name, folder):
                return
            if header := self._take(lookup):
                self.redirections[lookup.place(self.environment)] = f'#include "{header}"\n'
                return

    @property
    def size(self) -> int:
        """Grows whenever the parser would see something new."""
        return len(self.texts) + len(self.stand_ins) + len(self.redirections) + (not self.reads_torch)

    def _folders(self, includer: str | None, with_system: bool) -> list[str]:
        own = [] if includer is None else [os.path.dirname(includer)]
        return [*own, *self.include_dirs, *(self.environment.system_dirs if with_system else ())]

    def _look_for(self, name: str, includer: str | None) -> None:
        """`includer` is given for a name in quotes."""
        if includer is not None and self._take(Lookup(os.path.dirname(includer), name)):
            return
        for folder in self._folders(None, with_system=not self._is_standard(name)):
            lookup = Lookup(folder, name)
            if lookup.find(self.environment) and _is_of_a_library(name, folder):
                break
            if self._take(lookup):
                return
        self.library_headers.add(name)
        if ours := _stand_in_for(name):
            self.stand_ins[str(TOOLKIT / name)] = f'#include "{FOLDER / ours}"\n'
            if real := self._from_torch(_BROUGHT_IN_BY.get(name, name)):
                marker = self.torch_markers.setdefault(real, f"__rg_after_header_{len(self.torch_markers)}")
                self.stand_ins[str(TOOLKIT / name)] += f'#include "{real}"\nstruct {marker};\n'

    def do_without_torch(self) -> None:
        """One of its headers needs more than the stand-in has, and has spoilt the parse of what follows it."""
        self.reads_torch, self.torch_markers = False, {}
        for name in sorted(self.library_headers):
            self._look_for(name, None)

    def _from_torch(self, name: str) -> str | None:
        """All come from one folder: the user's, or else the installed PyTorch's."""
        if not self.reads_torch or not _matches(name, _READ_FROM_TORCH) or _matches(name, _IN_THE_TORCH_STAND_IN):
            return None
        folders = [*self._folders(None, with_system=True), *_installed_torch()]
        folder = next((folder for folder in folders if _is_of_a_library(name, folder)), None)
        return self._take(Lookup(folder, name)) if folder else None

    def _take(self, lookup: Lookup) -> str | None:
        """Reads the header that is there, if one is."""
        if lookup not in self.findings:
            self.findings[lookup] = lookup.identify(self.environment)
        header = lookup.find(self.environment)
        if header and header not in self.texts:
            try:
                self.texts[header] = _for_clang(read_source(header))
            except Error as error:
                self.texts[header] = f"#error {error}"  # which counts only if the parser comes to it
        return header

    def knows(self, name: str) -> bool:
        """Whether the parser has a header of this name."""
        return bool(_stand_in_for(name)) or self._is_standard(name)

    def _is_standard(self, name: str) -> bool:
        built_in = (native_folder() / folder / name for folder in ("libcxx", "resource/include"))
        return not os.path.isabs(name) and (
            str(STANDARD / name) in self.stand_ins or any(map(os.path.isfile, built_in))
        )

    def _known_in_any_case(self, name: str) -> str | None:
        plain = name.replace("\\", "/")
        spellings = plain, plain.lower(), plain.lower().replace("aten/", "ATen/").replace("cucomplex", "cuComplex")
        return next((one for one in spellings if one != name and self.knows(one)), None)


def _installed_torch() -> list[str]:
    found = importlib.util.find_spec("torch")
    return [os.path.join(folder, "include") for folder in (found and found.submodule_search_locations) or ()]


def _including(headers: Iterable[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def _restoring(text: str, macros: Sequence[str]) -> str:
    before = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in macros)
    after = "".join(f'#pragma pop_macro("{name}")\n' for name in macros)
    return f"{before}{text}\n{after}"


def may_matter(missing: str, in_brackets: bool) -> bool:
    return not (in_brackets and (_matches(missing, _NOT_MISSED) or _matches(missing.lower(), _NOT_MISSED)))


def _is_of_a_library(name: str, folder: str) -> bool:
    landmarks = next(found for patterns, found in _LANDMARKS.items() if _matches(name, patterns))
    return bool(_stand_in_for(name)) and any(os.path.isfile(os.path.join(folder, one)) for one in landmarks.split())


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


@functools.cache
def _our_names() -> frozenset[str]:
    """The words in our headers, except the macros that they define or test."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in (*FOLDER.glob("*.h"), *FOLDER.glob("libraries/*.h")))
    tested = " ".join(re.findall(r"#\s*(?:if|elif)\w*(.*)", text))
    return frozenset(re.findall(r"\w+", text)) - {*_DEFINED.findall(text), *re.findall(r"\w+", tested)}


def _stand_in_for(name: str) -> str | None:
    return next((ours for ours, patterns in _TOOLKIT_HEADERS.items() if _matches(name, patterns)), None)
