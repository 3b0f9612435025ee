"""CUDA's execution model. Where there is a GPU, the same expectations hold the real thing to what the CPU does."""

import ctypes
import math
import shutil
import subprocess
import threading

import pytest
import torch
from runtime.handwritten import code, run

import retrograde as rg
from retrograde.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, POINTER, U16
from retrograde.runtime.cpu import backend
from retrograde.runtime.cuda import nvrtc
from retrograde.runtime.device import INCLUDE

HEADER_USES = code(
    "float* y, rg::half* h, rg::bfloat16* b, double* d",
    """
    using Four = rg::Pack<float, 4>;
    __shared__ Four tile;
    if (t == 0) tile = Four{};
    __syncthreads();
    rg::atomic_add(&tile, Four{{1, 2, 3, 4}});
    __syncthreads();
    if (t == 0) rg::atomic_add((Four*)y, tile);
    rg::atomic_add((rg::Pack<float, 2>*)y + 2, rg::Pack<float, 2>{{1, 2}});
    atomicAdd(h, __shfl_sync(~0u, rg::half(float(t)), 2));
    atomicAdd(b, __shfl_xor_sync(~0u, rg::bfloat16(1.0), 1));
    if (__shfl_sync(~0u, t == 5, 5)) atomicAdd(y + 6, float(__shfl_sync(~0u, (signed char)-t, 3)));
    atomicAdd(d + 1, d[0]);
    if (t == 0) __stcs(h + 1, __ldg(h + 2));
    __barrier_sync(0);
    const int votes = rg::sync_each_thread_count(t < 5) + 10 * rg::sync_each_thread_or(t == 3);
    y[7] = votes + 100 * rg::sync_each_thread_and(t < 31) + 1000 * rg::sync_each_thread_and(t < 32);
    assert(t < 32);
    if (t > 99) { printf("never"); rg::trap(); }
    """,
)


def test_the_headers_own_names(device):
    y, d = torch.zeros(8, device=device), torch.tensor([7.0, 0], dtype=torch.float64, device=device)
    h = torch.tensor([0, 0, 9], dtype=torch.float16, device=device)
    b = torch.zeros(1, dtype=torch.bfloat16, device=device)
    run(HEADER_USES, 1, 32, y, h, b, d)
    assert y.tolist() == [32, 64, 96, 128, 32, 64, -96, 1015]
    assert (h.tolist(), b.tolist(), d.tolist()) == ([64, 9, 9], [32], [7, 224])


def test_the_header_compiles_for_old_and_new_gpus(tmp_path):
    for architecture in nvrtc.architectures()[0], "sm_80", "sm_90":
        assert nvrtc.compile_cubin(HEADER_USES, architecture).startswith(b"\x7fELF")
    with pytest.raises(rg.Error, match="cannot compile for sm_20"):
        nvrtc.compile_cubin(HEADER_USES, "sm_20")
    if shutil.which("nvcc"):
        (tmp_path / "test.cu").write_text(HEADER_USES.text)
        subprocess.run(["nvcc", "-std=c++17", "-arch=sm_90", "-I", INCLUDE, "-c", "test.cu"], cwd=tmp_path, check=True)


def test_parameters_of_every_size_arrive(device):
    kernel = code(
        "double* y, bool a, double b, signed char c, rg::half d, long long e, rg::bfloat16 f, float g, "
        "unsigned short h",
        "y[0] = a, y[1] = b, y[2] = c, y[3] = float(d), y[4] = e, y[5] = float(f), y[6] = g, y[7] = h;",
        [POINTER, BOOL, F64, I8, F16, I64, BF16, F32, U16],
    )
    y, values = torch.zeros(8, dtype=torch.float64, device=device), [True, 0.1, -3, 1.5, -(2**40), -2.5, 0.25, 65535]
    run(kernel, 1, 1, y, *values)
    assert y.tolist() == values


@pytest.mark.parametrize("cooperative", [False, True])
def test_each_thread_of_three_dimensions_runs_once(device, cooperative):
    body = """
    int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    int at = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * (threadIdx.z + blockDim.z * block));
    y[at] += at;
    atomicAdd(total, 1.0f);"""
    y, total = torch.zeros(210 * 60, dtype=torch.int32, device=device), torch.zeros(1, device=device)
    run(code("int* y, float* total", body, cooperative=cooperative), (5, 6, 7), (3, 4, 5), y, total)
    assert y.tolist() == list(range(len(y)))
    assert total.item() == len(y)


def test_barriers_count_exited_threads_as_arrived(device):
    body = """
    RG_EXTERN_SHARED(bytes);
    int* far = (int*)bytes + 20000;
    if (t >= 1000) return;
    volatile float local[2000];
    local[t] = t;
    far[t] = i;
    int odd = __syncthreads_count(t % 2), all = __syncthreads_and(t < 999), any = __syncthreads_or(t == 999);
    y[i] = far[999 - t] + 10000 * odd + 7 * all + any + int(local[t]) - t;"""
    y = torch.zeros(3, 1024, dtype=torch.int32, device=device)
    run(code("int* y", body), 3, 1024, y, shared=90000)
    assert y[:, :1000].tolist() == [[1024 * b + 999 - t + 5000001 for t in range(1000)] for b in range(3)]


def test_warp_operations(device):
    cases = {
        "__shfl_sync(m, t, 11, 8)": lambda t, lanes: t // 8 * 8 + 3,
        "__shfl_up_sync(m, t, 3, 8)": lambda t, lanes: t - 3 if t % 8 >= 3 else t,
        "__shfl_down_sync(m, t, 3, 16)": lambda t, lanes: t + 3 if t % 16 < 13 else t,
        "__shfl_xor_sync(m, t, 5)": lambda t, lanes: t ^ 5,
        "__shfl_xor_sync(m, t, 8, 8)": lambda t, lanes: t - 8 if t & 8 else t,
        "__shfl_sync(m, t * 0x100000001ll, 1)": lambda t, lanes: lanes[1] * 0x100000001,
        "__ballot_sync(m, t % 3 == 0)": lambda t, lanes: sum(1 << u % 32 for u in lanes if u % 3 == 0),
        "__any_sync(m, t == 40) + 2 * __all_sync(m, t < 40)": lambda t, lanes: 1 if 40 in lanes else 2,
        "__reduce_add_sync(m, t)": lambda t, lanes: sum(lanes),
        "__reduce_min_sync(m, 5 - t)": lambda t, lanes: 5 - lanes[-1],
        "__match_any_sync(m, t % 3)": lambda t, lanes: sum(1 << u % 32 for u in lanes if u % 3 == t % 3),
        "__reduce_add_sync(m & 0x55555555u << t % 2, t)": lambda t, lanes: sum(lanes[t % 2 :: 2]),
        "t % 2 ? __shfl_xor_sync(m, t, 1) : 100 + __shfl_xor_sync(m, -t, 1)": lambda t, _: (
            101 + t if t % 2 == 0 else 1 - t
        ),
    }
    body = "unsigned m = t < 32 ? ~0u : 0xffffu;" + "".join(
        f"y[{48 * at} + t] = {text};" for at, text in enumerate(cases)
    )
    y = torch.zeros(len(cases), 48, dtype=torch.int64, device=device)
    run(code("long long* y", body), 1, 48, y)
    for row, (text, expected) in zip(y.tolist(), cases.items(), strict=True):
        assert row == [expected(t, range(32) if t < 32 else range(32, 48)) for t in range(48)], text


def test_lanes_that_exited_or_branched_away(device):
    body = "if (t >= 20) return;\ny[t] = __ballot_sync(~0u, 1);\nif (t < 4) y[32 + t] = __activemask();"
    y = torch.zeros(36, dtype=torch.int32, device=device)
    run(code("int* y", body), 1, 32, y)
    assert y.tolist() == [0xFFFFF] * 20 + [0] * 12 + [15] * 4


def test_16_bit_floats_round_once_to_nearest_even(device):
    body = "h[i] = rg::half(x[i]), b[i] = rg::bfloat16(x[i]);"
    body += "hf[i] = rg::half(float(x[i])), bf[i] = rg::bfloat16(float(x[i]));"
    kernel = code("double* x, rg::half* h, rg::bfloat16* b, rg::half* hf, rg::bfloat16* bf", body)
    for which, dtype in enumerate((torch.float16, torch.bfloat16)):
        finite = torch.tensor(math.inf, dtype=dtype).view(torch.int16).item()
        bits = torch.arange(finite, dtype=torch.int16)
        low, high = bits.view(dtype).double(), (bits + 1).view(dtype).double()
        middle = low + torch.cat([(high - low)[:-1], (high - low)[-2:-1]]) / 2
        x = torch.cat([low, middle * (1 - 2**-40), middle, -middle * (1 + 2**-40)]).to(device)
        results = [torch.zeros(len(x), dtype=torch.int16, device=device) for _ in range(4)]
        run(kernel, len(x) // 128, 128, x, *results)
        assert torch.equal(results[which].cpu(), torch.cat([bits, bits, bits + bits % 2, (bits + 1) | -0x8000]))
        assert torch.equal(results[2 + which], x.float().to(dtype).view(torch.int16))
    every = torch.arange(-0x8000, 0x8000, dtype=torch.int16, device=device)
    y = torch.zeros(len(every), device=device)
    run(code("float* y, rg::half* h", "y[i] = float(h[i]);"), 256, 256, y, every)
    torch.testing.assert_close(y, every.view(torch.float16).float(), rtol=0, atol=0, equal_nan=True)


def test_threads_share_a_kernel(device):
    kernel = code("int* y, int n", "__syncthreads(); y[i] += n;", [POINTER, I32])
    ys = torch.zeros(4, 128, dtype=torch.int32, device=device)
    threads = [threading.Thread(target=lambda n=n: [run(kernel, 2, 64, ys[n], n) for _ in range(20)]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ys.tolist() == [[20 * n] * 128 for n in range(4)]


def test_shared_memory_that_cannot_fit(device):
    with pytest.raises(rg.ArgumentError, match="1,000,000 bytes of dynamic shared memory"):
        run(code("float* y", "y[0] = 1;"), 1, 1, torch.zeros(1, device=device), shared=10**6)


def test_shared_memory_starts_as_nan_in_every_block_on_the_cpu():
    body = """
    __shared__ float tile[8];
    RG_EXTERN_SHARED(bytes);
    y[2 * i] = tile[t], y[2 * i + 1] = ((float*)bytes)[t];
    tile[t] = ((float*)bytes)[t] = 0;"""
    y = torch.zeros(9 * 16)
    run(code("float* y", body), 9, 8, y, shared=32)
    assert y.isnan().all()


@pytest.mark.parametrize("cooperative", [False, True])
def test_faults_on_the_cpu_become_errors(cooperative):
    body = """
    if (how == 1 && i == 70) rg::trap();
    assert(how != 2);
    if (how == 3) null[i] = 1;
    if (how == 4) { if (t < 5) __syncwarp(); else __syncthreads(); }
    y[i] = 7 / how + 7 % y[i] + (1ll << 40) / y[i + 1] + unsigned(t) / unsigned(how);
    y[200] = 1;"""
    kernel, y = code("int* y, int* null, int how", body, [POINTER, POINTER, I32], cooperative), torch.zeros(201).int()
    messages = r"thread \(6, 0, 0\) of block \(1, 0, 0\).*trap", "how != 2", "null or out-of-bounds"
    for how, message in enumerate((*messages, "deadlock" if cooperative else "cooperative"), 1):
        with pytest.raises(rg.Error, match=message):
            run(kernel, 2, 64, y, 0, how)
    run(kernel, 2, 64, y.zero_(), 0, 0)  # dividing by zero gives some value, as on a GPU
    assert y[200] == 1


def test_too_much_local_memory_is_refused_on_the_cpu():
    with pytest.raises(rg.Error, match="512 KiB of local arrays"):
        run(code("float* y", "volatile float big[200000]; big[t] = 1; y[0] = big[0];"), 1, 1, torch.zeros(1))


def test_the_portable_fibres():
    text = '#define RG_PORTABLE_FIBRES\n#include "cpu/scheduler.cpp"'
    device = backend.CpuDevice()
    device._scheduler = backend.load_library("the scheduler", text, ("-O1", "-pthread")).rg_launch
    device._scheduler.restype = ctypes.c_char_p
    y = torch.zeros(128, dtype=torch.int32)
    kernel = device.load(code("int* y", "y[i] = __syncthreads_count(t < 5) + __shfl_xor_sync(~0u, i, 1);"))
    kernel.launch((2, 1, 1), (64, 1, 1), 0, [y.data_ptr()], 0)
    assert y.tolist() == [5 + (i ^ 1) for i in range(128)]


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(rg.Error, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        run(code("float* y", "y[0] = 1;"), 1, 1, torch.zeros(1))


def test_a_forward_with_many_registers_takes_a_full_block(gpu):
    source = """__global__ void __launch_bounds__(1024) k(float* y, int steps) {
      float v[100];
      #pragma unroll
      for (int i = 0; i < 100; ++i) v[i] = y[i * 1024 + threadIdx.x];
      for (int step = 0; step < steps; ++step)
        #pragma unroll
        for (int i = 0; i < 99; ++i) v[i] += v[i + 1];
      #pragma unroll
      for (int i = 0; i < 100; ++i) y[i * 1024 + threadIdx.x] = v[i];
    }"""
    y = torch.ones(100, 1024, device=gpu)
    rg.compile(source).k.launch(1, 1024, y, 1)
    assert (y[:99] == 2).all() and (y[99] == 1).all()
