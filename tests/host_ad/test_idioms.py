"""Ways in which host code says "square these four numbers"."""

import numpy as np
import pytest

import retrograde as rg

SOURCE = """
#include <cuda_fp16.h>
#include <sys/time.h>
#include <algorithm>
#include <array>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <memory>
#include <sstream>
#include <vector>
#include <thrust/device_vector.h>
using namespace std;

template <class T> __global__ void square(T* y, const T* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }
struct Job { const float* x; float* y; float scale; };
__global__ void work(Job job) { job.y[threadIdx.x] = job.x[threadIdx.x] * job.x[threadIdx.x] * job.scale; }
template <class F> __global__ void each(F f) { f(threadIdx.x); }
auto squaring(float* y, const float* x) { return [=] __device__(int i) { y[i] = x[i] * x[i]; }; }
__global__ void mirror(float* y, const float* x) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = tile[3 - threadIdx.x];
}
__global__ void narrow(__half* y, const float* x) { y[threadIdx.x] = __float2half(x[threadIdx.x]); }
__global__ void widen(float* y, const __half* x) { y[threadIdx.x] = powf(__half2float(x[threadIdx.x]), 2); }
float *workspace, gain = 1;
int calls;
struct Solver {
  float* spare;
  Solver() { cudaMalloc(&spare, 16); }
  ~Solver() { cudaFree(spare); }
  void step(float* to, float* from) {
    square<<<1, 4>>>(spare, from);
    cudaMemcpy(to, spare, 16, cudaMemcpyDefault);
  }
};

template <class T> cudaError_t f(T* y, const T* x) {
  float *a, *b;
  cudaMalloc(&a, 16), cudaMalloc(&b, 16);
  cudaMemcpy(a, x, 16, cudaMemcpyHostToDevice);
  { BODY }
  cudaMemcpy(y, b, 16, cudaMemcpyDeviceToHost);
done:
  cudaFree(a);
  return cudaFree(b);
}"""

IDIOMS = {
    "a struct of pointers": "work<<<1, 4>>>(Job{a, b, 1});",
    "a device lambda": "each<<<1, 4>>>([=] __device__(int i) { b[i] = a[i] * a[i]; });",
    "a device lambda from a helper": "each<<<1, 4>>>(squaring(b, a));",
    "a host lambda": "auto go = [&](float* to) { square<<<dim3(1, 1), dim3(4)>>>(to, a); }; go(b);",
    "dynamic shared memory": "mirror<<<1, 4, 16>>>(b, a); cudaMemcpy(y, b, 16, cudaMemcpyDefault); "
    "reverse(y, y + 4); goto done;",
    "16-bit floats": "__half* h; cudaMalloc(&h, 16); narrow<<<1, 4>>>(h, a); "
    "cudaMemcpy(h + 4, h, 8, cudaMemcpyDeviceToDevice); widen<<<1, 4>>>(b, h + 4);",
    "an array of buffers": "float* two[2] = {a, b}; int t = x[0]; square<<<1, 4>>>(two[t & 1], two[~t & 1]);",
    "vectors of pointers and vectors": "vector<float*> two{a, b}; vector<vector<float>> m(2, vector<float>(4, 1)); "
    "m[1][0] = x[0]; square<<<1, 4>>>(two[1], two[0]); m[0][0] *= m[1][0] * m[1][0]; "
    "cudaMemcpy(b, &m[0][0], 4, cudaMemcpyHostToDevice);",
    "an object on the heap": "Solver* solver = new Solver; solver->step(b, a); delete solver;",
    "a unique_ptr": "auto solver = make_unique<Solver>(); solver->step(b, a);",
    "new with values": "float *z = new float[4]{x[0], x[1], x[2]}, *last = new float(x[3]); z[3] += *last; "
    "cudaMemcpy(a, z, 16, cudaMemcpyDefault); square<<<1, 4>>>(b, a); delete[] z; delete last;",
    "a vector type": "square<<<1, 4>>>(b, a); float4 v; cudaMemcpy(&v, b, 16, cudaMemcpyDeviceToHost); "
    "std::array<float, 4> w{v.x, v.y, v.z, max(v.w, 0.f)}; copy(w.begin(), w.end(), y); goto done;",
    "rows with a pitch": "float* rows; size_t pitch; cudaMallocPitch(&rows, &pitch, 8, 2); square<<<1, 4>>>(a, a); "
    "cudaMemcpy2D(rows, pitch, a, 8, 8, 2, cudaMemcpyDefault); "
    "cudaMemcpy2D(b, 8, rows, pitch, 8, 2, cudaMemcpyDefault);",
    "a grid from the device": "cudaDeviceProp p; cudaGetDeviceProperties(&p, 0); "
    "cudaFuncSetAttribute(mirror, cudaFuncAttributeMaxDynamicSharedMemorySize, 16); "
    "square<<<min(1, p.multiProcessorCount), p.warpSize / 8>>>(b, a);",
    "memcpy of bytes": "void *to = y; memcpy(to, (const void*)x, int(16 * x[0])); "
    "cudaMemcpy(a, y, 16, cudaMemcpyDefault); square<<<1, 4>>>(b, a);",
    "structs with integers": "struct Item { int count; float value; }; vector<Item> items(4); "
    "for (int i = 0; i < 4; ++i) items[i].value = x[i], items[i].count += 2; Item* there; cudaMalloc(&there, 32); "
    "cudaMemcpy(there, items.data(), 32, cudaMemcpyDefault); "
    "each<<<1, 4>>>([=] __device__(int i) { b[i] = powf(there[i].value, there[i].count); });",
    "globals": "cudaMalloc(&workspace, 16); gain *= x[0]; work<<<1, 4 * ++calls>>>(Job{a, workspace, gain / x[0]}); "
    "cudaMemcpy(b, workspace, 16, cudaMemcpyDefault); cudaFree(workspace);",
    "try": "try { square<<<1, 4>>>(b, a); } catch (const std::exception& error) { cerr << error.what(); }",
    "a fill with bytes": "unsigned char *flags, seen; cudaMalloc(&flags, 3); cudaMemset(flags, 0x104, 3); "
    "cudaMemcpy(&seen, flags + 2, 1, cudaMemcpyDeviceToHost); square<<<1, seen>>>(b, a);",
}


def differentiate(body, device="cpu"):
    x, y, d_y, d_x = np.float32([[1, 2, 3, 4], [0] * 4, [1, 1, 2, 2], [0] * 4])
    assert rg.gradient(rg.compile(SOURCE.replace("BODY", body)).f, "y, x").execute(y, x, d_y, d_x, device=device) == 0
    np.testing.assert_allclose([y, d_x], [[1, 4, 9, 16], [2, 4, 12, 16]], rtol=1e-6)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idiom(device, idiom):
    differentiate(IDIOMS[idiom], device)


def test_messages_are_printed_once(capfd):
    differentiate("""
        auto start = chrono::steady_clock::now();
        timeval first, last;
        gettimeofday(&first, NULL);
        square<<<1, 4>>>(b, a);
        gettimeofday(&last, NULL);
        assert(1000000 * (last.tv_sec - first.tv_sec) + last.tv_usec > first.tv_usec);
        chrono::duration<double, milli> taken = chrono::steady_clock::now() - start;
        ostringstream text;
        text << "step " << -12;
        cout << text.str() << " " << (taken.count() > 0) << " " << fixed << setprecision(2) << x[1] << endl;
        fprintf(stderr, "%s %d\\n", "and", 3);""")
    assert capfd.readouterr() == ("step -12 1 2.00\n", "and 3\n")


@pytest.mark.parametrize(
    ("body", "advice"),
    [("thrust::set_union(x, x + 4, x, x + 4, b);", "Thrust"), ("cublasSasum(nullptr, 4, x, 1, b);", "cuBLAS")],
)
def test_libraries_are_refused_by_name(body, advice):
    with pytest.raises(rg.SourceError, match=f"{advice} can be neither run nor differentiated"):
        differentiate(body)


@pytest.mark.parametrize("kind", ["unique", "shared"])
def test_a_temporary_smart_pointer_does_not_skip_the_users_destructor(kind):
    with pytest.raises(rg.SourceError, match="has a destructor that does something"):
        differentiate(f"std::make_{kind}<Solver>()->step(b, a);")
