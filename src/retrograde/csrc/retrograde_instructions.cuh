// Instructions that C++ has no sure spelling for. A kernel's text holds each paragraph that it needs.
#pragma once

#ifndef RG_QUOTIENT
#define RG_QUOTIENT
// a / b to 2 ulp, over the whole range. It has no branch, and quotients by one number share their reciprocal.
__device__ __forceinline__ float rg_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif  // __CUDA_ARCH__
}
#endif

#ifndef RG_STORE_WHOLE
#define RG_STORE_WHOLE
// Stores 16 bytes at once. In some loops the compiler would store a pack's 16-bit parts one by one.
template <class Pack>
__device__ __forceinline__ void rg_store_whole(Pack* address, Pack value) {
#if defined(__CUDA_ARCH__) && (defined(__SIZEOF_INT128__) || defined(__CUDACC_RTC_INT128__))
  const auto parts = rg::bit_cast<rg::Pack<unsigned short, 8>>(value);
  unsigned long long words[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const unsigned short* own = parts.v + 4 * i;
    asm("{ .reg .b32 a, b; mov.b32 a, {%1, %2}; mov.b32 b, {%3, %4}; mov.b64 %0, {a, b}; }"
        : "=l"(words[i]) : "h"(own[0]), "h"(own[1]), "h"(own[2]), "h"(own[3]));
  }
  *reinterpret_cast<unsigned __int128*>(address) = (unsigned __int128)words[1] << 64 | words[0];
#else
  *address = value;
#endif  // __CUDA_ARCH__
}
#endif
