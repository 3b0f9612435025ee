#include <array>
#include <cuda/std/array>
#include <cuda/std/tuple>
#include <thrust/pair.h>
#include <thrust/swap.h>
#include <thrust/tuple.h>
#include <tuple>
// Probes
// @in: std, cuda::std, thrust
type @in::pair<char, double>()
type @in::tuple<float, double>()
type std::array<float, 3>()
type cuda::std::array<float, 3>()
@in::make_pair(i, f).second
@in::get<1>(@in::make_tuple(i, f, d)) + 0
@in::make_pair(i, f) < @in::make_pair(i, f2)
{ float a; int b; thrust::tie(a, b) = thrust::make_tuple(d, f2); return make_float2(a, b); }
{ float a = f, b = f2; thrust::swap(a, b); return make_float2(a, b); }
{ std::array<float, 3> a{f, f2}; return make_float4(a[0], a.back(), a.size(), std::get<1>(a)); }
