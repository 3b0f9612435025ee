// A division that generated kernels call by name. A kernel's text holds it if it needs it.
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
