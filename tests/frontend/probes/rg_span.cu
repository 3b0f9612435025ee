#include <cuda/std/array>
#include <cuda/std/span>
using cuda::std::span;
// Probes
// @part: first(2), last(2), subspan(1), subspan(1,1)
{ float x[] = {f, f2, f3}; auto s = span<const float>(x, 3).@part; return make_float4(s.front(), s.back(), s[0], s.size_bytes()); }
{ float x[] = {f, f2, f3}, sum = 0; for (float one : span(x)) sum += one; return sum; }
{ float x[] = {f, f2}; span<float> s(x, x + 2); span<const float> t = s; return make_float3(*t.data(), t.end() - t.begin(), t.size()); }
{ cuda::std::array<float, 2> a{f, f2}; return span<float, 2>(a)[1]; }
make_int3(sizeof(span<float>), sizeof(span<float, 3>), span<int>().empty())
span<float>::extent == cuda::std::dynamic_extent
// @member: element_type, value_type, size_type
type span<const float>::@member()
