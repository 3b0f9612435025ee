// What the parser sees of Clad: enough to find each gradient's launches, and what a custom pushforward returns.
#pragma once
#pragma clang system_header

#define __CLAD__ 1
#define CUDA_HOST_DEVICE __host__ __device__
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

struct Derivative {
  template <class... Arguments> void execute_kernel(dim3 grid, dim3 block, Arguments&&...) const;
  template <class... Arguments> __host__ __device__ double execute(Arguments&&...) const;
  template <class... Arguments> __host__ __device__ double operator()(Arguments&&...) const;
  const char* getCode() const;
  void dump() const;
};

template <class T> struct array_ref {
  __host__ __device__ array_ref(T* first = nullptr, size_t count = 1) : first(first), count(count) {}
  __host__ __device__ size_t size() const { return count; }
  __host__ __device__ T* ptr() const { return first; }
  __host__ __device__ T& operator[](long at) const { return first[at]; }
  __host__ __device__ T& operator*() const { return *first; }
  T* first;
  size_t count;
};

template <class T> struct matrix {
  matrix(size_t rows, size_t columns, T value = {});
  size_t rows() const;
  size_t cols() const;
  array_ref<T> operator[](size_t row);
  T& operator()(size_t row, size_t column);
};

// An instance's body names the method of an object, which the tree otherwise hides in a lambda.
#define __RG_DERIVES(name, Derived) \
  template <unsigned... options, class F, class Names = const char*> \
  __host__ __device__ Derived name(F&& function, Names names = "") { \
    using Object = __remove_pointer(__remove_reference_t(F)); \
    if constexpr (__is_class(Object)) (void)&Object::operator(); \
    return {}; \
  }
__RG_DERIVES(gradient, Gradient)
__RG_DERIVES(differentiate, Derivative)
__RG_DERIVES(hessian, Gradient)
__RG_DERIVES(jacobian, Gradient)
}
namespace retrograde { using clad::ValueAndPushforward; }
