#define QUALIFIERS static inline __host__ __device__
#include <curand_kernel.h>
// A generator that has been used a little.
template <class State> __host__ __device__ State* used(State&& state, int draws) {
  curand_init(0x123456789abc, (1ull << 40) + 12345, 4099, &state);
  while (draws--) curand(&state);
  return &state;
}
template <class State> __host__ __device__ State* after_a_normal(State* state) {
  return curand_normal(state), curand_normal_double(state), state;
}
// Probes
// @State: curandState, curandStatePhilox4_32_10_t
// @draw: curand, curand4, curand_uniform, curand_uniform_double, curand_uniform4, curand_uniform2_double, curand_normal, curand_normal_double, curand_normal2, curand_normal4, curand_normal2_double
@draw(used(@State(), 3 * f))
// @spare: curand_normal, curand_normal_double
@spare(after_a_normal(used(@State(), f)))
curand_log_normal(used(@State(), i), f, f3)
curand_log_normal_double(used(@State(), i), d, d3)
// @skip: skipahead, skipahead_sequence
{ @State state; curand_init(u, 2, 3, &state), @skip(1001, &state); return curand(&state); }
