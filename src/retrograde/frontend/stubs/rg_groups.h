// Cooperative groups, over barriers and shuffles.
#pragma once
#pragma clang system_header

namespace cooperative_groups {

// A block, or a tile of at most a warp.
struct thread_group {
  using count = unsigned long long;
  unsigned tile_size;  // 0 for a block
  RG_FUNCTION count num_threads() const { return tile_size ? tile_size : blockDim.x * blockDim.y * blockDim.z; }
  RG_FUNCTION count size() const { return num_threads(); }
  RG_FUNCTION count thread_rank() const { return tile_size ? __rg_rank_in_block() % tile_size : __rg_rank_in_block(); }
  RG_FUNCTION void sync() const { tile_size ? __syncwarp(__rg_lanes(tile_size)) : __syncthreads(); }
};

struct thread_block {
  RG_FUNCTION operator thread_group() const { return {0}; }
  static RG_FUNCTION unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static RG_FUNCTION unsigned size() { return num_threads(); }
  static RG_FUNCTION unsigned thread_rank() { return __rg_rank_in_block(); }
  static RG_FUNCTION dim3 group_index() { return dim3(blockIdx.x, blockIdx.y, blockIdx.z); }
  static RG_FUNCTION dim3 thread_index() { return dim3(threadIdx.x, threadIdx.y, threadIdx.z); }
  static RG_FUNCTION dim3 dim_threads() { return dim3(blockDim.x, blockDim.y, blockDim.z); }
  static RG_FUNCTION dim3 group_dim() { return dim_threads(); }
  static RG_FUNCTION void sync() { __syncthreads(); }
};

struct grid_group {
  using count = unsigned long long;
  static RG_FUNCTION count num_blocks() { return count(gridDim.x) * gridDim.y * gridDim.z; }
  static RG_FUNCTION count block_rank() { return (count(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static RG_FUNCTION count num_threads() { return num_blocks() * thread_block::size(); }
  static RG_FUNCTION count size() { return num_threads(); }
  static RG_FUNCTION count thread_rank() { return block_rank() * thread_block::size() + __rg_rank_in_block(); }
  static RG_FUNCTION dim3 block_index() { return thread_block::group_index(); }
  static RG_FUNCTION dim3 dim_blocks() { return dim3(gridDim.x, gridDim.y, gridDim.z); }
  static RG_FUNCTION dim3 group_dim() { return dim_blocks(); }
  static RG_FUNCTION dim3 thread_index() {
    return dim3(blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y, blockIdx.z * blockDim.z + threadIdx.z);
  }
  static RG_FUNCTION dim3 dim_threads() { return dim3(gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z); }
  static RG_FUNCTION bool is_valid() { return true; }
  static RG_REFUSED("blocks may not wait for one another; split the kernel in two here") void sync();
};

RG_REFUSED("a tile may be at most a warp; reduce each warp, then use shared memory") unsigned tile_wider_than_a_warp();

template <unsigned N, class Parent = void> struct thread_block_tile {
  unsigned parent_rank, parent_size;
  RG_FUNCTION thread_block_tile(unsigned rank, unsigned size) : parent_rank(rank), parent_size(size) {}
  template <class Other>
  RG_FUNCTION thread_block_tile(const thread_block_tile<N, Other>& tile) : thread_block_tile(tile.parent_rank, tile.parent_size) {}
  RG_FUNCTION operator thread_group() const { return {N <= 32 ? N : tile_wider_than_a_warp()}; }

  static RG_FUNCTION constexpr unsigned num_threads() { return N; }
  static RG_FUNCTION constexpr unsigned size() { return N; }
  static RG_FUNCTION unsigned thread_rank() { return __rg_rank_in_block() % N; }
  RG_FUNCTION unsigned meta_group_rank() const { return parent_rank / N; }
  RG_FUNCTION unsigned meta_group_size() const { return (parent_size + N - 1) / N; }

  static RG_FUNCTION unsigned lanes() { return N <= 32 ? __rg_lanes(N) : tile_wider_than_a_warp(); }
  static RG_FUNCTION unsigned first_lane() { return __rg_rank_in_block() % 32 / N * N; }
  static RG_FUNCTION void sync() { __syncwarp(lanes()); }
  template <class T> RG_FUNCTION T shfl(T v, int rank) const { return __rg_any::__shfl_sync(lanes(), v, rank, N); }
  template <class T> RG_FUNCTION T shfl_up(T v, unsigned by) const { return __rg_any::__shfl_up_sync(lanes(), v, by, N); }
  template <class T> RG_FUNCTION T shfl_down(T v, unsigned by) const { return __rg_any::__shfl_down_sync(lanes(), v, by, N); }
  template <class T> RG_FUNCTION T shfl_xor(T v, unsigned by) const { return __rg_any::__shfl_xor_sync(lanes(), v, by, N); }
  RG_FUNCTION int any(int predicate) const { return __any_sync(lanes(), predicate); }
  RG_FUNCTION int all(int predicate) const { return __all_sync(lanes(), predicate); }
  RG_FUNCTION unsigned ballot(int predicate) const { return __ballot_sync(lanes(), predicate) >> first_lane(); }
  template <class T> RG_FUNCTION unsigned match_any(T v) const { return __match_any_sync(lanes(), v) >> first_lane(); }
};

struct cluster_group : grid_group { template <class T> static __device__ T* map_shared_rank(T*, int); };
RG_REFUSED("blocks may not work together in clusters; pass the data through global memory") cluster_group this_cluster();

using coalesced_group = thread_block_tile<32, thread_group>;
RG_REFUSED("which threads are together may differ in the backward pass; use tiled_partition") coalesced_group coalesced_threads();

RG_FUNCTION thread_block this_thread_block() { return {}; }
RG_FUNCTION grid_group this_grid() { return {}; }
RG_FUNCTION thread_block_tile<1> this_thread() { return thread_block_tile<1>(0, 1); }
RG_FUNCTION thread_group tiled_partition(thread_group, unsigned size) { return {size}; }
template <unsigned N, class Parent> RG_FUNCTION thread_block_tile<N, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<N, Parent>(parent.thread_rank(), parent.size());
}
template <class Group> RG_FUNCTION void sync(const Group& group) { group.sync(); }
template <class Group> RG_FUNCTION auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> RG_FUNCTION auto group_size(const Group& group) { return group.size(); }

// A copy is made at once, so to wait for it is only to wait for the group.
template <class Group> RG_FUNCTION void wait(const Group& group) { group.sync(); }
template <unsigned, class Group> RG_FUNCTION void wait_prior(const Group& group) { group.sync(); }
template <class Group, class T> RG_FUNCTION void memcpy_async(const Group& group, T* to, size_t room, const T* from, size_t count) {
  for (unsigned i = group.thread_rank(); i < unsigned(min(room, count)); i += unsigned(group.size())) to[i] = from[i];
}
template <class Group, class T> RG_FUNCTION void memcpy_async(const Group& group, T* to, const T* from, size_t bytes) {
  const size_t count = bytes / sizeof(T);
  assert(count * sizeof(T) == bytes && "a copy of part of an element is not supported");
  memcpy_async(group, to, count, from, count);
}

#define RG_FUNCTOR(name, result) \
  template <class T> struct name { RG_FUNCTION T operator()(T a, T b) const { return result; } };
RG_FUNCTOR(plus, a + b) RG_FUNCTOR(less, b < a ? b : a) RG_FUNCTOR(greater, a < b ? b : a)
RG_FUNCTOR(bit_and, a & b) RG_FUNCTOR(bit_or, a | b) RG_FUNCTOR(bit_xor, a ^ b)
#undef RG_FUNCTOR

template <unsigned N, class Parent, class T, class Op>
RG_FUNCTION auto reduce(const thread_block_tile<N, Parent>& tile, T value, Op op) {
  decltype(op(value, value)) total = value;
#pragma unroll
  for (unsigned by = N / 2; by > 0; by /= 2) total = op(total, tile.shfl_xor(total, by));
  return total;
}

template <unsigned N, class Parent, class T, class Op = plus<T>>
RG_FUNCTION T inclusive_scan(const thread_block_tile<N, Parent>& tile, T value, Op op = Op()) {
#pragma unroll
  for (unsigned by = 1; by < N; by *= 2) {
    T before = tile.shfl_up(value, by);
    if (tile.thread_rank() >= by) value = op(value, before);
  }
  return value;
}

template <unsigned N, class Parent, class T, class Op = plus<T>>
RG_FUNCTION T exclusive_scan(const thread_block_tile<N, Parent>& tile, T value, Op op = Op()) {
  T before = tile.shfl_up(inclusive_scan(tile, value, op), 1);
  return tile.thread_rank() == 0 ? T() : before;
}

}
