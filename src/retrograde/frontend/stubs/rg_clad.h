// What the parser sees of Clad: enough to find each gradient's launches, and what a custom pushforward returns.
#pragma once
#pragma clang system_header

#define __CLAD__ 1
#define CLAD_NONDIFFERENTIABLE __attribute__((annotate("non_differentiable")))
#define CLAD_NONDIFFERENTIABLE_TYPE(...) namespace clad { template <> class CLAD_NONDIFFERENTIABLE Tag<__VA_ARGS__> {}; }

namespace clad {
template <class T> class Tag {};

template <class T, class U> struct ValueAndPushforward {
  T value;
  U pushforward;
};

enum opts : unsigned { use_enzyme, vector_mode, enable_tbr, disable_tbr, enable_va, disable_va, enable_ua, disable_ua };

struct Gradient {
  template <class... Arguments> void execute_kernel(dim3 grid, dim3 block, Arguments&&...) const;
  template <class... Arguments> __host__ __device__ void execute(Arguments&&...) const;
  template <class... Arguments> __host__ __device__ void operator()(Arguments&&...) const;
  const char* getCode() const;
  void dump() const;
};

template <unsigned... options, class F, class Names = const char*>
__host__ __device__ Gradient gradient(F function, Names names = "");
}
namespace retrograde { using clad::ValueAndPushforward; }
