"""The parser reads the headers that the compiler would, says which it misses, and the cache follows them."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import retrograde as rg

F = "#ifndef SCALE\n#define SCALE 1\n#endif\n__device__ double f(double x) { return SCALE * x; }\n"
TWO, THREE = "#define SCALE 2\n", "#define SCALE 3\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def write(files):
    for path, text in files.items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode())


def slope(module):
    adjoint = np.zeros(1)
    rg.gradient(module.f).execute(1.0, adjoint)
    return adjoint[0]


WIDE = TWO.encode("utf-16")
FOUND = {
    "like the toolkit's": ('#include "device_config.h"', {"inc/device_config.h": TWO, "inc/cuda_runtime_api.h": ""}),
    "the toolkit's name": ("#include <math_constants.h>", {"inc/math_constants.h": TWO, "inc/cub/cub.cuh": ""}),
    "a library's folder": ("#include <torch/mine.h>", {"inc/torch/mine.h": TWO}),
    "one of our names": ("#include <cuda.h>\n#ifndef SCALE\n" + TWO + "#endif", {"inc/prelude.h": THREE}),
    "backslash": (r'#include "sub\c.h"', {"sub/c.h": '#include "..\\inc\\\\D.h"', "inc/d.h": WIDE}),
    "letter case": ("#include <Sub/C.H>", {"inc/sub/c.h": '#include "e.h"', "inc/sub/e.h": TWO}),
    "exact case first": ('#include "c.h"', {"C.h": THREE, "inc/c.h": TWO}),
    "once": (
        '#include "c.h"\n#undef SCALE\n#include "C.h"\n#ifndef SCALE\n' + TWO + "#endif",
        {"c.h": "#pragma once\n" + THREE},
    ),
    "library, as on Windows": ("#include <Math.h>\n#include <CUDA_fp16.h>\n#include <cub\\cub.cuh>\n" + TWO, {}),
    "macro": ('#define H "c.h"\n#include H', {"c.h": WIDE}),
    "stringified": (
        "#define S(x) #x\n#include S(c.h)",
        {"inc/c.h": '#include "d.h"'.encode("utf-32"), "inc/d.h": WIDE},
    ),
    "stringified stand-in": ("#define S(x) #x\n#include S(cooperative_groups.h)\n" + TWO, {}),
    "next": ("#include <c.h>", {"inc/c.h": "#include_next <c.h>", "last/c.h": WIDE}),
    "asked for": ("#if __has_include(<cuda_bf16.h>)\n" + TWO + "#endif", {}),
    "not reached": ('#if 0\n#include "none.h"\n#include "c.h"\n#error no\n#endif\n' + TWO, {"c.h": b"\0\0\0"}),
    "of the system": ("#include <windows.h>\n#include <sys/mman.h>\n" + TWO, {}),
}


@pytest.mark.parametrize("case", FOUND)
def test_the_header_is_found(case):
    text, files = FOUND[case]
    write({"a.cu": f"{text}\n{F}", "inc/empty": "", "last/empty": ""} | files)
    assert slope(rg.load("a.cu", include_dirs=["inc", "last"])) == 2


@pytest.mark.parametrize(
    ("text", "files", "said"),
    [
        ('#include "config.h"', {}, r"a.cu:2:10: 'config.h' file not found"),
        ("#include <device_config.h>", {}, r"a.cu:2:10: 'device_config.h' file not found"),
        ('#include "c.H"', {"c.h": TWO, "C.h": THREE}, r"a.cu:2:10: 'c.H' file not found"),
        ('#include "c.h"', {"c.h": "\n\n  #  error define ORDER"}, r"c.h:3:6: define ORDER"),
        ('#include "c.h"', {"c.h": b"\0\0\0"}, r"c.h is not a text file"),
        ('#include "sys/config.h"', {}, r"a.cu:2:10: 'sys/config.h' file not found"),
        ('static_assert(sizeof(int) == 2, "small");', {}, r"a.cu:2:\d+: static assertion failed.*small"),
        ("#if AT_LEAST(2, 1)\n#endif", {}, r"a.cu:2:5: function-like macro 'AT_LEAST' is not defined"),
    ],
)
def test_what_would_stop_the_compiler_warns_on_each_load(text, files, said):
    write({"a.cu": f"\n{text}\n{F}"} | files)
    for _ in range(2):
        with pytest.warns(UserWarning, match=said) as caught:
            rg.load("a.cu")
        assert caught[0].filename == __file__


def test_a_string_keeps_the_working_folder_that_it_was_given_in():
    write({"p/c.h": TWO, "q/c.h": THREE, "r/empty": ""})
    text, modules = '#include "c.h"\n' + F, []
    for folder in "p", "../p", "../q", "../p":
        os.chdir(folder)
        modules.append(rg.compile(text))
    os.chdir("../r")
    assert [slope(module) for module in modules[1:]] == [2, 3, 2]


@pytest.mark.parametrize("variable", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_search_paths_in_the_environment(variable, monkeypatch):
    write({"a.cu": "#include <c.h>\n" + F, "p/c.h": WIDE, "q/c.h": THREE})
    modules = []
    for folder in "ppq":
        monkeypatch.setenv(variable, folder)
        modules.append(rg.load("a.cu"))
    assert [slope(module) for module in modules[1:]] == [2, 3]


def test_links():
    write({"p/c.h": TWO, "q/c.h": THREE, "c.h": "", "p/src/a.cu": '#include "../c.h"\n' + F})
    write({"q/src/a.cu": '#include "../c.h"\n' + F})
    os.symlink("p/src", "link")
    assert slope(rg.load("link/a.cu")) == 2
    os.remove("link")
    os.symlink("q/src", "link")
    assert slope(rg.load("link/a.cu")) == slope(rg.load("link/../src/a.cu")) == 3
    write({"q/c.h": "#define SCALE 4"})
    assert slope(rg.load("link/a.cu")) == 4


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ('#include "C.h"', {}, "c.h"),
        ('#include "C.h"', {"c.h": THREE}, "inc/C.h"),
        ("#define S(x) #x\n#include S(c.h)", {"inc/c.h": THREE}, "c.h"),
        ('#define H "c.h"\n#if __has_include(H)\n#include H\n#endif', {}, "c.h"),
        ("#include <vector_types.h>", {}, "inc/vector_types.h"),
    ],
)
def test_a_new_file_where_the_parser_looked(text, before, after):
    warnings.filterwarnings("ignore", ".*file not found")
    write({"a.cu": f"{text}\n{F}", "inc/empty": ""} | before)
    assert rg.load("a.cu", include_dirs=["inc"]).f(1.0) != 2
    write({after: TWO})
    assert rg.load("a.cu", include_dirs=["inc"]).f(1.0) == 2


def test_a_warm_start_in_another_folder_warns_without_a_parse(tmp_path):
    write({"a.cu": '#include "SUB\\c.h"\n#include "none.h"\n' + F, "sub/c.h": TWO})
    call = f"rg.load({str(tmp_path / 'a.cu')!r}).f(1.0)"
    script = f"import sys, retrograde as rg; print({call}, 'retrograde.frontend.unit' in sys.modules)"
    cold, warm = (
        subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
        for folder in (".", "sub")
    )
    assert (cold.stdout, warm.stdout) == ("2.0 True\n", "2.0 False\n")
    assert "a.cu:2:10: 'none.h' file not found" in warm.stderr


@pytest.mark.parametrize(
    ("encoding", "comment"),
    [("gbk", "衆"), ("cp932", "表"), ("big5", "成功"), ("cp1252", "“x” – y"), ("cp1251", "Ядро"), ("utf-32-be", "上")],  # noqa: RUF001
)
@pytest.mark.parametrize("start", ["", "// größe\n", "\ufeff"])
def test_a_comment_never_takes_the_next_line(encoding, comment, start):
    header = f"// {comment}\n{TWO}"
    data = (start + header).encode(encoding) if encoding.startswith("utf") else start.encode() + header.encode(encoding)
    write({"a.cu": '#include "c.h"\n' + F, "c.h": data})
    assert rg.load("a.cu").f(1.0) == 2
