"""What the parser sees in place of the CUDA toolkit's, PyTorch's and the C library's headers."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from retrograde.errors import Error
from retrograde.frontend.depth import is_deep
from retrograde.frontend.xorwow import jump_table
from retrograde.source_file import read_source

FOLDER = Path(__file__).parent / "include"
TOOLKIT, STANDARD = FOLDER / "toolkit", FOLDER / "standard"  # these exist only in the parser's memory
FIRST = STANDARD / "rg_first.h"  # it includes the prelude, and what the sources use without including it

# Our header, and the names that it stands in for. The first match counts. These hide any real ones in `include_dirs`.
_TOOLKIT_HEADERS = {
    "rg_half.h": "cuda_fp16.h* cuda_bf16.h*",
    "rg_complex.h": "cuda/std/complex thrust/complex.h cuComplex.h",
    "rg_groups.h": "cooperative_groups.h cooperative_groups/*",
    "rg_cub.h": "cub/*",
    "rg_curand.h": "curand_kernel.h curand_philox4x32_x.h curand_normal.h curand_uniform.h",
    "rg_torch.h": "torch/* ATen/* c10/* THC/* pybind11/*",
    "rg_constants.h": "math_constants.h",
    "rg_std.h": "cuda/std/* cuda/functional thrust/*",
    "rg_clad.h": "clad/*",
    "prelude.h": "cuda.h cuda_runtime.h cuda_runtime_api.h cuda_profiler_api.h cuda_device_runtime_api.h "
    "device_*.h vector_types.h vector_functions.h* driver_types.h builtin_types.h host_defines.h math_functions.h "
    "sm_??_*.h cublas*.h cudnn*.h cufft*.h cusparse*.h cusolver*.h curand.h nvtx3/* nvToolsExt*.h",
}
# The prelude has what device code can use of these. The rest is for the host, and slow to parse.
_IN_THE_PRELUDE = (
    "assert.h cassert math.h cmath stdio.h cstdio stdlib.h cstdlib string.h cstring stdint.h cstdint cstddef cfloat "
    "climits ctype.h cctype errno.h cerrno unistd.h memory.h malloc.h inttypes.h cinttypes "
    "sys/types.h sys/stat.h fcntl.h omp.h wchar.h"
)
_FOR_THE_HOST = (
    "algorithm numeric iostream istream ostream fstream sstream iomanip string string_view vector map set "
    "unordered_map unordered_set list deque queue stack memory random thread mutex atomic stdexcept exception "
    "filesystem regex future condition_variable iterator typeinfo bitset locale valarray cwchar"
)
# Files often rely on another header to bring these in. A pattern that starts with a literal is quick to search for.
_NAMED = {
    "rg_containers.h": (r"::(?:array|tuple|tie|make_tuple|pair|make_pair|swap|initializer_list|\w*_sequence)\b",),
    "rg_half.h": ("__half", "__nv_bfloat16"),
    "rg_std.h": (r"std::(?:numeric_limits|is_|enable_if|conditional|integral_const|remove_|decay|move|forward|plus)",),
    "initializer_list": (r"for\s*\([^;()]*:\s*\{",),
}
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)
_DEFINED = re.compile(r"#[ \t]*define[ \t]+(\w+)")
_SPACED_LAUNCH = re.compile(r"<<[ \t]+<(?=[^;]*?>>[ \t]*>)|>>[ \t]+>(?=\s*\()")
_SPECIAL_REGISTER = re.compile(r'("mov\.\w+\s+%\d+\s*,\s*%)(?=[a-z])')


def _for_clang(text: str) -> str:
    """Mend what nvcc takes and clang does not: the `<< <` that editors make, and PTX's `%laneid` with one `%`."""
    if re.search(r"<<[ \t]+<", text):
        text = _SPACED_LAUNCH.sub(lambda match: (match[0][0] * 3).ljust(len(match[0])), text)
    return _SPECIAL_REGISTER.sub(r"\1%", text)


class Sources:
    """The text of a file and of the user's headers, decoded, and a stand-in for each other header that they name."""

    def __init__(self, text: str, path: str, include_dirs: Sequence[str]) -> None:
        self.path, self.include_dirs = path, list(include_dirs)
        self.texts = {path: _for_clang(text)}
        self.stand_ins = {str(STANDARD / name): "" for name in _IN_THE_PRELUDE.split()}
        self.stand_ins |= {str(STANDARD / name): "#include <rg_host.h>\n" for name in _FOR_THE_HOST.split()}
        self.stand_ins[str(STANDARD / "functional")] = "#include <rg_host.h>\n#include <rg_std.h>\n"
        self.stand_ins[str(STANDARD / "chrono")] = "#include <rg_host.h>\n#include <rg_chrono.h>\n"
        self.stand_ins |= {
            str(STANDARD / name): "#include <rg_clocks.h>\n" for name in ("time.h", "ctime", "sys/time.h")
        }
        self.stand_ins[str(STANDARD / "complex")] = "#include <rg_complex.h>\n"
        pending = [path]
        while pending:
            pending += self._follow_includes(pending.pop())
        if self.mention("curand"):
            self.stand_ins[str(STANDARD / "rg_xorwow_jumps.h")] = jump_table()
        self.is_deep = is_deep(self.texts)
        self.implied = [header for header, patterns in _NAMED.items() if self.mention(*patterns)]
        if self.mention("ValueAndPushforward") and not self.mention(r"struct\s+ValueAndPushforward"):
            self.implied.append("rg_clad.h")

    def shielded(self, defines: Iterable[str]) -> dict[str, str]:
        """The stand-ins and FIRST, each with those of the user's macros set aside that would spoil our headers."""
        macros = {name.partition("(")[0] for name in defines}
        macros.update(name for text in self.texts.values() for name in _DEFINED.findall(text))
        clashing = sorted(macros & _our_names()) if macros else []
        before = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in clashing)
        after = "".join(f'#pragma pop_macro("{name}")\n' for name in clashing)
        first = "".join(f"#include <{header}>\n" for header in (FOLDER / "prelude.h", *self.implied))
        texts = self.stand_ins | {str(FIRST): first}
        return {path: f"{before}{text}\n{after}" if text else text for path, text in texts.items()}

    def mention(self, *patterns: str) -> bool:
        return any(re.search(pattern, text) for pattern in patterns for text in self.texts.values())

    def _follow_includes(self, path: str) -> list[str]:
        found = []
        for bracket, name in _INCLUDE.findall(self.texts[path]):
            ours = _stand_in_for(name)
            if ours:
                self.stand_ins[str(TOOLKIT / name)] = f"#include <{ours}>\n"
            folders = [os.path.dirname(path)] * (bracket == '"') + ([] if ours else self.include_dirs)
            places = (os.path.abspath(os.path.join(folder, name)) for folder in folders)
            header = next(filter(os.path.isfile, places), None)
            if header and header not in self.texts:
                try:
                    self.texts[header] = _for_clang(read_source(header))
                except Error:
                    continue  # clang reports it, if the line is not under a false `#if`
                found.append(header)
        return found


@functools.cache
def _our_names() -> frozenset[str]:
    """The words in our headers, except the macros that they define or test."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in FOLDER.glob("*.h"))
    tested = " ".join(re.findall(r"#\s*(?:if|elif)\w*(.*)", text))
    return frozenset(re.findall(r"\w+", text)) - {*_DEFINED.findall(text), *re.findall(r"\w+", tested)}


def _stand_in_for(name: str) -> str | None:
    for ours, patterns in _TOOLKIT_HEADERS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return ours
    return None
