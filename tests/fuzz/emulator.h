// CUDA over dual numbers, for a host compiler. It includes nothing, so that a kernel compiles quickly.
#pragma once

#define DUAL_NUMBERS

struct real {
  double value, slope;
  real() = default;
  real(double value, double slope = 0) : value(value), slope(slope) {}
  explicit operator int() const;
};

real operator+(real, real), operator-(real, real), operator*(real, real), operator/(real, real), operator-(real);
void operator+=(real&, real), operator-=(real&, real), operator*=(real&, real);
bool operator<(real, real), operator>(real, real), operator<=(real, real), operator>=(real, real);
bool operator!=(real, real);
real sin(real), cos(real), tanh(real), atan(real), erf(real), exp(real), log(real), sqrt(real), rsqrt(real);
real fabs(real), floor(real), fmax(real, real), fmin(real, real), pow(real, real), atan2(real, real);
real fma(real, real, real);
real steeper(real);
void atomicAdd(real*, real);
inline void take_largest(real* place, real value) { if (value > *place) *place = value; }
inline void take_smallest(real* place, real value) { if (value < *place) *place = value; }
extern "C" int abs(int) noexcept;
int min(int, int), max(int, int), __popc(unsigned);

// A 16-bit float. Its operators take 16-bit operands, as CUDA's do.
struct narrow {
  real held;
  narrow() = default;
  narrow(real);
  narrow(double value) : narrow(real(value)) {}
  operator real() const { return held; }
};

void operator+=(narrow&, narrow), operator-=(narrow&, narrow), operator*=(narrow&, narrow);

namespace clad {
template <class Value, class Slope>
struct ValueAndPushforward {
  Value value;
  Slope pushforward;
};
}  // namespace clad

struct Index {
  unsigned x, y, z;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(), __syncwarp();
int __syncthreads_count(bool), __syncthreads_or(bool), __syncthreads_and(bool);
unsigned __ballot_sync(unsigned, bool);
int __any_sync(unsigned, bool), __all_sync(unsigned, bool);
real __shfl_sync(unsigned, real, int, int = 32), __shfl_xor_sync(unsigned, real, int, int = 32);
real __shfl_up_sync(unsigned, real, int, int = 32), __shfl_down_sync(unsigned, real, int, int = 32);

using size_t = decltype(sizeof 0);

#define __global__
#define __device__
#define __shared__ thread_local  // static, yet allowed after `extern`. All fibres are one thread.
