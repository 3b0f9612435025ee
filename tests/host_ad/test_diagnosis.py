"""`rg.check` and `explain` of a host function."""

import pytest
import torch

import retrograde as rg

SOURCE = """
#include <utility>
__device__ T bend(T u) { return u * u; }
#ifdef SLOPE
namespace retrograde::custom_derivatives {
__device__ void bend_pullback(T u, T seed, T* d_u) { *d_u += SLOPE * u * seed; }
}
#endif
__global__ void decay(T* next, const T* u, T rate) { next[threadIdx.x] = u[threadIdx.x] - rate * bend(u[threadIdx.x]); }
__global__ void total(T* sum, const T* u) { atomicAdd(sum, u[threadIdx.x]); }
int calls = 0;
T solve(T* y, const T* x, T rate, int steps) {
  T *u, *next, sum = 0;
  printf("call %d\\n", ++calls);
  cudaMalloc(&u, 8 * sizeof(T)), cudaMalloc(&next, 8 * sizeof(T));
  cudaMemcpy(u, x, 8 * sizeof(T), cudaMemcpyDefault);
  for (int step = 0; step < steps; ++step) decay<<<1, 8>>>(next, u, rate / steps), std::swap(u, next);
  cudaMemcpy(y, u, 8 * sizeof(T), cudaMemcpyDefault);
  cudaMemset(next, 0, sizeof(T));
  total<<<1, 8>>>(next, u);
  cudaMemcpy(&sum, next, sizeof(T), cudaMemcpyDefault);
  return sum;
}"""


def call(device, type="double", **defines):
    solve = rg.compile(SOURCE, defines={"T": type, **defines}).solve
    x = torch.linspace(0.5, 1, 8, dtype=torch.float64 if type == "double" else torch.float32, device=device)
    return solve, (torch.zeros_like(x), x, 0.7, 20)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", ["float", "double"])
def test_check_passes_a_right_gradient_and_changes_nothing(device, type, capfd):
    solve, arguments = call(device, type)
    rg.check(rg.gradient(solve), *arguments)
    assert not arguments[0].any() and not capfd.readouterr().out
    solve(*arguments)
    assert capfd.readouterr().out == "call 1\n"


@pytest.mark.parametrize(("type", "slope"), [("float", 2.2), ("double", 2.001)])
def test_check_finds_a_wrong_custom_derivative(device, type, slope):
    solve, arguments = call(device, type, SLOPE=slope)
    with pytest.raises(rg.Error, match=r"the gradient of solve is wrong at x\["):
        rg.check(rg.gradient(solve), *arguments)


def test_check_against_the_users_backward(device):
    solve, (y, x, _, _) = call(device)

    def backward(seeds):  # of one step. The result's seed is 1
        return {"x": (seeds["y"] + 1) * (1 - 1.4 * x)}

    rg.check(rg.gradient(solve, "y, x"), y, x, 0.7, 1, against=backward)
    with pytest.raises(rg.Error, match="nearer to retrograde's"):
        rg.check(rg.gradient(solve, "y, x"), y, x, 0.7, 2, against=backward)


def test_explain_counts_each_kernels_launches(device):
    solve, arguments = call(device)
    text = rg.gradient(solve, scratch_limit=8 * 64).explain(*arguments, profile=True)
    head = text.split("\n\n")[0].splitlines()
    assert head[1].startswith("  20 of decay<<<(1, 1, 1), (8, 1, 1)>>>") and "measured" in head[1]
    assert head[2].startswith("  1 of total") and "repeated from checkpoints" in head[-1]
    assert "One launch of decay" in text and "decay_backward(" in text and not arguments[0].any()


def test_an_operator_explains_itself(device):
    solve, (_, x, _, _) = call(device)
    assert "5 of decay" in rg.torch.function(solve, outputs={"y": lambda a: a.x.shape}).explain(x, 0.7, 5)
