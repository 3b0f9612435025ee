"""Two halves of one allocation are separate arrays wherever the launch's integers bound the indices."""

import numpy as np
import pytest

import retrograde as rg

N = 12
SOURCE = """
__global__ void pick(float* y, const float* x, const int* table, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int j = INDEX;
  y[i] = 1;
  if (CONDITION) y[i] = x[j] * x[j];
}
void f(float* y, const float* x, const int* table, int n) {
  float* both;
  cudaMalloc(&both, 3 * n * sizeof(float));
  cudaMemcpy(both + n, x, n * sizeof(float), cudaMemcpyDefault);
  pick<<<2, 8>>>(both + 2 * n, both + n, table, n);
  cudaMemcpy(y, both + 2 * n, n * sizeof(float), cudaMemcpyDefault);
}"""
AT, TABLE = np.arange(N), np.arange(N, dtype=np.int32) * 5 % N
BOUNDED = {
    "clamped": ("min(max(2 * i - 3, 0), n - 1)", "true", np.clip(2 * AT - 3, 0, N - 1)),
    "product": ("i * i % n", "true", AT * AT % N),
    "masked": ("table[i] & 7", "true", TABLE & 7),
    "tested": ("table[i]", "j >= 0 && j < n", TABLE),
}


def gradient(index, condition):
    x, y, d_y, d_x = np.float32([AT + 1, 0 * AT, AT % 5, 0 * AT])
    source = SOURCE.replace("INDEX", index).replace("CONDITION", condition)
    rg.gradient(rg.compile(source).f, "y, x").execute(y, x, TABLE, N, d_y, d_x, device="cpu")
    return d_x


@pytest.mark.parametrize("name", BOUNDED)
def test_an_index_need_not_be_affine(name):
    index, condition, read = BOUNDED[name]
    assert gradient(index, condition).tolist() == np.bincount(read, 2 * (read + 1) * (AT % 5), N).tolist()


def test_an_index_that_nothing_bounds_may_overlap():
    with pytest.raises(rg.SourceError, match="'y' of pick is written, and may overlap 'x'"):
        gradient("table[i]", "true")
