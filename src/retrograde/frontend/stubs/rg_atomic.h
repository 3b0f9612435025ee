// libcu++'s atomics, over CUDA's atomic functions.
#pragma once
#pragma clang system_header
#include "rg_std.h"

namespace cuda {
enum thread_scope { thread_scope_system = 0, thread_scope_device = 1, thread_scope_block = 2, thread_scope_thread = 10 };

namespace std {
enum memory_order {
  memory_order_relaxed, memory_order_consume, memory_order_acquire, memory_order_release, memory_order_acq_rel, memory_order_seq_cst
};
}
using std::memory_order, std::memory_order_relaxed, std::memory_order_consume, std::memory_order_acquire;
using std::memory_order_release, std::memory_order_acq_rel, std::memory_order_seq_cst;

// `Self` has `__rg_place`, the number's address.
template <class T, thread_scope scope, class Self> class __rg_atomic {
  using Word = ::std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  using Added = ::std::conditional_t<::std::is_integral_v<T> && sizeof(T) == 8, Word, T>;
  using Compared = ::std::conditional_t<sizeof(T) == 8, ::std::conditional_t<::std::is_signed_v<T>, long long, Word>, T>;

  template <class As = T> __device__ As* place() const {
    static_assert(sizeof(T) >= 4, "an atomic of fewer than four bytes is not supported");
    return (As*)static_cast<const Self*>(this)->__rg_place();
  }
  static __device__ void fence(memory_order order) {
    if (order == memory_order_relaxed) return;
    scope == thread_scope_system ? __threadfence_system() : scope == thread_scope_device ? __threadfence() : __threadfence_block();
  }
  template <class Step> static __device__ T ordered(memory_order order, Step step) {
    fence(order);
    const T old = step();
    return fence(order), old;
  }
  template <bool is_max> __device__ T extremum(T value) const {
    if constexpr (::std::is_integral_v<T>) {
      return is_max ? atomicMax(place<Compared>(), value) : atomicMin(place<Compared>(), value);
    } else {
      Word seen = __rg_bitcast<Word>(*place()), was;
      do {
        const T old = __rg_bitcast<T>(was = seen);
        seen = atomicCAS(place<Word>(), was, __rg_bitcast<Word>(is_max ? ::max(value, old) : ::min(value, old)));
      } while (seen != was);
      return __rg_bitcast<T>(seen);
    }
  }

 public:
#define RG_ATOMIC(name, ...) \
  __device__ T name(T value, memory_order order = memory_order_seq_cst) const { return ordered(order, [&] { return T(__VA_ARGS__); }); }
#define RG_SCOPED(function, As, value) \
  scope == thread_scope_system ? function##_system(place<As>(), value) : function(place<As>(), value)
  RG_ATOMIC(fetch_add, RG_SCOPED(atomicAdd, Added, Added(value)))
  RG_ATOMIC(fetch_sub, RG_SCOPED(atomicAdd, Added, -Added(value)))
  RG_ATOMIC(fetch_and, RG_SCOPED(atomicAnd, Added, Added(value)))
  RG_ATOMIC(fetch_or, RG_SCOPED(atomicOr, Added, Added(value)))
  RG_ATOMIC(fetch_xor, RG_SCOPED(atomicXor, Added, Added(value)))
  RG_ATOMIC(exchange, __rg_bitcast<T>(RG_SCOPED(atomicExch, Word, __rg_bitcast<Word>(value))))
  RG_ATOMIC(fetch_max, extremum<true>(value))
  RG_ATOMIC(fetch_min, extremum<false>(value))
#undef RG_SCOPED
#undef RG_ATOMIC

  __device__ T load(memory_order order = memory_order_seq_cst) const {
    return ordered(order, [&] { return T(*place<volatile T>()); });
  }
  __device__ void store(T value, memory_order order = memory_order_seq_cst) const { fence(order), *place<volatile T>() = value; }
  __device__ bool compare_exchange_strong(T& expected, T value, memory_order order = memory_order_seq_cst,
                                          memory_order = memory_order_relaxed) const {
    const Word wanted = __rg_bitcast<Word>(expected);
    expected = ordered(order, [&] { return __rg_bitcast<T>(atomicCAS(place<Word>(), wanted, __rg_bitcast<Word>(value))); });
    return __rg_bitcast<Word>(expected) == wanted;
  }
  template <class... Orders> __device__ bool compare_exchange_weak(T& expected, T value, Orders... orders) const {
    return compare_exchange_strong(expected, value, orders...);
  }

  __device__ operator T() const { return load(); }
  __device__ T operator=(T value) const { return store(value), value; }
  __device__ T operator+=(T value) const { return fetch_add(value) + value; }
  __device__ T operator-=(T value) const { return fetch_sub(value) - value; }
  __device__ T operator++() const { return *this += 1; }
  __device__ T operator--() const { return *this -= 1; }
  __device__ T operator++(int) const { return fetch_add(1); }
  __device__ T operator--(int) const { return fetch_sub(1); }
};

template <class T, thread_scope scope = thread_scope_system> struct atomic_ref : __rg_atomic<T, scope, atomic_ref<T, scope>> {
  RG_FUNCTION explicit atomic_ref(T& number) : __rg_number(&number) {}
  using __rg_atomic<T, scope, atomic_ref>::operator=;
  RG_FUNCTION T* __rg_place() const { return __rg_number; }
  T* __rg_number;
};

template <class T, thread_scope scope = thread_scope_system> struct RG_LAYOUT(scalar) atomic : __rg_atomic<T, scope, atomic<T, scope>> {
  atomic() = default;
  RG_FUNCTION constexpr atomic(T number) : __rg_number(number) {}
  using __rg_atomic<T, scope, atomic>::operator=;
  RG_FUNCTION const T* __rg_place() const { return &__rg_number; }
  T __rg_number;
};

namespace std {
template <class T> using atomic_ref = cuda::atomic_ref<T>;
template <class T> using atomic = cuda::atomic<T>;
}
}
