// cuRAND's device interface for Philox4x32-10 (Salmon et al., 2011) and XORWOW (Marsaglia, 2003).
// The states have cuRAND's layouts, and the draws are cuRAND's.
#pragma once
#pragma clang system_header
#include <rg_xorwow_jumps.h>

typedef struct curandStateXORWOW {
  unsigned d, v[5];
  int boxmuller_flag, boxmuller_flag_double;
  float boxmuller_extra;
  double boxmuller_extra_double;
} curandStateXORWOW_t, curandState_t, curandState;

typedef struct curandStatePhilox4_32_10 {
  uint4 ctr, output;
  uint2 key;
  unsigned STATE;  // how much of `output` is used up
  int boxmuller_flag, boxmuller_flag_double;
  float boxmuller_extra;
  double boxmuller_extra_double;
} curandStatePhilox4_32_10_t;

RG_FUNCTION uint4 curand_Philox4x32_10(uint4 c, uint2 key) {
  const unsigned first = 0xD2511F53, second = 0xCD9E8D57;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    c = make_uint4(__umulhi(second, c.z) ^ c.y ^ key.x, second * c.z, __umulhi(first, c.x) ^ c.w ^ key.y, first * c.x);
    key.x += 0x9E3779B9, key.y += 0xBB67AE85;
  }
  return c;
}

namespace __rg_curand {

using Philox = curandStatePhilox4_32_10;
using Xorwow = curandStateXORWOW;
using Wide = unsigned long long;

// Adds `high * 2^64 + low` to the counter, and draws the four words there.
RG_FUNCTION void advance(Philox* state, Wide low, Wide high) {
  uint4 c = state->ctr;
  Wide bottom = (Wide(c.y) << 32 | c.x) + low, top = (Wide(c.w) << 32 | c.z) + high + (bottom < low);
  state->ctr = make_uint4(bottom, bottom >> 32, top, top >> 32);
  state->output = curand_Philox4x32_10(state->ctr, state->key);
}

RG_FUNCTION void shift(unsigned (&v)[5]) {
  unsigned t = v[0] ^ v[0] >> 2;
  v[0] = v[1], v[1] = v[2], v[2] = v[3], v[3] = v[4];
  v[4] ^= v[4] << 4 ^ t ^ t << 1;
}

// Takes `count * 2^power` steps. The step is linear over bits, so a jump is a sum of the next 160 states.
RG_FUNCTION void jump(Xorwow* state, Wide count, int power) {
  unsigned v[5] = {state->v[0], state->v[1], state->v[2], state->v[3], state->v[4]};
  for (; count; count >>= 1, ++power) {
    if (!(count & 1)) continue;
    unsigned sum[5] = {};
    for (int term = 0; term < 160; ++term) {
      unsigned mask = 0 - (__rg_xorwow_jumps[5 * power + term / 32] >> term % 32 & 1);
#pragma unroll
      for (int i = 0; i < 5; ++i) sum[i] ^= v[i] & mask;
      shift(v);
    }
    memcpy(v, sum, sizeof v);
  }
  memcpy(state->v, v, sizeof v);
}

template <class State> RG_FUNCTION void forget_spare_normals(State* state) {
  state->boxmuller_flag = state->boxmuller_flag_double = 0;
  state->boxmuller_extra = 0, state->boxmuller_extra_double = 0;
}

// In (0, 1].
RG_FUNCTION float uniform(unsigned x) { return fmaf(x, 0x1p-32f, 0x1p-33f); }
RG_FUNCTION double uniform(unsigned x, unsigned y) { return fma(double(x ^ Wide(y) << 21), 0x1p-53, 0x1p-54); }

// Box and Muller's transform.
RG_FUNCTION float2 normals(unsigned x, unsigned y) {
  const float step = 0x1p-32f * 6.2831855f;
  float radius = sqrtf(-2 * logf(uniform(x))), angle = fmaf(y, step, step / 2);
  return {radius * __sinf(angle), radius * __cosf(angle)};
}
RG_FUNCTION double2 normals(uint4 bits) {
  double radius = sqrt(-2 * log(uniform(bits.x, bits.y))), half_turns = 2 * uniform(bits.z, bits.w);
  return {radius * sinpi(half_turns), radius * cospi(half_turns)};
}

}

RG_FUNCTION void skipahead_sequence(unsigned long long n, curandState* state) { __rg_curand::jump(state, n, 67); }
RG_FUNCTION void skipahead(unsigned long long n, curandState* state) {
  __rg_curand::jump(state, n, 0);
  state->d += 362437 * unsigned(n);
}
RG_FUNCTION void curand_init(unsigned long long seed, unsigned long long sequence, unsigned long long offset, curandState* state) {
  unsigned low = 1099087573u * (unsigned(seed) ^ 0xaad26b49), high = 2591861531u * (unsigned(seed >> 32) ^ 0xf7dcefdd);
  state->d = 6615241 + low + high;
  state->v[0] = 123456789 + low, state->v[1] = 362436069 ^ low, state->v[2] = 521288629 + high;
  state->v[3] = 88675123 ^ high, state->v[4] = 5783321 + low;
  skipahead_sequence(sequence, state);
  skipahead(offset, state);
  __rg_curand::forget_spare_normals(state);
}
RG_FUNCTION unsigned curand(curandState* state) {
  __rg_curand::shift(state->v);
  return state->v[4] + (state->d += 362437);
}

RG_FUNCTION void skipahead_sequence(unsigned long long n, __rg_curand::Philox* state) { __rg_curand::advance(state, 0, n); }
RG_FUNCTION void skipahead(unsigned long long n, __rg_curand::Philox* state) {
  unsigned used = state->STATE + n % 4;
  state->STATE = used % 4;
  __rg_curand::advance(state, n / 4 + used / 4, 0);
}
RG_FUNCTION void curand_init(unsigned long long seed, unsigned long long sequence, unsigned long long offset, __rg_curand::Philox* state) {
  state->ctr = make_uint4(0, 0, sequence, sequence >> 32), state->key = make_uint2(seed, seed >> 32), state->STATE = 0;
  skipahead(offset, state);
  __rg_curand::forget_spare_normals(state);
}
RG_FUNCTION unsigned curand(__rg_curand::Philox* state) {
  uint4 words = state->output;
  unsigned used = state->STATE;
  state->STATE = (used + 1) % 4;
  if (used == 3) __rg_curand::advance(state, 1, 0);
  return used == 0 ? +words.x : used == 1 ? +words.y : used == 2 ? +words.z : +words.w;
}
RG_FUNCTION uint4 curand4(__rg_curand::Philox* state) {
  uint4 a = state->output;
  __rg_curand::advance(state, 1, 0);
  uint4 b = state->output;
  unsigned used = state->STATE;
  return used == 0   ? make_uint4(a.x, a.y, a.z, a.w)
         : used == 1 ? make_uint4(a.y, a.z, a.w, b.x)
         : used == 2 ? make_uint4(a.z, a.w, b.x, b.y)
                     : make_uint4(a.w, b.x, b.y, b.z);
}

template <class State> RG_FUNCTION float curand_uniform(State* state) { return __rg_curand::uniform(curand(state)); }
RG_FUNCTION double curand_uniform_double(__rg_curand::Philox* state) { return (curand(state) + 1.0) * 0x1p-32; }
RG_FUNCTION double curand_uniform_double(curandState* state) {
  unsigned x = curand(state);
  return __rg_curand::uniform(x, curand(state));
}
RG_FUNCTION float4 curand_uniform4(__rg_curand::Philox* state) {
  using __rg_curand::uniform;
  uint4 bits = curand4(state);
  return {uniform(bits.x), uniform(bits.y), uniform(bits.z), uniform(bits.w)};
}
RG_FUNCTION double2 curand_uniform2_double(__rg_curand::Philox* state) {
  uint4 bits = curand4(state);
  return {__rg_curand::uniform(bits.x, bits.y), __rg_curand::uniform(bits.z, bits.w)};
}

template <class State> RG_FUNCTION float2 curand_normal2(State* state) {
  unsigned x = curand(state);
  return __rg_curand::normals(x, curand(state));
}
RG_FUNCTION float4 curand_normal4(__rg_curand::Philox* state) {
  uint4 bits = curand4(state);
  float2 a = __rg_curand::normals(bits.x, bits.y), b = __rg_curand::normals(bits.z, bits.w);
  return {a.x, a.y, b.x, b.y};
}
RG_FUNCTION double2 curand_normal2_double(__rg_curand::Philox* state) { return __rg_curand::normals(curand4(state)); }
RG_FUNCTION double2 curand_normal2_double(curandState* state) {
  return __rg_curand::normals(uint4{curand(state), curand(state), curand(state), curand(state)});
}

// A pair is drawn at a time. Its second is kept for the next call of the same kind, which the flag names.
#define RG_PAIRWISE(T, suffix, kind, transform)                     \
  T result = state->boxmuller_extra##suffix;                        \
  bool is_kept = state->boxmuller_flag##suffix == kind;             \
  if (!is_kept) {                                                   \
    T##2 pair = curand_normal2##suffix(state);                      \
    result = transform(pair.x);                                     \
    state->boxmuller_extra##suffix = transform(pair.y);             \
  }                                                                 \
  state->boxmuller_flag##suffix = is_kept ? 0 : kind;               \
  return result;
#define RG_LOG_NORMAL(z) exp(mean + deviation * z)
#define RG_NORMALS(T, suffix)                                                                               \
  template <class State> RG_FUNCTION T curand_normal##suffix(State* state) { RG_PAIRWISE(T, suffix, 1, +) } \
  template <class State> RG_FUNCTION T curand_log_normal##suffix(State* state, T mean, T deviation) {       \
    RG_PAIRWISE(T, suffix, 2, RG_LOG_NORMAL)                                                                \
  }
RG_NORMALS(float, )
RG_NORMALS(double, _double)
#undef RG_PAIRWISE
#undef RG_LOG_NORMAL
#undef RG_NORMALS
