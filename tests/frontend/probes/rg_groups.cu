#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#define CLASSES_ARE_OPAQUE
namespace cg = cooperative_groups;
#define BLOCK cg::this_thread_block()
#define TILE(size) cg::tiled_partition<size>(BLOCK)
#define RANK int(BLOCK.thread_rank())
__device__ cg::thread_group generic(const cg::thread_group& group) { return group; }
struct Ordered { __device__ int operator()(int a, int b) const { return (3 * a + b) % 1000; } };
// Probes
// @group: BLOCK, cg::this_grid(), TILE(32), TILE(8), cg::tiled_partition<4>(TILE(16)), cg::this_thread(), cg::tiled_partition(BLOCK, 8), generic(BLOCK), generic(TILE(4))
// @fact: thread_rank, size, meta_group_rank, meta_group_size, group_index, thread_index, group_dim, dim_threads, num_blocks, block_rank, block_index, dim_blocks
@group.@fact()
type @group.num_threads()
cg::thread_rank(@group)
type cg::group_size(@group)
cg::group_size(TILE(8))
type @group.sync()
type cg::sync(@group)
type cg::wait(BLOCK)
type cg::wait_prior<1>(BLOCK)
type cg::memcpy_async(BLOCK, &f, &f2, 4)
type cg::memcpy_async(BLOCK, &f, 1, &f2, 1)
type cg::this_grid().is_valid()
type cg::thread_block(BLOCK).size()
type cg::grid_group(cg::this_grid()).size()
type cg::coalesced_group(cg::coalesced_threads()).size()
cg::thread_block_tile<8>(TILE(8)).meta_group_rank()
// @N: 32, 8
// @shuffle: shfl, shfl_up, shfl_down, shfl_xor
TILE(@N).@shuffle(RANK, 3)
TILE(@N).@shuffle(make_short2(RANK, 1), 3)
// @vote: any, all, ballot, match_any
TILE(@N).@vote(RANK % 16 / 9)
// @functor: plus, less, greater, bit_and, bit_or, bit_xor
cg::@functor<int>()(i, i2)
// @collective: reduce, inclusive_scan, exclusive_scan
cg::@collective(TILE(@N), RANK * 7 % 11, cg::@functor<int>())
cg::@collective(TILE(@N), RANK * f, cg::plus<float>())
cg::@collective(TILE(@N), RANK, Ordered())
cg::inclusive_scan(TILE(@N), RANK)
cg::exclusive_scan(TILE(@N), RANK)
// @pick: less, greater
cg::@pick<float>()(NAN, f)
cg::@pick<float>()(f, NAN)
// The stand-in's own members.
// Not compared: cluster_group count first_lane lanes parent_rank parent_size tile_size tile_wider_than_a_warp
