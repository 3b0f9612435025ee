"""Packed moves, local arrays, sums into outputs and reused tiles cost no atomics and no tapes, however spelled."""

import pytest
import torch
from harness import Launch, assert_near, gradient, integers, normal

import retrograde as rg

COSTLY = {"atomic", "tape in registers", "tape in scratch", "private seed", "private adjoint"}


def kernel(parameters, body, before=""):
    return rg.compile(f"{before}\n__global__ void k({parameters}) {{\nint t = threadIdx.x;\n{body}\n}}")["k"]


def outcomes(launch, device, subject=None):
    return {step.name for step in launch.schedule(device).steps if subject in (None, step.subject)}


PACKETS = {
    "row pointer": "(({0} int4*)({1} + blockIdx.x * n))[t]",
    "element": "*({0} uint4*)&{1}[(size_t)blockIdx.x * n + 8 * t]",
    "bytes": "*({0} float4*)(({0} char*){1} + (blockIdx.x * 32 + t) * sizeof(float4))",
    "unsigned bytes": "*({0} int4*)(({0} char*){1} + 16u * (blockIdx.x * 32 + t))",
    "backwards": "(({0} longlong2*)({1} + (blockIdx.x + 1) * n - 8))[t - 31]",
}


@pytest.mark.parametrize("packet", PACKETS.values(), ids=PACKETS)
def test_halves_that_move_in_packets_are_stored_in_packets(packet, device):
    body = f"""
    auto raw = {packet.format("const", "x")};
    __half* v = (__half*)&raw;
    for (int j = 0; j < 8; ++j) v[j] = __sinf(v[j]) * (j + 1);
    {packet.format("", "y")} = raw;"""
    moves, x = kernel("__half* y, const __half* x, int n", body, "#include <cuda_fp16.h>"), normal(3, 32, 8).half()
    launch = Launch(moves, "y, x", 3, 32, {"y": x * 0, "x": x, "n": 256})
    launch.expect(lambda a: {"y": a.x.sin() * torch.arange(1, 9)})
    values = launch.on(device)
    found = gradient(moves, "y, x", device).pullback(3, 32, *values, seeds={"y": launch.seeds["y"].to(device)})
    assert_near(found["x"], launch.truth["x"], tolerance=1e-3)
    moves.launch(3, 32, *values)
    assert_near(values[0], launch.outputs["y"], tolerance=1e-3)
    assert "store" in outcomes(launch, device, "d_x") and not outcomes(launch, device) & COSTLY


def test_a_division_that_the_source_makes_keeps_its_remainder(device):
    body = "int raw = ((const int*)x)[t / 2]; y[t] = *(__half*)&raw;"
    moves, x = kernel("float* y, const __half* x", body, "#include <cuda_fp16.h>"), normal(32).half()
    y = torch.zeros(32, device=device)
    moves.launch(1, 32, y, x.to(device))
    assert torch.equal(y.cpu(), x[::2].repeat_interleave(2).float())


FILL = "float v[12]; for (int j = 0; j < 12; ++j) v[j] = x[12 * t + j];"
ARRAYS = {
    "in place": ("for (int j = 1; j < 12; ++j) v[j] *= v[j - 1]; y[t] = v[11];", lambda x: x.prod(1)),
    "by a pointer": (
        "for (float* p = v + 11; p != v; --p) p[-1] = sinf(*p) + p[-1]; y[t] = v[10];",
        lambda x: x[:, 11].sin() + x[:, 10],
    ),
    "partly unused": ("for (int j = 0; j < 9; ++j) v[j] *= v[j]; y[t] = v[2];", lambda x: x[:, 2] ** 2),
    "left early": (
        "int j = 0; for (; j < 12; ++j) { if (j == t) break; v[j] *= v[j]; } y[t] = v[3] * j;",
        lambda x: torch.where(torch.arange(32) > 3, x[:, 3] ** 2, x[:, 3]) * torch.arange(32).clamp(max=12),
    ),
}


def with_array(code, function):
    arguments = {"y": torch.zeros(32), "x": normal(32, 12)}
    launch = Launch(kernel("float* y, const float* x", FILL + code), "y, x", 1, 32, arguments)
    return launch.expect(lambda a: {"y": function(a.x)})


@pytest.mark.parametrize("use", ARRAYS.values(), ids=ARRAYS)
def test_a_small_array_needs_no_tape(use, device):
    launch = with_array(*use)
    launch.check_pullback(device)
    assert "registers" in outcomes(launch, device, "v") and not outcomes(launch, device) & COSTLY


def test_an_array_that_the_thread_indexes_stays_an_array(device):
    launch = with_array("y[t] = v[t % 12] * v[0];", lambda x: x[range(32), torch.arange(32) % 12] * x[:, 0])
    launch.check_pullback(device)
    assert "registers" not in outcomes(launch, device)


SUMS = {
    "added": ("*p += v * v;", lambda y, v: y + v * v, True),
    "subtracted": ("*p = *p - v - sinf(v);", lambda y, v: y - v - v.sin(), True),
    "fused": ("*p = fmaf(v, v, *p);", lambda y, v: y + v * v, True),
    "twice": ("*p += v; *p += 0.5 * v;", lambda y, v: y + 1.5 * v, True),
    "negated": ("*p = v - *p;", lambda y, v: v - y, False),
    "grown": ("float old = *p; *p = old + old * v;", lambda y, v: y + y * v, False),
    "stale": ("float old = *p; *p = 2 * v; *p = old + v;", lambda y, v: y + v, False),
    "read again": ("*p += v; *p += sinf(*p);", lambda y, v: y + v + (y + v).sin(), False),
}


@pytest.mark.parametrize(("code", "step", "is_sum"), SUMS.values(), ids=SUMS)
def test_a_sum_into_an_output_reverses_to_a_load(code, step, is_sum, device):
    def function(a):
        y = a.y[a.place]
        for j in range(a.n):
            y = step(y, a.x[:, j])
        return {"y": y[a.place.argsort()]}

    body = f"for (int j = 0; j < n; ++j) {{ float v = x[t * n + j], *p = y + place[t]; {code} }}"
    arguments = {"y": normal(32), "x": normal(32, 3, seed=1), "place": integers(99, 32).argsort().int(), "n": 3}
    launch = Launch(kernel("float* y, const float* x, const int* place, int n", body), "y, x", 1, 32, arguments)
    launch.expect(function).check_execute_kernel(device)
    assert ("atomic" not in outcomes(launch, device, "d_y")) == is_sum


TILES = {
    "parted": ("a = tile[t]; __syncthreads(); b = tile[63 - t];", True),
    "together": ("a = tile[t]; b = tile[63 - t];", False),
    "perhaps parted": ("a = tile[t]; if (n > 5) __syncthreads(); b = tile[63 - t];", False),
    "parted only within an iteration": (
        "for (int j = 0; j < n; ++j) { a += tile[t] / n; __syncthreads(); b += tile[63 - t] / n; }",
        False,
    ),
}


@pytest.mark.parametrize(("reads", "owned"), TILES.values(), ids=TILES)
def test_a_tile_changes_owners_at_a_barrier(reads, owned, device):
    body = (
        f"__shared__ float tile[64]; float a = 0, b = 0; tile[t] = x[t]; __syncthreads(); {reads} y[t] = a * sinf(b);"
    )
    arguments = {"y": torch.zeros(64), "x": normal(64), "n": 2}
    launch = Launch(kernel("float* y, const float* x, int n", body), "y, x", 1, 64, arguments)
    launch.expect(lambda a: {"y": a.x * a.x.flip(0).sin()}).check_pullback(device)
    assert ("atomic" not in outcomes(launch, device, "d_tile")) == owned


@pytest.mark.parametrize(("test", "gathered"), [("c > 0 && r > 0", True), ("r > 0 && x[i] != 9", False)])
def test_a_test_of_a_coordinate_shows_that_an_unsigned_index_does_not_wrap(test, gathered, device):
    body = f"""
    unsigned c = blockIdx.x * 8 + t, r = blockIdx.y * 4 + threadIdx.y, i = r * n + c;
    if (c < n) y[i] = x[i] * ({test} ? x[i - n - 1] : 0);"""
    x = normal(12, 21)
    x[:, 0] = 9
    launch = Launch(
        kernel("float* y, const float* x, int n", body), "y, x", (3, 3), (8, 4), {"y": x * 0, "x": x, "n": 21}
    )
    launch.expect(lambda a: {"y": a.x * torch.nn.functional.pad(a.x, (1, -1, 1, -1))}).check_pullback(device)
    assert ("atomic" not in outcomes(launch, device, "d_x")) == gathered


NORM = """
__shared__ float part[64];
for (int row = blockIdx.x; row < 5; row += gridDim.x) {{
  const __half* in = x + row * pitch;
  float squares = 0;
  {sweep}
  part[t] = squares;
  __syncthreads();
  squares = 0;
  for (int j = 0; j < 64; ++j) squares += part[j];
  for (int c = t; c < n; c += 64) y[row * n + c] = float(in[c]) * rsqrtf(squares);
  __syncthreads();
}}"""
SQUARE = "squares += float({0}) * float({0});"
IN_RUNS = "for (int c = 4 * t; c < n; c += 256) for (int j = 0; j < 4; ++j) " + SQUARE.format("in[c + j]")
IN_PACKETS = (
    "for (int i = t; i < n / 8; i += 64) { int4 raw = ((const int4*)in)[i]; for (int j = 0; j < 8; ++j) "
    + SQUARE.format("((__half*)&raw)[j]")
    + "}"
)
SWEEPS = {  # the first sweep, the row's length and pitch, how far that sweep reads, and whether the row is staged
    "in runs": (IN_RUNS, 600, 600, 600, True),
    "in packets": (IN_PACKETS, 600, 600, 600, True),
    "padded": (IN_RUNS, 598, 601, 600, True),
    "into the next row": (IN_RUNS, 598, 598, 600, False),
}


@pytest.mark.parametrize(("sweep", "n", "pitch", "read", "staged"), SWEEPS.values(), ids=SWEEPS)
def test_a_row_that_is_swept_in_two_ways_is_stored_once(sweep, n, pitch, read, staged, device):
    def function(a):
        rows = a.x.unfold(0, read, pitch)
        return {"y": rows[:, :n] / rows.norm(dim=1, keepdim=True)}

    norm = kernel("float* y, const __half* x, int n, int pitch", NORM.format(sweep=sweep), "#include <cuda_fp16.h>")
    arguments = {"y": torch.zeros(5, n), "x": normal(4 * pitch + read).half(), "n": n, "pitch": pitch}
    launch = Launch(norm, "y, x", 2, 64, arguments).expect(function)
    found = gradient(norm, "y, x", device).pullback(
        2, 64, *launch.on(device), seeds={"y": launch.seeds["y"].to(device)}
    )
    assert_near(found["x"], launch.truth["x"], tolerance=1e-3)
    assert ({"stage row", "store"} <= outcomes(launch, device, "d_x")) == staged
