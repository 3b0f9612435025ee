"""Each level of a reduction, from IR to IR, and a case that it must refuse."""

from compiler.scheduling import Take, assert_refused, assert_scheduled

from retrograde.compiler.reductions import levels
from retrograde.compiler.reductions.block_gather import gather_in_block
from retrograde.compiler.reductions.exact_bins import add_exactly, bins_for
from retrograde.compiler.reductions.fission import fission
from retrograde.compiler.reductions.grid_gather import gather
from retrograde.compiler.reductions.last_writer import contested_tiles, last_writers_in_blocks
from retrograde.compiler.reductions.owners import skip_empty_owners
from retrograde.compiler.reductions.shuffles import lower_warp_reductions
from retrograde.compiler.reductions.triples import join_triples


def test_an_owner_gathers_a_stencil():
    def run(launch, context):
        return gather(launch, set(), True, context)[0]

    before = """
    (%d_y: global[f32], %d_x: global[f32]) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %d: f32 = Load %d_y, %i
      %j: i32 = add %i, 1
      Accumulate[how=atomic] %d_x, %i, %d
      Accumulate[how=atomic] %d_x, %j, %d
    }
    """
    after = """
    # grid 1 1 1, block 256 1 1
    (%d_y: global[f32], %d_x: global[f32]) {
      %owner_x: i32 = cast %thread_x: u32
      %d_x_sum: local[f32, size=4] = Alloc
      Store %d_x_sum, 0, 0.0
      %0: bool = le 0, %owner_x
      %1: bool = le %owner_x, 127
      %2: bool = and %0, %1
      If %2 {
        %d: f32 = Load %d_y, %owner_x
        Store %d_x_sum, 0, %d
      } {}
      %i: i32 = add %owner_x, -1
      %3: bool = le 0, %i
      %4: bool = le %i, 127
      %5: bool = and %3, %4
      If %5 {
        %d.1: f32 = Load %d_y, %i
        %6: f32 = Load %d_x_sum, 0
        %7: f32 = add %6, %d.1
        Store %d_x_sum, 0, %7
      } {}
      %8: bool = le %owner_x, 128
      %9: bool = and %0, %8
      If %9 {
        %10: i64 = cast %owner_x
        %11: f32 = Load %d_x_sum, 0
        Accumulate[gathered, how=atomic] %d_x, %10, %11
      } {}
    }
    """
    assert_scheduled(run, before, after, Take("gather"), grid=(4, 1, 1), block=(32, 1, 1))
    assert_refused(
        run,
        before.replace("%d_x, %j, %d", "%d_x, %j, %d\nStore %d_x, %i, %d"),
        Take("gather"),
        grid=(4, 1, 1),
        block=(32, 1, 1),
    )


def test_an_owner_in_the_block_gathers_its_row():
    before = """
    (%d_y: global[f32]) {
      %d: f32 = Load %d_y, %thread_x: u32
      %0: i32 = Loop 4, true (%k: i32) {
        Accumulate[how=atomic] %d_tile: shared[f32, size=16], %k, %d
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 4 1 1
    (%d_y: global[f32]) {
      %d: f32 = Load %d_y, %thread_x: u32
      Barrier
      Store %d_of_thread: shared[f32, size=16], %thread_x, %d
      Barrier
      %0: i32 = cast %thread_x
      %d_tile_sum: local[f32, size=4] = Alloc
      Store %d_tile_sum, 0, 0.0
      %1: i32 = Loop[unroll=0] 4, true (%other: i32) {
        %2: u32 = cast %other
        %3: f32 = Load %d_of_thread, %2
        %4: f32 = Load %d_tile_sum, 0
        %5: f32 = add %4, %3
        Store %d_tile_sum, 0, %5
        yield true
      }
      %6: f32 = Load %d_tile_sum, 0
      Accumulate[how=atomic] %d_tile: shared[f32, size=16], %0, %6
    }
    """
    assert_scheduled(gather_in_block, before, after, Take("gather"), block=(4, 1, 1))
    assert_refused(gather_in_block, before, Take("gather"), block=(3, 1, 1))


def test_a_register_holds_what_ignores_the_loop():
    def run(launch, context):
        return levels.reduce_in_registers(launch.body, context)

    before = """
    (%x: global[f32], %d_w: global[f32], %n: i32) {
      %0: i32 = Loop %n, true (%k: i32) {
        %v: f32 = Load %x, %k
        Accumulate[how=atomic] %d_w, 0, %v
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%x: global[f32], %d_w: global[f32], %n: i32) {
      %0: i32, %d_w_sum: f32 = Loop %n, true, 0.0 (%k: i32, %d_w_sum.1: f32) {
        %v: f32 = Load %x, %k
        %d_w_sum.2: f32 = add %d_w_sum.1, %v
        yield true, %d_w_sum.2
      }
      %1: bool = ne %d_w_sum, 0.0
      If %1 {
        Accumulate[how=atomic] %d_w, 0, %d_w_sum
      } {}
    }
    """
    assert_scheduled(run, before, after, n=9)
    assert_refused(run, before.replace("Load %x", "Load %d_w"), n=9)


def test_lanes_that_share_an_address_reduce_first():
    before = """
    (%d_w: global[f32], %d: f32) {
      %j: u32 = div %thread_x: u32, 8:u32
      Accumulate[how=atomic] %d_w, %j, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%d_w: global[f32], %d: f32) {
      %j: u32 = div %thread_x: u32, 8:u32
      WarpAccumulate[partial=[False], width=8] 4294967295:u32, true, %d_w, %j, %d
    }
    """
    assert_scheduled(levels.reduce_over_warps, before, after, Take("warp reduction", lanes=8), block=(32, 1, 1))
    assert_refused(levels.reduce_over_warps, before, Take("warp reduction", lanes=16), block=(32, 1, 1))


def test_lanes_look_whether_they_share_an_address():
    before = """
    (%d_w: global[f32], %d: f32, %n: u32) {
      %j: u32 = div %thread_x: u32, %n
      Accumulate[how=atomic] %d_w, %j, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%d_w: global[f32], %d: f32, %n: u32) {
      %j: u32 = div %thread_x: u32, %n
      %0: u32 = Shuffle[mode=index] 4294967295:u32, %j, 0, 32
      %1: bool = ne %j, %0
      %2: u32 = Ballot 4294967295:u32, %1
      %3: bool = eq %2, 0:u32
      If %3 {
        WarpAccumulate[partial=[False], width=32] 4294967295:u32, true, %d_w, %0, %d
      } {
        Accumulate[how=atomic] %d_w, %j, %d
      }
    }
    """
    assert_scheduled(levels.reduce_where_lanes_agree, before, after, block=(32, 1, 1), n=50)
    assert_refused(
        levels.reduce_where_lanes_agree, before.replace("div %thread_x", "rem %thread_x"), block=(32, 1, 1), n=50
    )


def test_a_warp_sum_is_a_butterfly():
    def run(launch, context):
        return lower_warp_reductions(launch)

    before = """
    (%y: global[f32], %v: f32) {
      %s: f32 = WarpSum[width=4] 4294967295:u32, %v
      Store %y, 0, %s
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%y: global[f32], %v: f32) {
      %0: f32 = Shuffle[mode=xor] 4294967295:u32, %v, 2, 32
      %1: f32 = add %v, %0
      %2: f32 = Shuffle[mode=xor] 4294967295:u32, %1, 1, 32
      %s: f32 = add %1, %2
      Store %y, 0, %s
    }
    """
    assert_scheduled(run, before, after, block=(32, 1, 1))


def test_three_lanes_add_a_triple():
    def run(launch, context):
        return join_triples(launch, True, context)

    before = """
    (%at: global[i32], %d_p: global[f32], %d: f32) {
      %a: i32 = Load %at, %thread_x: u32
      %b: i32 = add %a, 1
      %c: i32 = add %a, 2
      Accumulate[how=atomic] %d_p, %a, %d
      Accumulate[how=atomic] %d_p, %b, %d
      Accumulate[how=atomic] %d_p, %c, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%at: global[i32], %d_p: global[f32], %d: f32) {
      %a: i32 = Load %at, %thread_x: u32
      %b: i32 = add %a, 1
      %c: i32 = add %a, 2
      Triple[partial=[False, False, False], width=1] 4294967295:u32, true, %d_p, %a, %d, %d_p, %b, %d, %d_p, %c, %d
    }
    """
    assert_scheduled(run, before, after, block=(32, 1, 1))
    assert_refused(run, before.replace("add %a, 2", "add %a, 3"), block=(32, 1, 1))


def test_what_is_left_is_a_store_an_add_or_an_atomic():
    def run(launch, context):
        return levels.lower_accumulations(launch.body, context)

    before = """
    (%a: global[f32], %b: global[f32], %c: global[f32], %d: f32) {
      Accumulate[how=store] %a, 0, %d
      Accumulate[how=add] %b, 0, %d
      Accumulate[how=atomic] %c, 0, %d
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%a: global[f32], %b: global[f32], %c: global[f32], %d: f32) {
      Store %a, 0, %d
      %0: f32 = Load %b, 0
      %1: f32 = add %0, %d
      Store %b, 0, %1
      %2: f32 = Atomic[function=atomicAdd] %c, 0, %d
    }
    """
    assert_scheduled(run, before, after)


def test_a_few_atomics_get_a_launch_of_their_own():
    def run(launch, context):
        return fission(launch, set(), context)[0]

    before = """
    (%at: global[i32], %d_x: global[f32], %d: f32) {
      Accumulate[how=store] %d_x, %thread_x: u32, %d
      %a: i32 = Load %at, %thread_x
      Accumulate[how=atomic] %d_x, %a, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%at: global[i32], %d_x: global[f32], %d: f32) {
      %a: i32 = Load %at, %thread_x: u32
      Accumulate[how=atomic] %d_x, %a, %d
    }
    """
    assert_scheduled(run, before, after, block=(32, 1, 1))


def test_an_owner_with_no_term_touches_nothing():
    def run(launch, context):
        return skip_empty_owners(launch.body)

    before = """
    (%d_x: global[f32], %d: f32) {
      Accumulate[gathered, how=store] %d_x, 0, %d
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%d_x: global[f32], %d: f32) {
      %0: bool = ne %d, 0.0
      If %0 {
        Accumulate[how=store] %d_x, 0, %d
      } {}
    }
    """
    assert_scheduled(run, before, after)


def test_racing_terms_go_to_bins():
    def run(launch, context):
        return add_exactly(launch.body, bins_for(launch))

    before = """
    (%d_x: global[f32], %d: f32, %i: i32) {
      %0: f32 = Atomic[function=atomicAdd] %d_x, %i, %d
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%d_x: global[f32], %d: f32, %i: i32) {
      %0: i64 = cast %i
      %1: i64 = mul %0, 24:i64
      %2: pointer = Offset[stride=1] %d_x_bins: Bins[%d_x], %1
      Opaque[effect=memory, template='rg::add_exactly({0}, {1}, {2});', what='a sum'] %2, false, %d
    }
    """
    assert_scheduled(run, before, after, i=3)
    assert_refused(run, before.replace("atomicAdd", "atomicExch"), i=3)


def test_the_last_writer_takes_a_shared_adjoint():
    def run(launch, context):
        return last_writers_in_blocks(launch, contested_tiles(launch))

    before = """
    (%y: global[f32]) {
      %d: f32 = Take %d_tile: shared[f32, size=4], 0
      Store %y, %thread_x: u32, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%y: global[f32]) {
      %0: u32 = add %thread_x: u32, 1:u32
      %1: u32 = Atomic[function=atomicExch] %d_tile_winners: Winners[%d_tile: shared[f32, size=4]], 0, 0:u32
      Barrier
      %2: u32 = Atomic[function=atomicMax] %d_tile_winners, 0, %0
      Barrier
      %3: u32 = Load %d_tile_winners, 0
      %wins: bool = eq %3, %0
      %d: f32 = If %wins {
        %d.1: f32 = Take %d_tile, 0
        yield %d.1
      } {
        yield 0.0
      }
      Barrier
      Store %y, %thread_x, %d
    }
    """
    assert_scheduled(run, before, after, block=(32, 1, 1))
    assert_refused(run, before.replace("= Take", "= Load"), block=(32, 1, 1))


def test_the_first_row_of_a_warp_adds_for_all():
    before = """
    (%d: f32) {
      %j: u32 = rem %thread_x: u32, 16:u32
      Accumulate[how=atomic] %d_tile: shared[f32, size=128], %j, %d
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%d: f32) {
      %j: u32 = rem %thread_x: u32, 16:u32
      %0: f32 = Shuffle[mode=xor] 4294967295:u32, %d, 16, 32
      %1: f32 = add %d, %0
      %2: u32 = rem %thread_x, 32:u32
      %lane: i32 = cast %2
      %3: bool = lt %lane, 16
      If %3 {
        Accumulate[how=atomic] %d_tile: shared[f32, size=128], %j, %1
      } {}
    }
    """
    assert_scheduled(levels.reduce_over_rows, before, after, block=(32, 1, 1))
    assert_refused(levels.reduce_over_rows, before.replace("16:u32", "12:u32"), block=(96, 1, 1))
    assert_refused(levels.reduce_over_rows, before, block=(24, 4, 1))
