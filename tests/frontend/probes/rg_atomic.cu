#include <cuda/atomic>
template <class T> __device__ T& cell(T value) {
  __shared__ T cells[64];
  return cells[threadIdx.x] = value;
}
template <class T> using Ref = cuda::atomic_ref<T, cuda::thread_scope_block>;
// Probes
// @T: int, unsigned, long, float, double
// @change: fetch_add(3), fetch_sub(3), exchange(3), fetch_max(3), fetch_min(3), operator+=(3), operator-=(3), operator=(3), operator++(), operator--(), operator++(0), operator--(0), fetch_and(3), fetch_or(3), fetch_xor(3)
{ Ref<@T> a(cell<@T>(6)); const @T given = a.@change; return make_double2(given, a.load()); }
// @compare: compare_exchange_strong, compare_exchange_weak
{ Ref<int> a(cell(6)); int seen = 5; const bool first = a.@compare(seen, 7), second = a.@compare(seen, 8); return make_int4(first, second, seen, a); }
// @order: memory_order_relaxed, memory_order_consume, memory_order_acquire, memory_order_release, memory_order_acq_rel, memory_order_seq_cst
{ cuda::std::atomic_ref<float> a(cell(f)); a.store(f2); a.fetch_add(f, cuda::memory_order(cuda::std::@order)); return a.load(); }
{ auto& a = reinterpret_cast<cuda::atomic<float>&>(cell(f)); a += f2; return make_float2(a, sizeof a); }
// @scope: thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread
int(cuda::thread_scope(cuda::@scope))
