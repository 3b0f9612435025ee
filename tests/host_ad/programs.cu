// Host functions as people write them. Each has a twin in PyTorch, in test_programs.py.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#define CHECK(call)                                                                    \
  do {                                                                                 \
    cudaError_t status = (call);                                                       \
    if (status != cudaSuccess) {                                                       \
      fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(status));  \
      exit(EXIT_FAILURE);                                                              \
    }                                                                                  \
  } while (0)

inline void require(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  std::cerr << file << ":" << line << " " << cudaGetErrorName(status) << std::endl;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status) + std::to_string(line));
}
#define REQUIRE(call) require((call), __FILE__, __LINE__)

__global__ void wave(double* y, const double* x, double a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = sin(a * x[i]);
}
__global__ void multiply(double* y, const double* a, const double* b, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = a[i] * b[i];
}
__global__ void square(double* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] *= x[i];
}
__global__ void total(double* sum, const double* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(sum, x[i]);
}
__global__ void slope(double* y, const double* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i + 1] * x[i - 1];
}
template <class T, int power>
__global__ void raise(T* y, const T* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  T product = 1;
  for (int k = 0; k < power; ++k) product *= x[i];
  y[i] = product;
}

int blocks(int n) { return (n + 31) / 32; }

void copies(double* y, const double* x, double a, int n) {
  double *first, *second;
  const size_t bytes = n * sizeof(double);
  CHECK(cudaMalloc((void**)&first, bytes));
  REQUIRE(cudaMalloc(&second, bytes));
  CHECK(cudaMemcpy(first, x, bytes, cudaMemcpyHostToDevice));
  dim3 grid(blocks(n)), block(32);
  wave<<<grid, block>>>(second, first, a * a, n);
  CHECK(cudaGetLastError());
  CHECK(cudaMemcpy(first, second, bytes, cudaMemcpyDeviceToDevice));
  square<<<grid, block>>>(first, n);
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(y, first, bytes, cudaMemcpyDeviceToHost));
  CHECK(cudaFree(first));
  CHECK(cudaFree(second));
}

void streams(double* y, const double* x, double a, int n) {
  cudaStream_t lanes[2];
  cudaEvent_t start, done;
  double *pinned, *in, *out;
  for (auto& lane : lanes) cudaStreamCreateWithFlags(&lane, cudaStreamNonBlocking);
  cudaEventCreate(&start), cudaEventCreate(&done);
  cudaMallocHost(&pinned, n * sizeof(double));
  memcpy(pinned, x, n * sizeof(double));
  cudaMallocAsync(&in, n * sizeof(double), lanes[0]);
  cudaMallocAsync(&out, n * sizeof(double), lanes[0]);
  cudaEventRecord(start, lanes[0]);
  cudaStreamWaitEvent(lanes[1], start);
  for (int half = 0; half < 2; ++half) {
    const int first = half * (n / 2), count = half ? n - first : n / 2;
    cudaMemcpyAsync(in + first, pinned + first, count * sizeof(double), cudaMemcpyHostToDevice, lanes[half]);
    wave<<<blocks(count), 32, 0, lanes[half]>>>(out + first, in + first, a + half, count);
    cudaMemcpyAsync(pinned + first, out + first, count * sizeof(double), cudaMemcpyDeviceToHost, lanes[half]);
  }
  cudaEventRecord(done, lanes[1]);
  for (auto lane : lanes) cudaStreamSynchronize(lane);
  float elapsed;
  cudaEventElapsedTime(&elapsed, start, done);
  for (int i = 0; i < n; ++i) y[i] = elapsed >= 0 ? pinned[i] : 0;
  cudaFreeAsync(in, lanes[0]), cudaFreeAsync(out, lanes[0]), cudaFreeHost(pinned);
  cudaEventDestroy(start), cudaEventDestroy(done);
  for (auto lane : lanes) cudaStreamDestroy(lane);
}

struct Buffer {
  double* data;
  int n;
  explicit Buffer(int n) : n(n) { cudaMalloc(&data, n * sizeof(double)); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data); }
  void upload(const double* from) { cudaMemcpy(data, from, n * sizeof(double), cudaMemcpyDefault); }
  std::vector<double> download() const {
    std::vector<double> values(n);
    cudaMemcpy(values.data(), data, values.size() * sizeof(double), cudaMemcpyDeviceToHost);
    return values;
  }
};

void containers(double* y, const double* x, double a, int n) {
  std::vector<double> scaled, weights{1, 2, a};
  for (int i = 0; i < n; ++i) scaled.push_back(x[i] * weights[i % 3]);
  Buffer in(n), out(n);
  in.upload(scaled.data());
  raise<double, 3><<<blocks(n), 32>>>(out.data, in.data, n);
  std::vector<double> cubes = out.download();
  const double sum = std::accumulate(cubes.begin(), cubes.end(), 0.0);
  double* shares = new double[n];
  double* roots = (double*)malloc(n * sizeof(double));
  auto spare = std::make_unique<double[]>(n);
  int at = 0;
  for (double cube : cubes) shares[at++] = cube / sum;
  for (int i = 0; i < n; ++i) spare[i] = roots[i] = sqrt(shares[i]);
  std::copy(spare.get(), spare.get() + n, y);
  delete[] shares;
  free(roots);
}

void feedback(double* y, const double* x, double a, int n) {
  Buffer u(n), sum(1);
  u.upload(x);
  for (int pass = 0; pass < 100; ++pass) {
    Buffer next(n);
    wave<<<blocks(n), 32>>>(next.data, u.data, a, n);
    cudaMemset(sum.data, 0, sizeof(double));
    total<<<blocks(n), 32>>>(sum.data, next.data, n);
    double mean;
    cudaMemcpy(&mean, sum.data, sizeof mean, cudaMemcpyDeviceToHost);
    a = 1 + cos(mean / n);
    std::swap(u.data, next.data);
    if (pass == 4) break;
  }
  cudaMemcpy(y, u.data, n * sizeof(double), cudaMemcpyDeviceToHost);
}

__constant__ double coefficients[3];
__global__ void polynomial(double* y, const double* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = coefficients[0] + x[i] * (coefficients[1] + x[i] * coefficients[2]);
}

void symbols(double* y, const double* x, double a, int n) {
  Buffer u(n), v(n);
  u.upload(x);
  for (int pass = 1; pass <= 2; ++pass) {
    const double given[3] = {a, x[0] * pass, a * a};
    cudaMemcpyToSymbol(coefficients, given, sizeof given);
    polynomial<<<blocks(n), 32>>>(v.data, u.data, n);
    std::swap(u.data, v.data);
  }
  cudaMemcpy(y, u.data, n * sizeof(double), cudaMemcpyDeviceToHost);
}

void managed(double* y, const double* x, double a, int n) {
  double* u;
  cudaMallocManaged(&u, n * sizeof(double));
  for (int i = 0; i < n; ++i) u[i] = a * x[i];
  for (int pass = 0; pass < 2; ++pass) {
    square<<<blocks(n), 32>>>(u, n);
    cudaDeviceSynchronize();
    u[0] = u[1] * u[2];
  }
  memcpy(y, u, n * sizeof(double));
  cudaFree(u);
}

void in_place(double* y, const double* x, double a, int n) {
  Buffer u(n), v(n);
  u.upload(x);
  wave<<<blocks(n), 32>>>(v.data, u.data, a, n);
  wave<<<blocks(n), 32>>>(u.data, u.data, 2, n);
  multiply<<<1, 32>>>(u.data, u.data, v.data, n);
  multiply<<<1, 32>>>(v.data, u.data, u.data, n);
  cudaMemset(v.data + 1, 0, 2 * sizeof(double));
  cudaMemcpy(y, v.data, n * sizeof(double), cudaMemcpyDeviceToHost);
}

void one_allocation(double* y, const double* x, double a, int n) {
  Buffer states(5 * n);
  cudaMemcpy(states.data, x, n * sizeof(double), cudaMemcpyHostToDevice);
  for (int t = 0; t < 3; ++t) wave<<<blocks(n), 32>>>(states.data + (t + 1) * n, states.data + t * n, a, n);
  multiply<<<1, 32>>>(states.data + 4 * n, states.data + 3 * n, states.data + n, n);
  cudaMemcpy(y, states.data + 4 * n, n * sizeof(double), cudaMemcpyDeviceToHost);
}

void ghosts(double* y, const double* x, double a, int n) {
  Buffer u(n), v(n);
  u.upload(x);
  wave<<<blocks(n), 32>>>(v.data, u.data, a, n);
  slope<<<blocks(n), 32>>>(u.data + 1, v.data + 1, n - 2);
  cudaMemcpy(y, u.data, n * sizeof(double), cudaMemcpyDeviceToHost);
}

// Its arrays are the device's.
double on_device(double* y, const double* x, double a, int n) {
  Buffer sum(1);
  wave<<<blocks(n), 32>>>(y, x, a, n);
  square<<<blocks(n), 32>>>(y, n);
  cudaMemset(sum.data, 0, sizeof(double));
  total<<<blocks(n), 32>>>(sum.data, y, n);
  return exp(sum.download()[0] / n);
}
