"""Structs of floats and integers that are moved as some other type. Each member `x` starts with an adjoint of 1."""

import numpy as np
import pytest

import retrograde as rg

BODY = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4"), ("id", "i4")])


def adjoints(statements):
    kernel = rg.compile(f"""
        struct __align__(16) Body {{ float x, y, z; int id; }};
        __global__ void kernel(Body* to, const Body* from, int n) {{ int i = threadIdx.x; {statements} }}""").kernel
    arrays = np.zeros((4, 4), BODY)
    arrays["x"] = 1
    rg.gradient(kernel).execute_kernel(1, 4, *arrays[:2], 4, *arrays[2:])
    return arrays["x"][2:, 0].tolist()


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("((int4*)to)[i] = ((const int4*)from)[i];", [0, 2]),
        ("((long2*)to)[i] = ((const long2*)from)[i];", [0, 2]),
        ("for (int k = i; k < 4 * n; k += 4) ((int*)to)[k] = ((const int*)from)[k];", [0, 2]),
        ("to[i].x = 5 * from[i].x; ((int4*)to)[i] = ((const int4*)from)[i];", [0, 2]),
        ("to[i].x = from[i].x; ((int4*)to)[i] = make_int4(0, 0, 0, 0);", [0, 1]),
        (
            """__shared__ Body tile[4];
            ((int4*)tile)[i] = ((const int4*)from)[i];
            __syncthreads();
            to[i].x = tile[3 - i].x * (tile[i].id + 3);""",
            [0, 4],
        ),
    ],
)
def test_whole_floats_keep_their_slopes(statements, expected):
    assert adjoints(statements) == expected


@pytest.mark.parametrize(
    "statements",
    [
        "for (int k = i; k < 16 * n; k += 4) ((char*)to)[k] = 0;",
        "for (int k = i; k < 16 * n; k += 4) ((char*)to)[k] = ((const char*)from)[k];",
    ],
)
def test_what_cannot_be_told_apart_is_refused(statements):
    with pytest.raises(rg.SourceError, match="may be used as another type here"):
        adjoints(statements)


def test_pointers_beside_an_array_with_a_varying_index_stay_apart():
    kernel = rg.compile("""
        struct Grid { const float* values; const int* links; int sides[3]; };
        __global__ void kernel(float* y, Grid grid, int axis) {
          int link = grid.links[threadIdx.x];
          y[threadIdx.x] = grid.values[link] * (1 << link) * grid.sides[axis];
        }""").kernel
    grid = {"values": np.ones(3, "f4"), "links": np.array([2, 0, 1], "i4"), "sides": (3, 5, 7)}
    gradients = rg.gradient(kernel).pullback(1, 3, np.zeros(3, "f4"), grid, 1, seeds={"y": np.ones(3, "f4")})
    assert gradients["grid"]["values"].tolist() == [5, 10, 20]
