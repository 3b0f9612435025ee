// One of Thrust's algorithms each, for algorithms.py.
#include <thrust/adjacent_difference.h>
#include <thrust/copy.h>
#include <thrust/execution_policy.h>
#include <thrust/functional.h>
#include <thrust/inner_product.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/transform.h>
#include <thrust/transform_reduce.h>

struct Square {
  __host__ __device__ float operator()(float x) const { return x * x; }
};

#define CASE(name) extern "C" float name(float* y, const float* x, const float* w, int* spare, const int* keys, int n)
using thrust::device;

CASE(copy) { return thrust::copy(device, x, x + n, y), 0; }
CASE(transform) { return thrust::transform(device, x, x + n, w, y, thrust::multiplies<float>()), 0; }
CASE(reduce) { return thrust::reduce(device, x, x + n); }
CASE(transform_reduce) { return thrust::transform_reduce(device, x, x + n, Square(), 0.f, thrust::plus<float>()); }
CASE(inner_product) { return thrust::inner_product(device, x, x + n, w, 0.f); }
CASE(inclusive_scan) { return thrust::inclusive_scan(device, x, x + n, y), 0; }
CASE(adjacent_difference) { return thrust::adjacent_difference(device, x, x + n, y), 0; }
CASE(reduce_by_key) { return thrust::reduce_by_key(device, keys, keys + n, x, spare, y), 0; }
CASE(inclusive_scan_by_key) { return thrust::inclusive_scan_by_key(device, keys, keys + n, x, y), 0; }

CASE(sort_by_key) {
  thrust::copy(device, keys, keys + n, spare), thrust::copy(device, x, x + n, y);
  return thrust::stable_sort_by_key(device, spare, spare + n, y), 0;
}
