// libcu++'s pipelines and barriers, for one thread or a whole block. Each copy is made at once, so to wait for one is
// only to wait for the block.
#pragma once
#pragma clang system_header
#include "rg_atomic.h"
#include "rg_groups.h"

namespace cuda {

template <size_t> struct aligned_size_t {
  size_t value;
  RG_FUNCTION constexpr explicit aligned_size_t(size_t value) : value(value) {}
  RG_FUNCTION constexpr operator size_t() const { return value; }
};

#define RG_ALL_WAIT RG_REFUSED("every thread of the block must take every step of a pipeline or a barrier; use __syncthreads")

template <thread_scope scope> struct barrier {
  using arrival_token = unsigned long long;
  unsigned long long __rg_state;
  __device__ void arrive_and_wait() { __syncthreads(); }
  RG_ALL_WAIT arrival_token arrive(ptrdiff_t = 1);
  RG_ALL_WAIT void wait(arrival_token&&) const;
  RG_ALL_WAIT void arrive_and_drop();
};
__device__ inline void init(barrier<thread_scope_block>*, ptrdiff_t count) {
  assert(count == cooperative_groups::thread_block::size() && "a barrier for part of a block is not supported");
}

enum class pipeline_role { producer, consumer };
template <thread_scope, unsigned char stages> struct pipeline_shared_state { unsigned long long __rg_state[2 * stages + 1]; };

// A stage of a block's may be filled once all have read it, and read once all have filled it.
template <thread_scope scope> struct pipeline {
  unsigned char __rg_head, __rg_tail;
  __device__ void producer_acquire() { if constexpr (scope != thread_scope_thread) __syncthreads(); }
  __device__ void producer_commit() {}
  __device__ void consumer_wait() { producer_acquire(); }
  __device__ void consumer_release() {}
  RG_ALL_WAIT bool quit();
};
RG_FUNCTION pipeline<thread_scope_thread> make_pipeline() { return {}; }
template <unsigned char stages>
RG_FUNCTION pipeline<thread_scope_block> make_pipeline(const cooperative_groups::thread_block&, pipeline_shared_state<thread_scope_block, stages>*) {
  return __syncthreads(), pipeline<thread_scope_block>();
}
template <class Group, class State, class Roles> RG_ALL_WAIT pipeline<thread_scope_block> make_pipeline(const Group&, State*, Roles);
template <unsigned char> RG_FUNCTION void pipeline_consumer_wait_prior(pipeline<thread_scope_thread>&) {}
#undef RG_ALL_WAIT

template <class Group, class To, class From, class Waiter>
RG_FUNCTION void memcpy_async(const Group& group, To* to, const From* from, size_t bytes, Waiter&) {
  using Typed = ::std::conditional_t<::std::is_void_v<To>, From, To>;
  using T = ::std::conditional_t<::std::is_void_v<Typed>, char, Typed>;
  cooperative_groups::memcpy_async(group, (T*)to, (const T*)from, bytes);
}
template <class To, class From, class Waiter> RG_FUNCTION void memcpy_async(To* to, const From* from, size_t bytes, Waiter& waiter) {
  cuda::memcpy_async(cooperative_groups::this_thread(), to, from, bytes, waiter);
}

}
