// CUB's device-wide reductions, scans and sorts, over the primitives of parallel.h. They find their own scratch.
#pragma once
#pragma clang system_header
#include "thrust_algorithms.h"

namespace cub {

template <class T> struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() {}
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

// With no storage, a call only says how much it needs.
#define RG_DEVICE_WIDE(name, parameters, ...)                                               \
  static cudaError_t name(void* storage, size_t& bytes, RG_LISTED parameters, cudaStream_t = 0) { \
    if (storage) { __VA_ARGS__; } else bytes = 1;                                           \
    return cudaSuccess;                                                                     \
  }
#define RG_LISTED(...) __VA_ARGS__
#define RG_RANGE template <class In, class Out, class N>
#define RG_VALUE(It) thrust::detail::Value<It>

struct DeviceReduce {
  template <class In, class Out, class N, class Op, class T>
  RG_DEVICE_WIDE(Reduce, (In in, Out out, N count, Op op, T start), reduce(in, out, count, op, start))
  template <class In, class Out, class N, class Op, class F, class T>
  RG_DEVICE_WIDE(TransformReduce, (In in, Out out, N count, Op op, F f, T start), reduce(thrust::make_transform_iterator(in, f), out, count, op, start))
  RG_RANGE RG_DEVICE_WIDE(Sum, (In in, Out out, N count), reduce(in, out, count, cub::Sum(), RG_VALUE(Out)()))
  RG_RANGE RG_DEVICE_WIDE(Min, (In in, Out out, N count), reduce(in, out, count, cub::Min(), std::numeric_limits<RG_VALUE(In)>::max()))
  RG_RANGE RG_DEVICE_WIDE(Max, (In in, Out out, N count), reduce(in, out, count, cub::Max(), std::numeric_limits<RG_VALUE(In)>::lowest()))

 private:
  template <class In, class Out, class Op, class Given> static void reduce(In in, Out out, ptrdiff_t count, Op op, Given start) {
    using T = std::decay_t<decltype(op(start, std::declval<RG_VALUE(In)>()))>;
    if (!count) return thrust::detail::fill<true>(out, out + 1, start);
    __rg_parallel::Buffer<T> result(1);
    __rg_parallel::launch_reduce(result.data, count, thrust::detail::raw(in), op, __rg_parallel::Start<T>{true, T(start)});
    thrust::detail::copy<true>(thrust::device_ptr<T>(result.data), thrust::device_ptr<T>(result.data + 1), out);
  }
};

struct DeviceScan {
  template <class In, class Out, class Op, class N>
  RG_DEVICE_WIDE(InclusiveScan, (In in, Out out, Op op, N count), scan(in, out, count, op, true, RG_VALUE(In)()))
  template <class In, class Out, class Op, class T, class N>
  RG_DEVICE_WIDE(ExclusiveScan, (In in, Out out, Op op, T start, N count), scan(in, out, count, op, false, start))
  RG_RANGE RG_DEVICE_WIDE(InclusiveSum, (In in, Out out, N count), scan(in, out, count, cub::Sum(), true, RG_VALUE(In)()))
  RG_RANGE RG_DEVICE_WIDE(ExclusiveSum, (In in, Out out, N count), scan(in, out, count, cub::Sum(), false, RG_VALUE(In)()))
  template <class It, class N, class = std::enable_if_t<std::is_integral_v<N>>>
  RG_DEVICE_WIDE(InclusiveSum, (It data, N count), InclusiveSum(storage, bytes, data, data, count))
  template <class It, class N, class = std::enable_if_t<std::is_integral_v<N>>>
  RG_DEVICE_WIDE(ExclusiveSum, (It data, N count), ExclusiveSum(storage, bytes, data, data, count))

 private:
  // Unlike Thrust's, it sums in the type that `op` gives.
  template <class In, class Out, class Op, class Given> static void scan(In in, Out out, ptrdiff_t count, Op op, bool is_inclusive, Given start) {
    using T = std::decay_t<decltype(op(start, std::declval<RG_VALUE(In)>()))>;
    const __rg_parallel::Store<thrust::detail::Raw<Out>> store = {thrust::detail::raw(out), is_inclusive};
    __rg_parallel::scan<true>(count, thrust::detail::raw(in), store, op, __rg_parallel::Start<T>{!is_inclusive, T(start)});
  }
};

struct DeviceRadixSort {
#define RG_BITS int first_bit = 0, int end_bit = 8 * sizeof(Key)
#define RG_SORTS(Order, descends)                                                                                          \
  template <class Key, class T, class N>                                                                                   \
  RG_DEVICE_WIDE(SortPairs##Order, (const Key* keys, Key* keys_out, const T* in, T* out, N count, RG_BITS),                \
                 sort(keys, keys_out, in, out, count, descends, first_bit, end_bit))                                       \
  template <class Key, class N>                                                                                            \
  RG_DEVICE_WIDE(SortKeys##Order, (const Key* keys, Key* keys_out, N count, RG_BITS),                                      \
                 sort<Key, void>(keys, keys_out, nullptr, nullptr, count, descends, first_bit, end_bit))                   \
  template <class Key, class T, class N>                                                                                   \
  RG_DEVICE_WIDE(SortPairs##Order, (DoubleBuffer<Key>& keys, DoubleBuffer<T>& values, N count, RG_BITS),                   \
                 sort(keys.Current(), keys.Alternate(), values.Current(), values.Alternate(), count, descends, first_bit, end_bit), \
                 keys.selector ^= 1, values.selector ^= 1)                                                                 \
  template <class Key, class N>                                                                                            \
  RG_DEVICE_WIDE(SortKeys##Order, (DoubleBuffer<Key>& keys, N count, RG_BITS),                                             \
                 sort<Key, void>(keys.Current(), keys.Alternate(), nullptr, nullptr, count, descends, first_bit, end_bit), \
                 keys.selector ^= 1)
  RG_SORTS(, false) RG_SORTS(Descending, true)
#undef RG_SORTS
#undef RG_BITS

 private:
  template <class Key, class T>
  static void sort(const Key* keys, Key* keys_out, const T* in, T* out, ptrdiff_t count, bool descends, int first_bit, int end_bit) {
    static_assert(std::is_arithmetic_v<Key>, "the keys must be integers, floats or doubles");
    __rg_parallel::Buffer<int> order(count);
    __rg_parallel::order_by_bits<Key>(order, count, keys, descends, first_bit, end_bit);
    __rg_parallel::gather<true>(keys_out, count, keys, order.data);
    if constexpr (!std::is_void_v<T>) __rg_parallel::gather<true>(out, count, in, order.data);
  }
};

#undef RG_VALUE
#undef RG_RANGE
#undef RG_LISTED
#undef RG_DEVICE_WIDE

}
