"""Checking mode finds each kind of fault at its line, and nothing in kernels that are right."""

import numpy as np
import pytest

import retrograde as rg

SOURCE = """
__global__ void faulty(float* y, const float* x, int how) {
    __shared__ float tile[64];
    extern __shared__ float dynamic[];
    int t = threadIdx.x, i = blockIdx.x * 64 + t;
    tile[t] = x[i];  // fill
    if (how == 0) y[i] = tile[63 - t];  // no barrier
    if (how == 1) { __syncwarp(); y[i] = tile[t ^ 32]; }  // other warp
    if (how == 2) { __syncwarp(t % 32 < 16 ? 0xffffu : 0xffff0000u); y[i] = tile[t ^ 16]; }  // other mask
    if (how == 3) y[t] = i;  // blocks
    if (how == 4) { atomicAdd(y, 1.0f); if (i == 100) y[1] = y[0]; }  // atomic
    if (how == 5) y[i + 1] = 0;  // past
    if (how == 6) y[i] = tile[t + 1000];  // shared
    if (how == 7) dynamic[t] = y[i] = dynamic[t];  // dynamic
    if (how == 8) { float local[4]; for (int k = 0; k < 4; ++k) local[k] = x[k]; y[i] = local[t]; }  // local
    if (how == 9) {
        if (t < 32) { y[i] = 1; __syncthreads(); y[i] += tile[1]; }  // one barrier
        else { __syncthreads(); y[i] = tile[2]; }  // another
    }
    if (how == 10) { if (t < 3) y[i] = __shfl_sync(~0u, x[i], 5); __syncthreads(); }  // stuck
    if (how == 11) {
        __syncthreads(); y[i] = tile[0]; if (t == 0) tile[0] = -1;  // early
        __syncthreads(); y[i] += tile[0];
    }
}

__global__ void sound(float* y, unsigned char* bytes, float* total, const float* x) {
    __shared__ float tile[64], same;
    int t = threadIdx.x, i = blockIdx.x * 64 + t;
    bytes[i] = t;
    total[1] = 5;
    same = x[1];
    tile[t] = x[i] * same;
    __syncwarp(t % 32 < 16 ? 0xffffu : 0xffff0000u);
    __syncwarp(0x00010001u << t % 16);
    y[i] += tile[t ^ 17];
    if (t >= 60) return;
    __syncthreads();
    atomicAdd(total, tile[63]);
}
"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.mark.parametrize(
    ("how", "cause", "marks"),
    [
        (0, "data race.*'tile'", ["fill", "no barrier"]),
        (1, "data race", ["fill", "other warp"]),
        (2, "data race", ["fill", "other mask"]),
        (3, "data race.*'y'(.|\n)*two blocks", ["blocks"]),
        (4, "atomically updates 'y'", ["atomic"]),
        (5, "out of bounds: thread 63 of block 1 writes 'y' at element 128, but it has 128", ["past"]),
        (6, "out of bounds.*'tile'.*has 64", ["shared"]),
        (7, "out of bounds.*has 10", ["dynamic"]),
        (8, "out of bounds.*'local'.*has 4", ["local"]),
        (9, "divergent barrier", ["one barrier", "another"]),
        (10, "deadlock", ["stuck"]),
        (11, "data race.*'tile'", ["early"]),
    ],
)
def test_a_fault_is_reported_with_its_lines_and_nothing_is_written(module, how, cause, marks):
    y = np.full(128, 9, np.float32)
    with pytest.raises(rg.SourceError, match=cause) as caught:
        module.faulty.launch(2, 64, y, np.arange(128, dtype=np.float32), how, shared_mem=40, check=True)
    for mark in marks:
        line = next(at for at, text in enumerate(SOURCE.split("\n"), 1) if text.endswith(f"// {mark}"))
        assert f"<source>:{line}:" in str(caught.value)
    assert (y == 9).all()


def test_a_null_pointer(module):
    with pytest.raises(rg.SourceError, match=r"null pointer.*reads 'x'"):
        module.faulty.launch(1, 64, np.zeros(64, np.float32), None, -1, check=True)


def test_a_sound_kernel_passes_and_takes_effect_once(module):
    x, y, total = np.arange(128, dtype=np.float32), np.ones(128, np.float32), np.zeros(2, np.float32)
    x.flags.writeable = False
    module.sound.launch(2, 64, y, np.zeros(128, np.uint8), total, x, check=True)
    assert y.tolist() == [1 + (i ^ 17) for i in range(128)]
    assert total.tolist() == [60 * (63 + 127), 5]
