"""Blocks and threads that wait for each other are refused, however the wait is written."""

import numpy as np
import pytest

import retrograde as rg

TURNS = """__global__ void k(float* a, int* turn, const float* x) {
  int b = blockIdx.x;
  __shared__ int seen;
  %s
  a[b + 1] = a[b] * x[b];
  __threadfence();
  atomicAdd(turn, 1);
}"""
WAITS = {
    "atomic": "while (atomicAdd(turn, 0) < b) {}",
    "volatile": "while (*(volatile int*)turn < b);",
    "do": "int now; do { now = *(volatile int*)turn; __nanosleep(20); } while (now != b);",
    "break": "for (;;) { if (atomicMax(turn, 0) >= b) break; }",
    "with a limit": "for (int tries = 0; tries < 1000000 && atomicOr(turn, 0) < b; ++tries) {}",
    "uncached load": "while (__ldcg(turn) < b) {}",
    "fence": "while (*turn < b) __threadfence();",
    "compare and swap": "while (atomicCAS(turn, b, b) != b) {}",
    "lock": "while (atomicExch(turn + 1, 1)) {}",
    "one thread for all": "if (threadIdx.x == 0) while (atomicAdd(turn, 0) < b); __syncthreads();",
    "whole block": "do { __syncthreads(); seen = atomicAdd(turn, 0); __syncthreads(); } while (seen < b);",
    "vote": "while (__syncthreads_or(*(volatile int*)turn < b)) {}",
    "flag of the block before": "if (b) while (!((volatile int*)turn)[b]); atomicExch(turn + b + 1, 1);",
    "PTX": 'int at; do asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(at) : "l"(turn)); while (at < b);',
}
ARGUMENTS = np.float32([1, 0, 0, 0, 0]), np.zeros(8, np.int32), np.float32([2, 3, 5, 7])


def pullback(source, block=1):
    return rg.gradient(rg.compile(source).k, "a, x").pullback(4, block, *ARGUMENTS, seeds={"a": ARGUMENTS[0] + 1})


@pytest.mark.parametrize("wait", WAITS)
def test_blocks_that_take_turns(wait):
    with pytest.raises(rg.SourceError, match=r":4:\d+: (this waits for other blocks|the result of atomicAdd)"):
        pullback(TURNS % WAITS[wait])


def test_a_block_that_looks_without_waiting():
    with pytest.raises(rg.SourceError, match="other blocks of the same launch may write to it"):
        pullback(TURNS % "")


def test_a_warp_that_waits_for_another():
    source = """__global__ void k(float* a, int*, const float* x) {
      __shared__ volatile int ready;
      __shared__ float value;
      ready = 0;
      __syncthreads();
      if (threadIdx.x == 32) value = x[blockIdx.x], __threadfence_block(), ready = 1;
      if (threadIdx.x == 0) { while (!ready); a[blockIdx.x] = value; }
    }"""
    with pytest.raises(rg.SourceError, match="waits for another thread"):
        pullback(source, 64)


@pytest.mark.parametrize(
    "loop",
    [
        "int old = *turn, expected; do old = atomicCAS(turn, expected = old, old + b); while (old != expected);",
        "for (int slot = 0; atomicCAS(turn + slot, 0, b + 1); ++slot) {}",
        "__shared__ volatile int n; n = 2; do { __syncthreads(); n = n - 1; __syncthreads(); } while (n);",
    ],
)
def test_a_loop_that_retries_or_works_is_no_wait(loop):
    source = "__global__ void k(float* a, int* turn, const float* x) { int b = blockIdx.x; %s a[b] = 3 * x[b]; }"
    assert pullback(source % loop)["x"].tolist() == [6, 3, 3, 3]
