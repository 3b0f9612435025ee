"""Whole programs, which check themselves: built for the CPU's stand-in, for a GPU, and by nvcc with no warning."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from retrograde.cli import main

PROGRAMS = Path(__file__).with_name("programs")
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/cpp"
STRICT = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Werror,-Wno-sign-compare"]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def emit_objects(folder):
    for function, name in (("spans", "spans"), ("particles<2>", "particles")):
        assert main(["emit", str(PROGRAMS / "objects.cu"), function, f"-o{folder}/{name}.cuh"]) == 0


def emit_hosts(folder):
    for name, names in (("simulate", "start,rate"), ("on_device", "y,x"), ("length_of", "row")):
        assert main(["emit", str(PROGRAMS / "hosts.cu"), name, "--wrt", names, f"-o{folder}/{name}.cuh"]) == 0


def emit_tangents(folder):
    source = str(PROGRAMS / "tangents.cu")
    for name, names in (("square", "y,x,k"), ("total", "x,k"), ("power", "x")):
        assert main(["emit", source, name, "--forward", "--wrt", names, f"-o{folder}/{name}.cuh"]) == 0
    assert main(["emit", source, "total", f"-o{folder}/total_grad.cuh"]) == 0


def test_kernels_through_clad(nvcc, build):
    printed = output_of(build(nvcc, PROGRAMS / "clad_kernels.cu"))
    assert "scale is a kernel, so its gradient takes execute_kernel, not execute" in printed
    assert re.search(r"__global__ void .*scale_backward", printed)


def test_functions_through_clad(nvcc, build):
    assert "polynomial is not a kernel" in output_of(build(nvcc, PROGRAMS / "clad_functions.cu"))


def test_clad_s_other_modes_and_subjects(nvcc, build):
    output_of(build(nvcc, PROGRAMS / "clad_modes.cu"))


def test_forward_mode_and_vectors_through_headers(nvcc, build, tmp_path):
    emit_tangents(tmp_path)
    output_of(build(nvcc, PROGRAMS / "tangents.cu", f"-I{tmp_path}"))


def test_thrust_through_clad(device, real_nvcc, build):
    """Thrust's own headers do not build for the stand-in, so without a GPU this is only compiled."""
    if device == "cpu":
        assert build([real_nvcc, *STRICT], PROGRAMS / "clad_thrust.cu", "-c").exists()
    else:
        output_of(build([real_nvcc, "-arch=native"], PROGRAMS / "clad_thrust.cu"))


def test_objects_through_headers(nvcc, build, tmp_path):
    emit_objects(tmp_path)
    output_of(build(nvcc, PROGRAMS / "objects.cu", f"-I{tmp_path}"))


def test_host_functions_both_ways(nvcc, build, tmp_path):
    emit_hosts(tmp_path)
    output_of(build(nvcc, PROGRAMS / "hosts.cu", f"-I{tmp_path}"))


def test_16_bit_adjoints_across_launches(nvcc, build):
    output_of(build(nvcc, PROGRAMS / "narrow.cu"))


@pytest.mark.parametrize(
    ("source", "emit"),
    [("objects.cu", emit_objects), ("hosts.cu", emit_hosts), ("clad_kernels.cu", None), ("clad_modes.cu", None)],
)
def test_nvcc_has_no_warning(source, emit, real_nvcc, build, tmp_path):
    if emit:
        emit(tmp_path)
    assert build([real_nvcc, *STRICT], PROGRAMS / source, f"-I{tmp_path}", "-c").exists()


def test_a_function_s_gradient_on_the_host_needs_no_gpu(real_nvcc, build):
    output_of(build([real_nvcc, *STRICT], PROGRAMS / "clad_functions.cu"), "only the host's part")


def test_the_header_example(nvcc, build, tmp_path):
    assert main(["emit", str(EXAMPLES / "blur.cuh"), "blur", f"-o{tmp_path}/blur_grad.cuh"]) == 0
    assert output_of(build(nvcc, EXAMPLES / "fit_blur.cu", f"-I{tmp_path}")).startswith("strength = 0.2500,")


def test_the_clad_example(nvcc, build):
    printed = output_of(build(nvcc, EXAMPLES / "with_clad.cu"))
    assert printed == "energy = 150\nd_stretch = 10 20 30 40\nd_stiffness = 15\n"


def test_the_host_function_example(nvcc, build):
    printed = output_of(build(nvcc, EXAMPLES / "host_function.cu"))
    assert re.findall(r"= (\S+), and should be \1$", printed, re.MULTILINE) == ["0.366032", "-369.7296"]


def test_the_cmake_recipe_rebuilds_what_has_changed_and_no_more(real_nvcc, tmp_path):
    cmake = shutil.which("cmake") or pytest.skip("needs CMake")
    recipe = re.search(r"```cmake\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)[1]
    assert recipe in (EXAMPLES / "CMakeLists.txt").read_text()
    source, command = shutil.copytree(EXAMPLES, tmp_path / "a folder"), tmp_path / "retrograde"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m retrograde "$@"\n')
    command.chmod(0o755)
    options = {"cwd": tmp_path, "env": os.environ | {"CUDACXX": real_nvcc}}
    output_of(cmake, "-S", source, "-B", "build", f"-DRETROGRADE={command}", **options)
    assert output_of(cmake, "--build", "build", **options).count("Building CUDA") == 2
    assert not re.search("Building|Generating", output_of(cmake, "--build", "build", **options))

    kernel = source / "blur.cuh"
    kernel.write_text(kernel.read_text().replace("tanhf", "sinf"))
    assert output_of(cmake, "--build", "build", **options).count("Building CUDA") == 1
    assert "cosf" in (tmp_path / "build/blur_grad.cuh").read_text()
