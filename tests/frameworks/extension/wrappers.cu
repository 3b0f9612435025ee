// Wrappers in the idioms of public extensions. Most share a kernel, so that few are compiled.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <tuple>
#include <vector>

#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.is_contiguous(), #x " must be contiguous, but has strides ", x.strides())
#define FLAG_SWITCH(flag, name, ...) \
  [&] { if (flag) { constexpr bool name = true; return __VA_ARGS__(); } else { constexpr bool name = false; return __VA_ARGS__(); } }()

using torch::Tensor;

namespace {

constexpr int threads = 32;
inline int blocks(int64_t n) { return (n + threads - 1) / threads; }

template <class T, bool shifted> __global__ void ripple_kernel(T* y, const T* x, const T* shift, double rate, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = sin(rate * double(x[i])) + (shifted ? double(shift[0]) : 0.0);
}

void sine(double* y, const double* x, int n, double rate = 1) {
  ripple_kernel<double, false><<<blocks(n), threads>>>(y, x, nullptr, rate, n);
}

__global__ void row_norms(torch::PackedTensorAccessor32<double, 2, torch::RestrictPtrTraits> x, double* norms, int* largest) {
  int row = threadIdx.x, best = 0;
  double sum = 0;
  for (int j = 0; j < x.size(1); ++j) sum += x[row][j] * x[row][j], best = x[row][j] > x[row][best] ? j : best;
  norms[row] = sqrt(sum), largest[row] = best;
}

struct Extents { int count, stride; };
struct Params : Extents {
  void *x, *y;
  float weights[2];
};
__global__ void through_a_struct(Params p) {
  auto x = static_cast<const double*>(p.x);
  int i = threadIdx.x;
  if (i < p.count) static_cast<double*>(p.y)[i * p.stride] += p.weights[0] * x[i] * x[i] + p.weights[1];
}

template <class F> __global__ void for_each(int n, F f) {
  if (threadIdx.x < n) f(threadIdx.x);
}

__constant__ double taps[4];
__global__ void filter_kernel(double* y, const double* x) {
  y[threadIdx.x] = taps[0] * x[threadIdx.x] + taps[1] * x[threadIdx.x + 1] + taps[2];
}

}

Tensor ripple(const Tensor& x, double rate, const c10::optional<Tensor>& shift) {
  CHECK_INPUT(x);
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto y = torch::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "ripple", [&] {
    FLAG_SWITCH(shift.has_value(), shifted, [&] {
      ripple_kernel<scalar_t, shifted><<<blocks(x.numel()), threads, 0, at::cuda::getCurrentCUDAStream()>>>(
          y.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), shifted ? shift->data_ptr<scalar_t>() : nullptr, rate, x.numel());
    });
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

std::tuple<Tensor, Tensor> norms(Tensor x) {
  auto lengths = x.new_zeros({x.size(0)}), largest = at::empty({x.size(0)}, x.options().dtype(torch::kInt32));
  row_norms<<<1, x.size(0)>>>(x.packed_accessor32<double, 2, torch::RestrictPtrTraits>(), lengths.data_ptr<double>(), largest.data_ptr<int>());
  return {lengths, largest};
}

std::vector<Tensor> layer(Tensor x, Tensor w, Tensor b) {
  auto z = torch::addmm(b, x, w.transpose(0, 1)).contiguous();
  auto y = torch::zeros_like(z);
  sine(y.data_ptr<double>(), z.data_ptr<double>(), z.numel());
  auto [top, where] = y.max(1);
  auto product = at::empty({0}, x.options());
  at::mm_out(product, y, w);
  y.select(1, 0).mul_(2);
  y[1] = 1 - y[0];
  using namespace torch::indexing;
  return {y.view({-1}).to(torch::kFloat32), top * 3 + y.sum({1}), torch::cat({product.index({Slice(), Slice(1, None)}), z}, 1)};
}

int write_into(const Tensor& x, Tensor& out, int n) {
  sine(out.data_ptr<double>(), x.data_ptr<double>(), n);
  return n;
}

// `u` is read and later overwritten, and the result ends up in it or in `other`.
void ping_pong(Tensor u, Tensor other, int steps) {
  double *from = u.data_ptr<double>(), *to = other.data_ptr<double>();
  for (int step = 0; step < steps; ++step) {
    sine(to, from, u.numel());
    std::swap(from, to);
  }
}

Tensor row_by_row(Tensor x) {
  auto y = torch::full_like(x, 7);
  for (const auto row : c10::irange(x.size(0) - 1)) {
    sine(y[row].data_ptr<double>(), x.data_ptr<double>() + (row + 1) * x.stride(0), x.size(1));
  }
  return y;
}

void first_half_to_second(Tensor x) {
  const int half = x.numel() / 2;
  sine(x.data_ptr<double>() + half, x.data_ptr<double>(), half);
}

void add_squares(Tensor x, Tensor y) {
  Params p;
  memset(&p, 0, sizeof(p));
  p.count = x.size(0), p.stride = y.stride(0), p.x = x.data_ptr(), p.y = y.data_ptr(), p.weights[0] = 0.5;
  TORCH_CHECK(reinterpret_cast<uintptr_t>(p.x) % 16 == 0);
  through_a_struct<<<1, threads>>>(p);
}

Tensor by_lambda(Tensor x, double scale) {
  auto y = torch::empty_like(x);
  const double* in = x.data_ptr<double>();
  double* out = y.data_ptr<double>();
  for_each<<<1, threads>>>(x.numel(), [=] __device__(int i) { out[i] = scale * exp(in[i]); });
  return y;
}

Tensor normalised(Tensor x) {
  const double largest = x.abs().max().item<double>();
  auto y = torch::empty_like(x);
  sine(y.data_ptr<double>(), x.data_ptr<double>(), x.numel(), largest > 1 ? 1 / std::sqrt(largest) : 1);
  return y * largest;
}

Tensor through_scratch(Tensor x) {
  const size_t bytes = x.numel() * sizeof(double);
  double* scratch;
  cudaMalloc((void**)&scratch, 2 * bytes);
  cudaMemset(scratch, 0, 2 * bytes);
  sine(scratch + 1, x.data_ptr<double>(), x.numel());
  const std::vector<double> head = {5};
  cudaMemcpy(scratch, head.data(), sizeof(double), cudaMemcpyHostToDevice);
  auto y = torch::empty_like(x);
  cudaMemcpyAsync(y.data_ptr(), scratch, bytes, cudaMemcpyDeviceToDevice);
  cudaFree(scratch);
  return y;
}

void set_taps(Tensor values) { cudaMemcpyToSymbol(taps, values.data_ptr<double>(), values.nbytes()); }

Tensor filter(Tensor x, c10::optional<Tensor> values) {
  if (values) set_taps(*values);
  auto y = x.new_empty({x.numel() - 1});
  filter_kernel<<<1, y.numel()>>>(y.data_ptr<double>(), x.data_ptr<double>());
  return y;
}
