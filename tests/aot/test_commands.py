"""What `retrograde emit` and `retrograde nvcc` refuse, and what they hand to nvcc."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from retrograde.aot import pasting
from retrograde.cli import main

from .conftest import STAND_IN

KERNELS = str(Path(__file__).with_name("kernels.cu"))
CLAD = '#include "clad/Differentiator/Differentiator.h"\n'
SQUARE = "__global__ void square(float* y, const float* x) { *y = *x * *x; }\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prodcut"], "did you mean 'product'"),
        (["product", "--wrt", "a, b"], "must include an output"),
        (["product", "--wrt", "y, n"], "'n' holds no floating-point numbers"),
        (["product", "--with", "m=3"], "has no parameter 'm'"),
        (["product", "--with", "n=0.5"], "'n' needs an integer"),
        (["product", "--block", "64,64"], "at most 1024 threads"),
        (["product", "--grid", "0"], "must have blocks"),
        (["product", "--namespace", "a-b"], "needs a C++ name"),
        (["product", "--scratch-limit=-1"], "a count of bytes"),
        (["product", "-o", "nowhere/grad.cuh"], "cannot write nowhere/grad.cuh"),
        (["product", "-o", KERNELS], "is one of the sources"),
    ],
)
def test_emit_refuses(arguments, message, capsys):
    assert main(["emit", KERNELS, "-o", "grad.cuh", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_emit_is_the_same_each_time_and_lists_its_sources(capsys):
    Path("a folder").mkdir()
    Path("a folder/body.cuh").write_text(SQUARE)
    Path("main.cu").write_text('#include "body.cuh"\n')
    command = ["emit", "main.cu", "square", "-I", "a folder"]
    assert main([*command, "-o", "grad.cuh", "--depfile", "grad.d"]) == 0
    assert (
        Path("grad.d").read_text() == f"grad.cuh: \\\n  {Path.cwd()}/main.cu \\\n  {Path.cwd()}/a\\ folder/body.cuh\n"
    )
    assert (
        subprocess.check_output([sys.executable, "-m", "retrograde", *command], text=True)
        == Path("grad.cuh").read_text()
    )


def test_a_host_function_s_header_shares_no_name_with_the_released_run(capsys):
    """That run has other layouts, and one program may hold headers of both."""
    Path("main.cu").write_text("float twice(float x) { return 2 * x; }")
    assert main(["emit", "main.cu", "twice"]) == 0
    header = capsys.readouterr().out
    assert "RETROGRADE_PASTED_EXPORT_RUN_CUH" in header
    assert not re.search(r"rg::(host|program)\b|PASTED_(HOST_RUN_H|EXPORT_PROGRAM_CUH)", header)
    assert not re.search(r"(rg::|= )host_(ad|call)\b|PASTED_(HOST_AD|EXPORT_HOST_CALL)_[A-Z]", header)


def test_headers_with_two_layouts_of_the_run_meet_in_one_program(monkeypatch):
    Path("main.cu").write_text("float square(float x) { return x * x; }")
    assert main(["emit", "main.cu", "square", "--namespace=one", "-oone.cuh"]) == 0
    monkeypatch.setattr(pasting, "_RUN_LAYOUT", 1)
    assert main(["emit", "main.cu", "square", "--namespace=other", "-oother.cuh"]) == 0
    body = "float d = 0; one::execute(3, &d), other::execute(4, &d); return d != 14;"
    Path("both.cu").write_text(f'#include "one.cuh"\n#include "other.cuh"\nint main() {{ {body} }}')
    subprocess.run([STAND_IN, "both.cu", "-o", "both"], check=True)
    subprocess.run(["./both"], check=True)


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """An nvcc that prints its arguments, and the generated files among them."""
    script = tmp_path / "nvcc"
    script.write_text('#!/bin/sh\necho "$@"\nfor word; do case "$word" in */0/*.cu) cat "$word";; esac; done\nexit 7\n')
    script.chmod(0o755)
    monkeypatch.setenv("NVCC", str(script))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('void f() { clad::gradient(square, "y, z"); }', "main.cu:3:12: square has no parameter 'z'"),
        ('void f() { clad::gradient(square, "0, 2"); }', "none has the index 2"),
        ('void f() { clad::gradient(square, "x"); }', "must include an output"),
        ("void f(const char* names) { clad::gradient(square, names); }", "as a string literal"),
        ("void f(void (*g)(float*)) { clad::gradient(g); }", "needs the name of a kernel"),
        ("struct S { float g(float); }; void f() { clad::gradient(&S::g); }", "takes no object"),
        ("void f() { clad::gradient([](auto x) { return x; }); }", "that is no template"),
        ("void f(float a, int b) { auto g = [=](float x) { return a * b * x; }; clad::gradient(g); }", "several"),
        (
            "void f() { clad::gradient([](float x) { return x; }), clad::gradient([](float x) { return -x; }); }",
            "a line of its own",
        ),
        (
            "template <int N> void g() { clad::gradient([](float x) { return N * x; }); }\n"
            "void f() { g<2>(), g<3>(); }",
            "objects of two types",
        ),
        ("float g(float x, int n) { return x * n; } void f() { clad::differentiate(g, 1); }", "a float or a double"),
        ("float g(float* x) { return *x * *x; } void f() { clad::hessian(g); }", "as in 'x[0:2]'"),
        ("float g(float* x) { return *x * *x; } void f() { clad::jacobian(g); }", "returns nothing"),
        ("void f() { clad::hessian(square); }", "pass one that launches square"),
        (
            "__global__ void g(float* y, float* t, float x) { t[1] = x; *y = *t * x; }\n"
            'void f() { clad::differentiate(g, "y, x"); }',
            "values pass through 't' of g",
        ),
        (
            "__device__ float sum(float x) { return x + __shfl_xor_sync(~0u, x, 1); }\n"
            "__global__ void f() { clad::gradient(sum); }",
            "works with other threads",
        ),
    ],
)
def test_nvcc_refuses(text, message, echo, capfd):
    Path("main.cu").write_text(f"{CLAD}{SQUARE}{text}\n")
    assert main(["nvcc", "main.cu"]) == 1
    printed = capfd.readouterr()
    assert message in printed.err
    assert not printed.out


def test_nvcc_leaves_other_files_alone_and_gives_its_status(echo, capfd):
    Path("plain.cu").write_text(f"{SQUARE}// clad::gradient(square)\n")
    assert main(["nvcc", "-std=c++14", "plain.cu", "-o", "out.cu", "--help"]) == 7
    assert capfd.readouterr().out.endswith(" -std=c++14 plain.cu -o out.cu --help\n")


@pytest.mark.parametrize(
    "options",
    [
        ["-DBEND=sinf"],
        ["-D", "OTHER,BEND=sinf"],
        ["--define-macro=BEND=expf", "-UBEND", "-Xcompiler", "-O2,-DBEND=sinf"],
        ["--options-file", "options.rsp"],
        ["-I", "headers", "-include", "first.h"],
    ],
    ids=" ".join,
)
def test_nvcc_reads_the_source_as_the_compiler_will(options, echo, capfd):
    Path("headers").mkdir()
    Path("headers/first.h").write_text("#define BEND sinf\n")
    Path("options.rsp").write_text('-isystem "headers" --pre-include first.h\n')
    kernel = "#ifndef BEND\n#define BEND expf\n#endif\n__global__ void bend(float* x) { *x = BEND(*x); }\n"
    Path("main.cpp").write_text(f"{CLAD}{kernel}void f() {{ clad::gradient(bend); }}\n")
    assert main(["nvcc", *options, "-std=c++11", "-c", "main.cpp"]) == 7
    printed = capfd.readouterr().out
    assert "-std=c++17 -c " in printed
    assert "cosf(" in printed
    assert "expf(" not in printed


def test_nvcc_tunes_for_the_launch_that_it_can_read(echo, capfd):
    launch = "int side = 8; dim3 block(2 * side, 3); auto g = clad::gradient(square);"
    launch += "g.execute_kernel(1, block, a, b, c, d);"
    kernel = SQUARE.replace("*y = *x * *x", "atomicAdd(y, *x * threadIdx.y)")
    Path("main.cu").write_text(f"{CLAD}{kernel}void f(float* a, float* b, float* c, float* d) {{ {launch} }}\n")
    main(["nvcc", "main.cu"])
    assert "launch.block.x == 16 && launch.block.y == 3" in capfd.readouterr().out


def test_a_missing_nvcc_is_named(monkeypatch, capsys):
    monkeypatch.setenv("NVCC", "no-such-compiler")
    assert main(["nvcc", "--version"]) == 1
    assert "cannot find no-such-compiler" in capsys.readouterr().err


def test_misuse_is_a_compile_error_that_says_why(real_nvcc, capfd):
    Path("square.cuh").write_text(SQUARE)
    assert main(["emit", "square.cuh", "square", "-o", "grad.cuh"]) == 0
    calls = [
        "clad::gradient(square).execute_kernel(1, 1, 0, p, p, p, p)",
        "clad::gradient(square).execute_kernel(1, 1, stream, p, p, p, p)",
        "square_grad::execute_kernel(1, 1, stream, p, p, p, p)",
        "clad::estimate_error(square, 0)",
    ]
    body = f"void f(float* p, cudaStream_t stream) {{ {'; '.join(calls)}; }}"
    Path("main.cu").write_text(f'{CLAD}#include "square.cuh"\n#include "grad.cuh"\n{body}\n')
    assert main(["nvcc", "-c", "main.cu"]) != 0
    errors = capfd.readouterr().err
    assert errors.count('failed with "execute_kernel takes shared_mem and stream both, or neither"') == 3
    assert "has no clad::estimate_error" in errors
