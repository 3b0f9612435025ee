#include <math_constants.h>
#include <cstring>
// The real constants are made by functions that only a device has.
template <class To, class From> __host__ __device__ To from_bits(From bits) {
  To value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
#define __int_as_float from_bits<float>
#define __longlong_as_double from_bits<double>
// Probes
signbit(CUDART_NAN)
signbit(CUDART_NAN_F)
