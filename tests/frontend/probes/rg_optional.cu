#include <cuda/std/optional>
// Probes
{ return *cuda::std::optional<float>(f); }
{ cuda::std::optional<int> o = i; o.value() += 1; int was = *o; o.reset(); return was + o.has_value(); }
{ return sizeof(cuda::std::optional<double>); }
cuda::std::optional<float>().value_or(f2)
cuda::std::optional<int>(cuda::std::nullopt).has_value()
{ cuda::std::optional<float> o; o = f; return o ? *o : f2; }
