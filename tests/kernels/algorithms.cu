// Host functions over Thrust and CUB.
#include <cub/cub.cuh>
#include <thrust/adjacent_difference.h>
#include <thrust/device_vector.h>
#include <thrust/extrema.h>
#include <thrust/host_vector.h>
#include <thrust/inner_product.h>
#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/transform_reduce.h>

#include <vector>

using Doubles = thrust::device_vector<double>;
using Keys = thrust::device_vector<int>;

struct Wave {
  double rate;
  __host__ __device__ double operator()(double x) const { return sin(rate * x); }
};

double reductions(const Doubles& x, const Doubles& w, double rate) {
  const double greatest = thrust::transform_reduce(x.begin(), x.end(), Wave{rate}, -2.0, thrust::maximum<double>());
  return greatest * thrust::inner_product(x.begin(), x.end(), w.begin(), rate);
}

// It does not commute: each step is y -> scale * y + shift.
struct Step {
  double scale, shift;
};
struct Then {
  __host__ __device__ Step operator()(Step a, Step b) const { return {a.scale * b.scale, b.scale * a.shift + b.shift}; }
};
struct Pair {
  __host__ __device__ Step operator()(double scale, double shift) const { return {scale, shift}; }
};
struct Shift {
  __host__ __device__ double operator()(Step step) const { return step.shift; }
};

void recurrence(Doubles& y, const Doubles& x, const Doubles& w, double rate) {
  thrust::device_vector<Step> steps(x.size());
  thrust::transform(w.begin(), w.end(), x.begin(), steps.begin(), Pair());
  thrust::exclusive_scan(steps.begin(), steps.end(), steps.begin(), Step{1, rate}, Then());
  thrust::transform(steps.begin(), steps.end(), y.begin(), Shift());
}

int segments(Doubles& y, const Doubles& x, const Keys& keys) {
  Keys sorted = keys, heads(keys.size());
  Doubles values = x;
  thrust::stable_sort_by_key(sorted.begin(), sorted.end(), values.begin(), thrust::greater<int>());
  return thrust::reduce_by_key(sorted.begin(), sorted.end(), values.begin(), heads.begin(), y.begin()).first - heads.begin();
}

void scans_by_key(Doubles& y, const Doubles& x, const Keys& keys, double rate) {
  thrust::inclusive_scan_by_key(keys.begin(), keys.end(), x.begin(), y.begin());
  thrust::exclusive_scan_by_key(keys.begin(), keys.end(), y.begin(), y.begin(), rate);
}

struct Nearer {
  __host__ __device__ bool operator()(double a, double b) const { return fabs(a) < fabs(b); }
};

void gaps(Doubles& y, const Doubles& x) {
  y = x;
  thrust::sort(y.begin(), y.end());
  thrust::adjacent_difference(y.begin(), y.end(), y.begin());
  thrust::sort(y.begin(), y.end(), Nearer());
}

struct AddProduct {
  template <class Tuple>
  __host__ __device__ void operator()(Tuple all) const { thrust::get<0>(all) += thrust::get<1>(all) * thrust::get<2>(all); }
};

double vectors(Doubles& y, Doubles& z, const std::vector<double>& x, thrust::host_vector<double>& w, double rate) {
  using namespace thrust::placeholders;
  Doubles own = x;
  own.push_back(rate);
  own[0] *= own.back();
  own.pop_back();
  thrust::transform(own.rbegin(), own.rend(), thrust::make_constant_iterator(rate), y.begin(), _1 * _2 + 1);
  const auto zipped = thrust::make_zip_iterator(thrust::make_tuple(z.begin(), y.begin(), thrust::make_counting_iterator(0)));
  thrust::for_each(zipped, zipped + y.size(), AddProduct());
  y.swap(z);
  const thrust::host_vector<double> back = y;
  thrust::inclusive_scan(back.begin(), back.end(), w.begin());
  return *thrust::max_element(z.begin(), z.end()) + thrust::reduce(w.begin(), w.end());
}

// As a splatting pipeline does: offsets from a scan, then a sort by depth.
float device_wide(float* y, const float* x, const float* depths, int n) {
  thrust::device_vector<float> keys(depths, depths + n), sorted_keys(n), values(x, x + n), sorted(n), total(1);
  const auto raw = [](thrust::device_vector<float>& v) { return thrust::raw_pointer_cast(v.data()); };
  size_t bytes[3] = {};
  void* storage = nullptr;
  for (int round = 0; round < 2; ++round) {
    cub::DeviceRadixSort::SortPairs(storage, bytes[0], raw(keys), raw(sorted_keys), raw(values), raw(sorted), n);
    cub::DeviceScan::InclusiveSum(storage, bytes[1], raw(sorted), raw(values), n);
    cub::DeviceReduce::Max(storage, bytes[2], raw(values), raw(total), n);
    if (!round) cudaMalloc(&storage, bytes[0] + bytes[1] + bytes[2]);
  }
  cudaFree(storage);
  thrust::copy(values.begin(), values.end(), y);
  return total[0];
}
