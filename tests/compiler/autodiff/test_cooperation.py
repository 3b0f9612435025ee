"""Shared memory, barriers, warp operations, atomics and their libraries."""

import pytest
import torch
from harness import Launch, assert_near, by_differences, gradient, kernels, normal

import retrograde as rg


def launch(name, grid=2, block=64, n=101, shared_mem=0):
    arguments = {"y": normal(128, seed=1), "x": normal(128), "n": n}
    return by_differences("cooperation", name, "y, x", grid, block, arguments, shared_mem=shared_mem)


LAUNCHES = {
    "carved": {"block": 40, "shared_mem": 12 * 40},
    "reused_as_another_type": {"shared_mem": 4 * 64},
    "overwritten_in_a_loop": {"block": 50},
    "shared_in_a_function": {},
    "all_store_the_same_to_shared": {},
    "large_static_array": {},
    "barrier_after_return": {},
    "return_from_a_loop_with_barriers": {},
    "barrier_under_uniform_conditions": {},
    "voting_barriers": {"block": 50},
    "voting_barriers_after_return": {},
    "warp_barriers_and_fences": {},
    "exchange_through_global_memory": {},
    "votes": {},
    "mask_from_a_ballot": {},
    "two_masks_at_one_shuffle": {},
    "partial_warp": {"block": 45},
    "shuffle_after_return": {},
    "lanes_meet_from_two_branches": {},
    "warp_barrier_from_two_branches": {},
    "lanes_leave_a_loop_at_different_times": {},
    "warps_loop_for_different_times": {},
    "warps_of_a_cube": {"grid": (1, 2), "block": (4, 2, 8)},
    "atomic_sums": {},
    "store_then_atomic_sums": {},
    "counts_decide_the_weights": {},
    "block_and_grid_groups": {},
    "tile_shuffles": {},
    "tile_reductions_and_scans": {},
    "cub_reductions": {},
    "cached_loads_and_stores": {},
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_against_differences(name, device):
    launch(name, **LAUNCHES[name]).check(device)


@pytest.mark.parametrize("kilobytes", [40, 200])
def test_shadow_of_large_shared_memory(kilobytes, device):
    """With its shadow, the first passes 48 KB, and the second what any GPU has."""
    if device == "cuda" and torch.cuda.get_device_properties(0).shared_memory_per_block_optin < 1024 * kilobytes:
        pytest.skip("the forward kernel does not fit this GPU")
    arguments = {"y": torch.zeros(3, 64), "x": normal(3, 64), "n": 256 * kilobytes}
    large = Launch(kernels("cooperation").large_pool, "y, x", 3, 64, arguments, 1024 * kilobytes)
    large.expect(lambda a: {"y": (a.x * a.x).roll(-3, 1).sin() * a.x}).check(device)


def source_lane(mode, lane, argument, width):
    """As the CUDA programming guide defines it."""
    first = lane - lane % width
    source = [first + argument % width, lane - argument, lane + argument, lane ^ argument][mode]
    return source if (0 if mode == 3 else first) <= source < first + width else lane


@pytest.mark.parametrize("mode", range(4), ids=["index", "up", "down", "xor"])
@pytest.mark.parametrize("varying", [False, True], ids=["uniform", "varying"])
def test_shuffle_with_every_width_and_argument(mode, varying, device):
    """A block for each pair. The argument is the same in all lanes, or else differs between them."""
    function = ["__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync"][mode]
    module = rg.compile(f"""
        __global__ void shuffle(float* y, const float* x) {{
          int i = (blockIdx.y * 32 + blockIdx.x) * 32 + threadIdx.x;
          int argument = {"(blockIdx.x + threadIdx.x * threadIdx.x) % 32" if varying else "blockIdx.x"};
          y[i] = {function}(0xffffffff, x[i], argument, 1 << blockIdx.y);
        }}""")
    sources = [
        [source_lane(mode, lane, (argument + varying * lane * lane) % 32, 1 << power) for lane in range(32)]
        for power in range(6)
        for argument in range(32)
    ]
    shuffle = Launch(module.shuffle, "y, x", (32, 6), 32, {"y": torch.zeros(192, 32), "x": normal(192, 32)})
    shuffle.expect(lambda a: {"y": a.x.gather(1, torch.tensor(sources))}).check_pullback(device)


def test_shuffles_with_constant_widths_and_arguments(device):
    functions = ["__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync"]
    cases = [(mode, argument, width) for mode in range(4) for argument in (0, 3, 8, 21) for width in (1, 8, 32)]
    cases += [(0, -1, 32), (0, 37, 16)]
    lines = [
        f"y[{32 * at} + t] = {functions[mode]}(~0u, x[{32 * at} + t], {argument}, {width});"
        for at, (mode, argument, width) in enumerate(cases)
    ]
    module = rg.compile(
        f"__global__ void shuffle(double* y, const double* x) {{ int t = threadIdx.x; {''.join(lines)} }}"
    )
    sources = torch.tensor([[source_lane(mode, lane, *rest) for lane in range(32)] for mode, *rest in cases])
    x = normal(len(cases), 32).double()
    shuffle = Launch(module.shuffle, "y, x", 1, 32, {"y": torch.zeros_like(x), "x": x})
    shuffle.expect(lambda a: {"y": a.x.gather(1, sources)}).check_pullback(device)


def test_atomics_off_the_path_are_not_repeated(device):
    counts = torch.zeros(4 + 128, dtype=torch.int32)
    arguments = {"y": torch.zeros(128), "x": normal(128), "counts": counts, "total": torch.zeros(1)}
    squares = Launch(kernels("cooperation").atomics_off_the_path, "y, x", 2, 64, arguments)
    squares.expect(lambda a: {"y": a.x * a.x}).check(device)


def test_a_kernel_whose_only_warp_operation_is_activemask(device):
    kernel = rg.compile("__global__ void k(int* lanes) { lanes[threadIdx.x] = __popc(__activemask()); }").k
    lanes = torch.zeros(40, dtype=torch.int32, device=device)
    kernel.launch(1, 40, lanes)
    assert lanes.tolist() == [32] * 32 + [8] * 8


def test_variables_are_constants_that_python_sets(device):
    module = rg.compile("""
        __constant__ float weights[3] = {1, 2, 3};
        __device__ float scale = 2;
        __global__ void k(float* y, const float* x) {
          y[threadIdx.x] = scale * weights[threadIdx.x] * x[threadIdx.x];
        }""")
    grad, ones = gradient(module.k, "y, x", device), torch.ones(3, device=device)
    assert_near(grad.pullback(1, 3, ones.clone(), ones, seeds={"y": ones})["x"], [2, 4, 6])
    module["weights"], module["scale"] = torch.tensor([5.0, 6.0, 7.0], device=device), -1.0
    assert_near(grad.pullback(1, 3, ones.clone(), ones, seeds={"y": ones})["x"], [-5, -6, -7])


REFUSED = {
    "an atomic's result as an address": ("y[atomicAdd(counter, 1)] = x[t];", "order of threads"),
    "an atomic's result as a value": ("y[t] = x[t] * atomicAdd(&y[99], x[t]);", "order of threads"),
    "an atomic's result in a branch": ("if (atomicInc((unsigned*)counter, 99) == 0) y[0] = x[t];", "order of threads"),
    "an exchange": ("atomicExch(y, x[t]);", "order of threads"),
    "the active mask in a shuffle": ("y[t] = __shfl_sync(__activemask(), x[t], 0);", "order of threads"),
    "the active mask as a value": ("y[t] = x[t] * __popc(__activemask());", "order of threads"),
    "a maximum's old value": ("y[1 + t] = __int_as_float(atomicMax((int*)y, __float_as_int(x[t])));", "type|order"),
    "a sum by compare and swap": (
        "int old = *(int*)y, seen; do { seen = old; "
        "old = atomicCAS((int*)y, seen, __float_as_int(__int_as_float(seen) + x[t])); } while (old != seen);",
        "type|order",
    ),
    "blocks that communicate": (
        "if (t == 0) { y[blockIdx.x] = x[blockIdx.x]; __threadfence(); atomicAdd(counter, 1); "
        "while (*(volatile int*)counter < gridDim.x) {} y[8 + blockIdx.x] = y[0] * y[1]; }",
        "other blocks",
    ),
    "a barrier across the grid": ("y[t] = x[t]; cooperative_groups::this_grid().sync(); y[t] *= 2;", "blocks"),
    "the threads that happen to be together": (
        "y[t] = cooperative_groups::coalesced_threads().shfl(x[t], 0);",
        "together",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_depends_on_the_order_of_threads_is_refused(case, device):
    line, reason = REFUSED[case]
    source = f"""#include <cooperative_groups.h>
        __global__ void k(float* y, const float* x, int* counter) {{
          int t = threadIdx.x;
          {line}
        }}"""
    y, x, d_y, d_x = torch.ones(4, 128, device=device)
    counter = torch.zeros(1, dtype=torch.int32, device=device)
    with pytest.raises(rg.SourceError, match=f"(?s):4:.*({reason})"):
        rg.gradient(rg.compile(source).k, "y, x").execute_kernel(2, 32, y, x, counter, d_y, d_x)
    assert all((array == 1).all() for array in (y, x, d_y, d_x)) and not counter.any()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("cells[t] = x[t]; y[t] = cells[63 - t];", "race"),
        ("y[t] = x[t + 1];", "bounds"),
        ("if (t < 32) __syncthreads(); else { y[t] = x[t]; __syncthreads(); y[t] += 1; }", "barrier"),
    ],
)
def test_checking_mode_reports_a_forward_kernel_s_faults(line, problem):
    module = rg.compile(f"""__global__ void k(float* y, const float* x) {{
          __shared__ float cells[64]; int t = threadIdx.x;
          {line}
        }}""")
    with pytest.raises(rg.Error, match=f"(?s):3:.*{problem}"):
        module.k.launch(1, 64, torch.zeros(64), torch.ones(64), check=True)
