// The four parallel primitives that Thrust's and CUB's device-wide algorithms are made of: a map, a reduction, a scan
// and a sort. They are plain kernels and launches, so they are differentiated as the user's own are.
//
// Each has a serial form too, for `on_device = false`. An input is anything with `operator[]`.
#pragma once
#pragma clang system_header
#include "../rg_cub.h"

namespace __rg_parallel {

constexpr int threads = 512, items = 8, tile = threads * items;

// Kernels count in `int`, and may look one tile past the end.
inline int tiles_for(ptrdiff_t count, int size) {
  if (count < 0 || count > 2147483647 - tile) __rg_fail("this range must have between 0 and 2147479551 elements");
  return (count + size - 1) / size;
}

template <class T, bool on_device = true> struct Buffer {
  T* data;
  explicit Buffer(size_t count) : data((T*)(on_device ? __rg_allocate_on_device(count * sizeof(T)) : malloc(count * sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
};

template <class T> T fetch(const T* place) {
  T value;
  __rg_copy(&value, place, sizeof(T));
  return value;
}

template <class T> RG_FUNCTION void exchange(T*& a, T*& b) {
  T* const kept = a;
  a = b, b = kept;
}

template <class At> struct Computed {
  At at;
  RG_FUNCTION decltype(auto) operator[](ptrdiff_t i) const { return at(i); }
};
template <class At> RG_FUNCTION Computed<At> computed(At at) { return {at}; }

// Pointers to what is and is not const then share their kernels.
template <class In> RG_FUNCTION In read_only(In in) { return in; }
template <class T> RG_FUNCTION const T* read_only(T* in) { return in; }

// Map

template <class Step> __global__ void map(int count, Step step) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < count) step(i);
}

template <class Step> void launch_map(ptrdiff_t count, Step step) {
  if (const int blocks = tiles_for(count, 256)) map<<<blocks, 256>>>(count, step);
}

template <bool on_device, class Step> RG_FUNCTION void each(ptrdiff_t count, Step step) {
  if constexpr (on_device) launch_map(count, step);
  else for (ptrdiff_t i = 0; i < count; ++i) step(i);
}

// Reduction and scan. Both keep the elements' order, so `op` need only be associative, and needs no identity.

template <class T> struct Start {
  bool is_given;
  T value;
};

template <class T, class In, class Op> __global__ void reduce_tiles(T* totals, int count, In in, Op op, Start<T> start) {
  const int first = blockIdx.x * tile + threadIdx.x * items;
  T total = T();
#pragma unroll
  for (int k = 0; k < items; ++k)
    if (first + k < count) {
      const T item = in[first + k];
      if (k) total = op(total, item);
      else if (start.is_given && !first) total = op(start.value, item);
      else total = item;
    }
  total = cub::BlockReduce<T, threads>().Reduce(total, op, (count - int(blockIdx.x) * tile + items - 1) / items);
  if (!threadIdx.x) totals[blockIdx.x] = total;
}

// Leaves the result on the device. There must be some elements.
template <class T, class In, class Op> void launch_reduce(T* result, ptrdiff_t count, In in, Op op, Start<T> start) {
  int left = tiles_for(count, tile);
  Buffer<T> one(left), other(tiles_for(left, tile));
  T *from = one.data, *to = other.data;
  reduce_tiles<<<left, threads>>>(left > 1 ? from : result, int(count), read_only(in), op, start);
  while (left > 1) {
    const int fewer = tiles_for(left, tile);
    reduce_tiles<<<fewer, threads>>>(fewer > 1 ? to : result, left, read_only(from), op, Start<T>{false, T()});
    exchange(from, to), left = fewer;
  }
}

template <class T, class In, class Op> T reduce_on_device(ptrdiff_t count, In in, Op op, Start<T> start) {
  if (!count) return start.value;
  Buffer<T> result(1);
  launch_reduce(result.data, count, in, op, start);
  return fetch(result.data);
}

template <bool on_device, class T, class In, class Op> RG_FUNCTION T reduce(ptrdiff_t count, In in, Op op, T total) {
  if constexpr (on_device) return reduce_on_device(count, in, op, Start<T>{true, total});
  else for (ptrdiff_t i = 0; i < count; ++i) total = op(total, in[i]);
  return total;
}

// A scan hands each position what it has summed before that element, and with it.
template <class Out> struct Store {
  Out out;
  bool is_inclusive;
  template <class T> RG_FUNCTION void operator()(ptrdiff_t i, const T& before, const T& with) const {
    const T value = is_inclusive ? T(with) : T(before);
    out[i] = value;
  }
};

// `carries` is the inclusive scan of the tiles' totals. Each thread reads before it writes, so a scan may be in place.
template <class T, class In, class Write, class Op>
__global__ void scan_tiles(Write write, int count, In in, Op op, Start<T> start, const T* carries) {
  const int first = blockIdx.x * tile + threadIdx.x * items;
  T own[items], total = T(), before, whole;
#pragma unroll
  for (int k = 0; k < items; ++k) {
    own[k] = T();
    if (first + k < count) own[k] = in[first + k], total = k ? T(op(total, own[k])) : T(own[k]);
  }
  if (blockIdx.x) start = {true, carries[blockIdx.x - 1]};
  cub::BlockScan<T, threads>().ExclusiveScan(total, before, op, whole);
  if (!threadIdx.x) before = start.value;
  else if (start.is_given) before = op(start.value, before);
#pragma unroll
  for (int k = 0; k < items; ++k)
    if (first + k < count) {
      const T with = k || threadIdx.x || start.is_given ? T(op(before, own[k])) : T(own[k]);
      write(first + k, before, with), before = with;
    }
}

template <int levels, class T, class In, class Write, class Op>
void launch_scan(ptrdiff_t count, In in, Write write, Op op, Start<T> start) {
  const int tiles = tiles_for(count, tile);
  Buffer<T> carries(tiles);
  if constexpr (levels > 1)
    if (tiles > 1) {
      Buffer<T> totals(tiles);
      reduce_tiles<<<tiles, threads>>>(totals.data, int(count), in, op, start);
      launch_scan<levels - 1>(tiles, read_only(totals.data), Store<T*>{carries.data, true}, op, Start<T>{false, T()});
    }
  if (tiles) scan_tiles<<<tiles, threads>>>(write, int(count), in, op, start, read_only(carries.data));
}

template <bool on_device, class T, class In, class Write, class Op>
RG_FUNCTION void scan(ptrdiff_t count, In in, Write write, Op op, Start<T> start) {
  if constexpr (on_device) {
    launch_scan<3>(count, read_only(in), write, op, start);  // three levels of tiles cover any `int`
  } else {
    for (ptrdiff_t i = 0; i < count; ++i) {
      const T item = in[i], with = i || start.is_given ? T(op(start.value, item)) : T(item);
      write(i, start.value, with), start.value = with;
    }
  }
}

// Sort. It finds the order as integers, so a gradient sees only the gather that follows. Both kinds are stable.

constexpr int digits = 256, sorting_warps = digits / 32, rounds = 12, sorting_tile = digits * rounds;

template <class Key> using Bits = std::conditional_t<sizeof(Key) <= 4, unsigned, unsigned long long>;

template <class Key> RG_FUNCTION Bits<Key> ordered_bits(Key key) {
  constexpr Bits<Key> top = Bits<Key>(1) << (8 * sizeof(Key) - 1);
  if constexpr (std::is_floating_point_v<Key>) {
    const Bits<Key> bits = __rg_bitcast<Bits<Key>>(key);
    return bits == top ? +top : bits & top ? ~bits : bits | top;  // the two zeros tie
  } else {
    return Bits<Key>(key) ^ (std::is_signed_v<Key> ? +top : 0);
  }
}

template <class Word> __global__ void count_digits(int* counts, const Word* bits, int count, int shift, int mask) {
  __shared__ int found[digits];
  found[threadIdx.x] = 0;
  __syncthreads();
  for (int k = 0; k < rounds; ++k)
    if (const int i = blockIdx.x * sorting_tile + k * digits + threadIdx.x; i < count) atomicAdd(&found[bits[i] >> shift & mask], 1);
  __syncthreads();
  counts[threadIdx.x * gridDim.x + blockIdx.x] = found[threadIdx.x];
}

// Each warp ranks its run of the tile among the keys with the same digit. `starts` is the scan of the counts.
// The tile is sorted in shared memory first, so that neighbouring threads write neighbouring places.
template <class Word>
__global__ void move_by_digit(Word* sorted_bits, int* sorted_order, const Word* bits, const int* order, const int* starts,
                              int count, int shift, int mask) {
  __shared__ int next[sorting_warps][digits + 1];  // the last is for positions past the end
  __shared__ int moved_by[digits], staged_order[sorting_tile];
  __shared__ Word staged[sorting_tile];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = blockIdx.x * sorting_tile + warp * 32 * rounds + lane;
  for (int digit = lane; digit <= digits; digit += 32) next[warp][digit] = 0;
  __syncwarp();
  Word own[rounds];
  int rank[rounds];
#pragma unroll
  for (int k = 0; k < rounds; ++k) {
    const bool is_inside = first + 32 * k < count;
    own[k] = is_inside ? +bits[first + 32 * k] : 0;
    const int digit = is_inside ? int(own[k] >> shift & mask) : +digits;
    const unsigned peers = __match_any_sync(~0u, digit);
    rank[k] = next[warp][digit] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) next[warp][digit] = rank[k] + 1;
    __syncwarp();
  }
  __syncthreads();
  int start, total = 0;
  for (int other = 0; other < sorting_warps; ++other) total += next[other][threadIdx.x];
  cub::BlockScan<int, digits>().ExclusiveSum(total, start);
  moved_by[threadIdx.x] = starts[threadIdx.x * gridDim.x + blockIdx.x] - start;
  for (int other = 0; other < sorting_warps; ++other) {
    const int length = next[other][threadIdx.x];
    next[other][threadIdx.x] = start, start += length;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < rounds; ++k)
    if (first + 32 * k < count) {
      const int place = next[warp][own[k] >> shift & mask] + rank[k];
      staged[place] = own[k], staged_order[place] = order[first + 32 * k];
    }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < rounds; ++k)
    if (const int i = k * digits + threadIdx.x; int(blockIdx.x) * sorting_tile + i < count) {
      const int place = i + moved_by[staged[i] >> shift & mask];
      sorted_bits[place] = staged[i], sorted_order[place] = staged_order[i];
    }
}

// A radix sort. It leaves in `order` where each place's element comes from.
template <class Key, class In>
void order_by_bits(Buffer<int>& order, ptrdiff_t count, In keys, bool descends, int first_bit, int end_bit) {
  const int tiles = tiles_for(count, sorting_tile);
  Buffer<Bits<Key>> bits(count), sorted_bits(count);
  Buffer<int> sorted_order(count), counts(digits * tiles);
  launch_map(count, [keys, descends, bits = bits.data, order = order.data](int i) {
    const Bits<Key> word = ordered_bits<Key>(keys[i]);
    bits[i] = descends ? ~word : +word, order[i] = i;
  });
  for (int shift = first_bit; tiles && shift < end_bit; shift += 8) {
    const int mask = (1 << ::min(8, end_bit - shift)) - 1;
    count_digits<<<tiles, digits>>>(counts.data, read_only(bits.data), int(count), shift, mask);
    scan<true>(digits * tiles, counts.data, Store<int*>{counts.data, false}, cub::Sum(), Start<int>{true, 0});
    move_by_digit<<<tiles, digits>>>(sorted_bits.data, sorted_order.data, read_only(bits.data), order.data, counts.data, int(count), shift, mask);
    exchange(bits.data, sorted_bits.data), exchange(order.data, sorted_order.data);
  }
}

// A merge sort, in which each element finds its place in the other run by bisection.
template <bool on_device, class In, class Less>
void order_by_comparing(Buffer<int, on_device>& order, ptrdiff_t count, In keys, Less less) {
  Buffer<int, on_device> merged(count);
  each<on_device>(count, [order = order.data](int i) { order[i] = i; });
  for (long width = 1; width < count; width *= 2) {
    each<on_device>(count, [keys, less, count, width, from = read_only(order.data), to = merged.data](int i) mutable {
      const long run = i / width, other = ::min((run ^ 1) * width, count);
      long low = other, high = ::min(other + width, count);
      while (low < high) {
        const long middle = (low + high) / 2;
        if (run % 2 ? !less(keys[from[i]], keys[from[middle]]) : less(keys[from[middle]], keys[from[i]])) low = middle + 1;
        else high = middle;
      }
      to[i - run % 2 * width + low - other] = from[i];
    });
    exchange(order.data, merged.data);
  }
}

template <bool on_device, class Out, class In> void gather(Out out, ptrdiff_t count, In in, const int* order) {
  each<on_device>(count, [out, order, in = read_only(in)](int i) { out[i] = in[order[i]]; });
}

}
