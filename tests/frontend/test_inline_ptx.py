"""Inline PTX and asynchronous copies, against closed forms. On a GPU, nvcc's build of the same text is compared too."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from harness import Launch, assert_near, normal, uniform

import retrograde as rg

LANE = torch.arange(32)
HEAD = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/memcpy_async.h>
    #include <cuda_pipeline.h>
    #include <cuda/barrier>
    #include <cuda/pipeline>
    #include <cuda/std/span>
    #define I threadIdx.x
    #define BINARY(code) asm(code : "=f"(y[I]) : "f"(x[I]), "f"(x[I + 32]))
    #define TILE __shared__ __align__(16) float tile[128]; unsigned at = __cvta_generic_to_shared(tile);
    #define READ_TILE __syncthreads(); y[I] = tile[I] * tile[127 - I] + tile[4 * I + 1]
    #define WAIT asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(0))
    namespace cg = cooperative_groups;
"""


def source(body):
    return f"{HEAD} __global__ void k(float* y, const float* x, int n) {{ {body}; }}"


def read_tile(tile):
    return tile[LANE] * tile[127 - LANE] + tile[4 * LANE + 1]


def binary(code, function):
    return f'BINARY("{code}")', lambda x: function(x[:32], x[32:64])


def scan(x):
    return x[:32].view(2, 16).cumsum(1).flatten()


CASES = {
    "exponential": binary(
        "{ .reg .f32 t; mul.f32 t, %1, 0f3FB8AA3B; ex2.approx.ftz.f32 %0, t; }", lambda a, b: a.exp()
    ),
    "approximations": binary(
        "{ .reg .f32 s, t; lg2.approx.f32 s, %1; rcp.approx.ftz.f32 t, %2; fma.rn.f32 s, s, t, 1.5;"
        "sin.approx.f32 s, s; rsqrt.approx.f32 t, %1; div.approx.f32 s, s, t;"
        "sqrt.rn.f32 t, %2; sub.rz.f32 %0, s, t; }",
        lambda a, b: (a.log2() / b + 1.5).sin() * a.sqrt() - b.sqrt(),
    ),
    "barriers": (
        'TILE for (int k = I; k < 128; k += 32) tile[k] = x[k]; asm volatile("bar.sync 0;" ::: "memory"); int count;'
        'asm volatile("{ .reg .pred p; setp.lt.u32 p, %1, 5; barrier.red.popc.u32 %0, 0, p; }" : "=r"(count) : "r"(I));'
        "y[I] = tile[127 - I] * count * (__isShared(tile) + 2 * __isGlobal(I < 7 ? x : tile) + 4 * __isLocal(x))",
        lambda x: x[127 - LANE] * 5 * (1 + 2 * (LANE < 7)),
    ),
    "saturation": binary("sub.sat.f32 %0, %1, %2;", lambda a, b: (a - b).clamp(0, 1)),
    "predicates": binary(
        "{ .reg .pred p; .reg .f32 t; setp.gt.f32 p, %1, %2; selp.f32 t, %1, %2, p; @!p neg.f32 t, t; mov.b32 %0, t; }",
        lambda a, b: torch.where(a > b, a, -b),
    ),
    "conversions": binary(
        "{ .reg .s32 i; .reg .f32 t; .reg .f64 d; cvt.rmi.s32.f32 i, %2; mad.lo.s32 i, i, -3, 1; cvt.rn.f32.s32 t, i;"
        "cvt.f64.f32 d, %1; mul.f64 d, d, d; cvt.rn.f32.f64 %0, d; mul.f32 %0, %0, t; }",
        lambda a, b: a * a * (1 - 3 * b.floor()),
    ),
    "wide load, as bits": (
        'uint4 v; asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"'
        ': "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"((size_t)(x + 4 * I)));'
        'asm volatile("st.global.cs.f32 [%0+-4], %1;" :: "l"(y + I + 1), "f"(((float*)&v)[0] * ((float*)&v)[3]))',
        lambda x: x[::4] * x[3::4],
    ),
    "reduction": (
        'asm volatile("red.global.add.f32 [%0], %1;" :: "l"(y + I / 2), "f"(x[I]))',
        lambda x: torch.zeros(32).double().index_add(0, LANE // 2, x[:32]),
    ),
    "butterfly": binary("shfl.sync.bfly.b32 %0, %1, 5, 0x1f, 0xffffffff;", lambda a, b: a[LANE ^ 5]),
    "clamped shuffle": binary("shfl.sync.down.b32 %0, %1, 2, 9, -1;", lambda a, b: a[LANE + 2 * (LANE < 8)]),
    "scan": (
        'float v = x[I]; for (int by = 1; by < 16; by *= 2) asm volatile("{ .reg .f32 t; .reg .pred p;"'
        '"shfl.sync.up.b32 t|p, %0, %1, %2, -1; @p add.f32 %0, %0, t; }" : "+f"(v) : "r"(by), "r"(n << 8)); y[I] = v',
        scan,
    ),
    "shared address that moves": (
        "TILE unsigned to = at + 4 * I; for (int i = I; i < 8 * n; i += 32, to += 128) asm volatile("
        '"st.shared.f32 [%0], %1;" :: "r"(to), "f"(x[i]) : "memory"); READ_TILE',
        read_tile,
    ),
    "a saturating conversion to an integer": (
        'int whole; asm("cvt.rni.sat.s32.f32 %0, %1;" : "=r"(whole) : "f"(x[I])); y[I] = whole * x[I]',
        lambda x: x[:32].round() * x[:32],
    ),
    "copy": (
        'TILE asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], %2;"'
        ':: "r"(at + I * 16), "l"(x + 4 * I), "n"(16)); WAIT; READ_TILE',
        read_tile,
    ),
    "copy or zeros": (
        'TILE asm("{ .reg .u64 t; cvta.to.shared.u64 t, %1; cvt.u32.u64 %0, t; }" : "=r"(at) : "l"(tile + 4 * I));'
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"'
        ':: "r"(at), "l"((const void*)(size_t*)(x + 4 * I)), "r"(I < n ? 16 : 0)); WAIT; READ_TILE',
        lambda x: read_tile(x * (torch.arange(128) < 64)),
    ),
    "part of a copy": (
        "TILE __pipeline_memcpy_async(tile + 4 * I, x + 4 * I, sizeof(float4), I % 4 * 4);"
        "__pipeline_commit(); __pipeline_wait_prior(0); READ_TILE",
        lambda x: read_tile((x.view(32, 4) * (torch.arange(4) < 4 - LANE[:, None] % 4)).flatten()),
    ),
    "a thread's pipeline": (
        "TILE auto pipe = cuda::make_pipeline(); pipe.producer_acquire();"
        "cuda::memcpy_async(tile + 4 * I, x + 4 * I, cuda::aligned_size_t<16>(16), pipe);"
        "pipe.producer_commit(); pipe.consumer_wait(); READ_TILE",
        read_tile,
    ),
    "a block's pipeline in two stages": (
        "TILE __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state; float sum = 0;"
        "auto block = cg::this_thread_block(); auto pipe = cuda::make_pipeline(block, &state);"
        "for (int used = 0, fetched = 0; used < n / 4; ++used) {"
        "  for (; fetched < n / 4 && fetched < used + 2; ++fetched) {"
        "    pipe.producer_acquire(); cuda::memcpy_async(block, tile + fetched % 2 * 32, x + fetched * 32, 128, pipe);"
        "    pipe.producer_commit(); }"
        "  pipe.consumer_wait(); sum += tile[used % 2 * 32 + I] * tile[used % 2 * 32 + 31 - I] * (I + used);"
        "  pipe.consumer_release(); }"
        "y[I] = sum",
        lambda x: (x.view(4, 32) * x.view(4, 32).flip(1) * (LANE + torch.arange(4)[:, None])).sum(0),
    ),
    "a barrier object": (
        "TILE __shared__ cuda::barrier<cuda::thread_scope_block> done; if (!I) init(&done, 32); __syncthreads();"
        "cuda::memcpy_async(cg::this_thread_block(), tile, x, 512, done); done.arrive_and_wait();"
        "y[I] = tile[I] * tile[127 - I] + tile[4 * I + 1]",
        read_tile,
    ),
    "atomic_ref and span": (
        "for (float v : cuda::std::span(x, 128).subspan(4 * I, 4)) cuda::atomic_ref<float>(y[I / 2]) += v * v",
        lambda x: torch.cat([x.view(16, 8).square().sum(1), x.new_zeros(16)]),
    ),
    "the maximum of an atomic_ref": (
        "cuda::atomic_ref<float, cuda::thread_scope_device>(y[I / 2]).fetch_max(x[I], cuda::memory_order_relaxed)",
        lambda x: torch.cat([x[:32].view(16, 2).amax(1), x.new_zeros(16)]),
    ),
    "copy by a group": (
        "TILE auto block = cg::this_thread_block(); cg::memcpy_async(block, tile, x, 32 * n); cg::wait(block);"
        "y[I] = tile[I] * tile[127 - I] + tile[4 * I + 1]",
        read_tile,
    ),
}


def launch_of(case):
    body, truth = CASES[case]
    arguments = {"y": torch.zeros(32), "x": uniform(0.5, 3, 128), "n": 16}
    return Launch(rg.compile(source(body)).k, "y, x", 1, 32, arguments).expect(lambda a: {"y": truth(a.x)})


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, device):
    launch = launch_of(case)
    launch.check_forward(device)
    launch.check_pullback(device)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_closed_forms_are_what_nvcc_computes(gpu, tmp_path):
    parts = [
        source(body).removeprefix(HEAD).replace("void k(", f"void k{at}(")
        for at, (body, _) in enumerate(CASES.values())
    ]
    launches = "".join(f"k{at}<<<1, 32>>>(y + {32 * at}, x, 16);" for at in range(len(CASES)))
    run = f'extern "C" int run(float* y, float* x) {{ {launches} return cudaDeviceSynchronize(); }}'
    (tmp_path / "k.cu").write_text("\n".join([HEAD, *parts, run]))
    command = ["nvcc", "-w", "-arch=native", "-shared", "-Xcompiler=-fPIC", "k.cu", "-o", "k.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    y, x = torch.zeros(len(CASES), 32, device=gpu), uniform(0.5, 3, 128).to(gpu)
    assert ctypes.CDLL(str(tmp_path / "k.so")).run(*(ctypes.c_void_p(each.data_ptr()) for each in (y, x))) == 0
    for row, (case, (_, truth)) in zip(y, CASES.items(), strict=True):
        assert_near(row, truth(x.cpu().double()), case)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_pairs_of_sixteen_bits(name, dtype, device):
    body = f"""asm("{{ .reg .b32 p; .reg .b16 l, h; .reg .f32 a, b; cvt.rn.{name}x2.f32 p, %1, %2;"
        "fma.rn.{name}x2 p, p, p, p; mov.b32 {{l, h}}, p; cvt.f32.{name} a, l; "
        "cvt.f32.{name} b, h; sub.f32 %0, a, b; }}"
        : "=f"(y[I]) : "f"(x[I]), "f"(x[I + 32]))"""
    arguments = {"y": torch.zeros(32), "x": normal(64).mul(3).round(), "n": 0}
    launch = Launch(rg.compile(source(body)).k, "y, x", 1, 32, arguments)
    launch.expect(lambda a: {"y": (a.x * a.x + a.x).view(2, 32).diff(dim=0).to(dtype).double()}, {"y": torch.ones(32)})
    launch.check_forward(device)
    launch.check_pullback(device)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('BINARY("testp.finite.f32 p, %1; selp.f32 %0, %1, %2, p;")', "inline PTX has no derivative"),
        ('BINARY("max.NaN.f32 %0, %1, %2;")', "inline PTX has no derivative"),
        ('BINARY("{ .reg .f32 t; { .reg .f32 t; } mov.f32 %0, %1; }")', "inline PTX has no derivative"),
        ('TILE asm("ld.shared.f32 %0, [%1];" : "=f"(*y) : "r"(at ^ 16))', "shared array that it lies in"),
        ('asm("ld.shared.f32 %0, [%1];" : "=f"(*y) : "r"(n))', "shared array that it lies in"),
        ('asm("ld.global.f32 %0, [%1];" : "=f"(*y) : "l"((size_t)x + 4))', "address as an integer"),
        ('TILE asm volatile("cp.async.bulk.shared.global [%0], [%1], 16;" :: "r"(at), "l"(x))', "bulk copy engine"),
    ],
)
def test_what_is_not_understood_is_refused(body, cause):
    with pytest.raises(rg.SourceError, match=cause):
        rg.gradient(rg.compile(source(body)).k, "y, x")


@pytest.mark.parametrize(("real", "dtype"), [("__half", torch.float16), ("double", torch.float64)])
def test_two_stages_of_copies_of_any_float(real, dtype, device):
    kernel = rg.compile(f"""
        #include <cuda_fp16.h>
        constexpr int N = 16 / sizeof({real});
        __device__ void fetch(void* to, const void* from, bool inside) {{
          unsigned at = __cvta_generic_to_shared(to);
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(at), "l"(from), "r"(inside ? 16 : 0));
        }}
        __global__ void k(float* y, const {real}* x, int rows) {{
          __shared__ __align__(16) {real} tiles[2][32 * N];
          int t = threadIdx.x;
          float sum = 0;
          fetch(tiles[0] + t * N, x + t * N, true);
          for (int row = 0; row < rows; ++row) {{
            asm volatile("cp.async.wait_all;");
            __syncthreads();
            fetch(tiles[~row & 1] + t * N, x + ((row + 1) * 32 + t) * N, row + 1 < rows);
            sum += float(tiles[row & 1][t]) * float(tiles[row & 1][32 * N - 1 - t]);
          }}
          y[t] = sum;
        }}""").k
    x = normal(3, 512 // dtype.itemsize).mul(4).round().to(dtype)
    launch = Launch(kernel, "y, x", 1, 32, {"y": torch.zeros(32), "x": x, "rows": 3})
    launch.expect(lambda a: {"y": (a.x * a.x.flip(1)).sum(0)[:32]}, {"y": LANE.float()}).check_forward(device)
    launch.check_pullback(device)
