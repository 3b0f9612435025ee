"""Products in many spellings, reversed as contractions, against float64 PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from harness import Launch, assert_near, blocks, gradient, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

M, N, K = 37, 21, 45
HEAD = "#include <cuda_fp16.h>\n__global__ void k(float* y, const float* a, const float* b, int M, int N, int K)"
PLACE = "int n = blockIdx.x * 8 + threadIdx.x, m = blockIdx.y * 8 + threadIdx.y;"
OWN = f"{PLACE} if (m >= M || n >= N) return; float s = 0;"
FETCH = """
    left[{0}][ty][tx] = m < M && {1} + tx < K ? a[m * K + {1} + tx] : 0;
    right[{0}][ty][tx] = n < N && {1} + ty < K ? b[({1} + ty) * N + n] : 0;"""
TILES = f"{PLACE} __shared__ float left[2][8][8], right[2][8][9]; int tx = threadIdx.x, ty = threadIdx.y; float s = 0;"
STORE = "if (m < M && n < N) y[m * N + n] = s;"


def contracting(tile=32):
    return {"chooser": Overrides([Override("contract", (("tile", tile),))])}


SPELLINGS = {
    "a plain loop": (
        f"{OWN} for (int k = 0; k < K; ++k) s += a[m * K + k] * b[k * N + n]; {STORE}",
        lambda a, b: a @ b,
    ),
    "an epilogue": (
        f"{OWN} s = b[n]; for (int k = 0; k < K; ++k) s = fmaf(a[m * K + k], b[k * N + n], s);"
        f"s = tanhf(s / 8); {STORE}",
        lambda a, b: ((a @ b + b[0]) / 8).tanh(),
    ),
    "a prologue": (
        f"{OWN} for (int k = 0; k < K; ++k) s -= sinf(a[m * K + k]) * fmaxf(b[k * N + n], 0) * 2; {STORE}",
        lambda a, b: -2 * a.sin() @ b.relu(),
    ),
    "stepped pointers, transposed": (
        f"{OWN} const float *p = a + m, *q = b + n * K; for (int k = K; k > 0; --k, p += M) s += *p * *q++; {STORE}",
        lambda a, b: a.reshape(K, M).T @ b.reshape(N, K).T,
    ),
    "causal": (
        f"{OWN} for (int k = 0; k <= m; ++k) s += a[m * K + k] * b[k * N + n]; {STORE}",
        lambda a, b: a.tril() @ b,
    ),
    "one array twice": (
        f"{OWN} for (int k = 0; k < K; ++k) s += a[m * K + k] * a[n * K + k]; s *= b[0]; {STORE}",
        lambda a, b: a @ a[:N].T * b[0, 0],
    ),
    "a flat index": (
        """int i = (blockIdx.y * gridDim.x + blockIdx.x) * 64 + threadIdx.y * 8 + threadIdx.x, m = i / N, n = i % N;
        if (i >= M * N) return;
        float s = 0;
        for (int k = 0; k < K; ++k) s += a[m * K + k] * b[k * N + n];
        y[i] = s;""",
        lambda a, b: a @ b,
    ),
    "shared tiles": (
        f"""{TILES} for (int start = 0; start < K; start += 8) {{
          {FETCH.format(0, "start")} __syncthreads();
          for (int k = 0; k < 8; ++k) s += left[0][ty][k] * right[0][k][tx];
          __syncthreads();
        }} {STORE}""",
        lambda a, b: a @ b,
    ),
    "double buffers": (
        f"""{TILES} {FETCH.format(0, 0)} __syncthreads();
        for (int step = 0; step < (K + 7) / 8; ++step) {{
          if (step + 1 < (K + 7) / 8) {{ {FETCH.format("(step + 1) % 2", "(step + 1) * 8")} }}
          for (int k = 0; k < 8; ++k) s += left[step % 2][ty][k] * right[step % 2][k][tx];
          __syncthreads();
        }} {STORE}""",
        lambda a, b: a @ b,
    ),
    "three stages, of which the last two are multiplied after the loop": (
        f"""{TILES.replace("[2]", "[3]")} {FETCH.format(0, 0)} {FETCH.format(1, 8)} __syncthreads();
        int stage = 0;
        for (int start = 16; start < K; start += 8, stage = (stage + 1) % 3) {{
          {FETCH.format("(stage + 2) % 3", "start")}
          for (int k = 0; k < 8; ++k) s += left[stage][ty][k] * right[stage][k][tx];
          __syncthreads();
        }}
        for (int last = 0; last < 2; ++last, stage = (stage + 1) % 3)
          for (int k = 0; k < 8; ++k) s += left[stage][ty][k] * right[stage][k][tx];
        {STORE}""",
        lambda a, b: a @ b,
    ),
    "threads that start their sums at different places": (
        f"""{TILES} for (int start = 0; start < K; start += 8) {{
          {FETCH.format(0, "start")} __syncthreads();
          for (int k = tx; k < tx + 8; ++k) s += left[0][ty][k % 8] * right[0][k % 8][tx];
          __syncthreads();
        }} {STORE}""",
        lambda a, b: a @ b,
    ),
    "a register tile": (
        f"""{PLACE} float s[2][2] = {{}};
        for (int k = 0; k < K; ++k)
          for (int i = 0; i < 2; ++i)
            for (int j = 0; j < 2; ++j)
              if (2 * m + i < M && 2 * n + j < N) s[i][j] += a[(2 * m + i) * K + k] * b[k * N + 2 * n + j];
        for (int i = 0; i < 2; ++i)
          for (int j = 0; j < 2; ++j)
            if (2 * m + i < M && 2 * n + j < N) y[(2 * m + i) * N + 2 * n + j] = s[i][j] * s[i][j];""",
        lambda a, b: (a @ b).square(),
    ),
}
LOOKALIKES = {
    "a damped sum": ("s = s / 2 + a[m * K + k] * b[k * N + n];", lambda a, b: a * 0.5 ** torch.arange(K).flip(0) @ b),
    "a function of both": ("s += sinf(a[m * K + k] * b[k * N + n]);", lambda a, b: (a[..., None] * b).sin().sum(1)),
    "a sum that feeds a factor": (
        "s += a[m * K + k] * b[k * N + n] * (k == 1 ? s : 1);",
        lambda a, b: a @ b + a[:, 1:2] * b[1] * (a[:, :1] * b[0] - 1),
    ),
}


def product(body, function, a=None):
    arguments = {"y": torch.zeros(M, N), "a": normal(M, K) if a is None else a, "b": normal(K, N, seed=1)}
    kernel, grid = rg.compile(f"{HEAD} {{ {body} }}").k, (blocks(N, 8), blocks(M, 8))
    launch = Launch(kernel, "y, a, b", grid, (8, 8), arguments | {"M": M, "N": N, "K": K})
    return launch.expect(lambda given: {"y": function(given.a, given.b)})


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_of_a_product(name, device):
    launch = product(*SPELLINGS[name])
    assert launch.steps("contract", device, **contracting())
    launch.check_pullback(device, **contracting())


@pytest.mark.parametrize("tile", [64, 128])
def test_larger_tiles_and_the_other_convention(tile, device):
    product(*SPELLINGS["an epilogue"]).check_execute_kernel(device, **contracting(tile))


def test_it_is_the_same_each_time_if_asked(device):
    launch = product(*SPELLINGS["shared tiles"])
    first, second = (launch.check_pullback(device, deterministic=True, **contracting()) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in "ab")


def staged(stored):
    return f"""{TILES} for (int start = 0; start < K; start += 8) {{
      {FETCH.format(0, "start")} __syncthreads();
      for (int k = 0; k < 8; ++k) s += left[0][ty][k] * right[0][k][tx];
      __syncthreads();
    }}
    if ({stored}) left[0][tx][ty] = s;
    __syncthreads();
    s = left[0][tx][ty]; {STORE}"""


def test_results_that_leave_through_a_tile_do_not_have_its_loop_reversed(device):
    launch = product(staged("true"), lambda a, b: a @ b)
    subjects = [step.subject for step in launch.schedule(device, **contracting()).steps if step.name == "atomic"]
    assert subjects.count("d_a") == 1
    launch.check_pullback(device, **contracting())


def test_what_the_loop_leaves_in_a_tile_keeps_its_slope(device):
    def function(a, b):
        last = F.pad(a, (0, 3, 0, 3))[:, 40:].view(5, 8, 8).mT.reshape(40, 8)[:M].repeat(1, 3)[:, :N]
        return torch.where(torch.arange(N) % 8 > 0, a @ b, last)

    product(staged("tx"), function).check_pullback(device, **contracting())


def test_a_named_number_in_an_operand(device):
    source = (
        f"{HEAD.replace('int M', 'float c, int M')} {{ {SPELLINGS['a plain loop'][0].replace('+= a', '+= c * a')} }}"
    )
    arguments = {"y": torch.zeros(M, N), "a": normal(M, K), "b": normal(K, N, seed=1), "c": 0.7, "M": M, "N": N, "K": K}
    launch = Launch(rg.compile(source).k, "y, a, b, c", (blocks(N, 8), blocks(M, 8)), (8, 8), arguments)
    launch.expect(lambda given: {"y": given.c * given.a @ given.b}).check_pullback(device, **contracting())
    assert launch.steps("contract", device, **contracting())


def test_a_vjp_of_a_product(device):
    launch = product(*SPELLINGS["an epilogue"])
    values = launch.on(device)
    backward = gradient(launch.kernel, launch.names, device, **contracting()).vjp(launch.grid, launch.block, *values)
    assert_near(values[0], launch.outputs["y"])
    found = backward({"y": launch.seeds["y"].to(device)})
    for name in "ab":
        assert_near(found[name], launch.truth[name])


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_loop_that_only_looks_like_one(name, device):
    statement, function = LOOKALIKES[name]
    launch = product(f"{OWN} for (int k = 0; k < K; ++k) {statement} {STORE}", function)
    assert not launch.steps("contract", device, **contracting())
    launch.check_pullback(device, **contracting())


def test_an_operand_that_the_kernel_writes(device):
    body = f"{OWN} for (int k = 0; k < K; ++k) s += y[m * N + n] * a[m * K + k] * b[k * N + n]; {STORE}"
    launch = product(body, lambda a, b: a @ b)
    assert not launch.steps("contract", device, **contracting())


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_what_a_mask_hides_stays_hidden(poison, device):
    launch = product(*SPELLINGS["causal"])
    launch.arguments["a"] = launch.arguments["a"].masked_fill(torch.ones(M, K).triu(1) > 0, poison)
    values, seeds = launch.on(device), {"y": launch.seeds["y"].to(device)}
    found = gradient(launch.kernel, launch.names, device, **contracting()).pullback(
        launch.grid, launch.block, *values, seeds=seeds
    )
    for name in "ab":
        assert_near(found[name], launch.truth[name])


CONVOLUTION = """
__global__ void k(float* y, const float* x, const float* w, int C, int H, int K, int O, int stride, int dilation,
                  int groups, int total) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= total) return;
  int ox = i % O, oy = i / O % O, k = i / (O * O) % K, n = i / (O * O * K), each = C / groups;
  int first = k / (K / groups) * each;
  float sum = 0;
  for (int c = 0; c < each; ++c)
    for (int r = 0; r < 3; ++r)
      for (int s = 0; s < 3; ++s) {
        int iy = oy * stride + r * dilation - 1, ix = ox * stride + s * dilation - 1;
        if (iy >= 0 && iy < H && ix >= 0 && ix < H)
          sum += x[((n * C + first + c) * H + iy) * H + ix] * w[((k * each + c) * 3 + r) * 3 + s];
      }
  y[i] = sum;
}"""


@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 1), (1, 2, 2)])
def test_a_convolution(stride, dilation, groups, device):
    def function(given):
        return {"y": F.conv2d(given.x, given.w, None, stride, 1, dilation, groups)}

    x, w = normal(2, 4, 9, 9), normal(6, 4 // groups, 3, 3, seed=1)
    y = F.conv2d(x, w, None, stride, 1, dilation, groups) * 0
    sizes = {"C": 4, "H": 9, "K": 6, "O": y.shape[2], "stride": stride, "dilation": dilation, "groups": groups}
    arguments = {"y": y, "x": x, "w": w, **sizes, "total": y.numel()}
    launch = Launch(rg.compile(CONVOLUTION).k, "y, x, w", blocks(y.numel(), 64), 64, arguments).expect(function)
    assert launch.steps("contract", device, **contracting())
    launch.check_pullback(device, **contracting())
