"""Each remapping of threads and iterations, from IR to IR, and a case that it must refuse."""

from compiler.scheduling import Take, assert_refused, assert_scheduled

from retrograde.compiler.mapping.boundaries import peel_edges
from retrograde.compiler.mapping.coarsen import coarsen
from retrograde.compiler.mapping.delinearise import delinearise, split_block
from retrograde.compiler.mapping.fusion import fuse_loops
from retrograde.compiler.mapping.persistent import pad_to_whole_warps, persist
from retrograde.compiler.mapping.split import split_loops
from retrograde.compiler.mapping.unrolling import unroll_short_loops


def test_loops_that_pass_an_element_on_are_fused():
    before = """
    (%y: global[f32], %n: i32) {
      %0: i32 = Loop %n, true (%k: i32) {
        Store %y, %k, 1.0
        yield true
      }
      %1: i32 = Loop %n, true (%j: i32) {
        %v: f32 = Load %y, %j
        %u: f32 = sinf %v
        Store %y, %j, %u
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%y: global[f32], %n: i32) {
      %0: i32 = Loop %n, true (%k: i32) {
        %u: f32 = sinf 1.0
        Store %y, %k, %u
        yield true
      }
    }
    """
    assert_scheduled(fuse_loops, before, after, Take("fuse"), n=8)
    assert_refused(fuse_loops, before.replace("Load %y, %j", "Load %y, 0"), Take("fuse"), n=8)


def test_a_flat_block_becomes_rows():
    before = """
    (%y: global[f32]) {
      %r: u32 = div %thread_x: u32, 8:u32
      %c: u32 = and %thread_x, 7:u32
      %v: f32 = Load %tile: shared[f32, size=32], %r
      Store %y, %c, %v
    }
    """
    after = """
    # grid 1 1 1, block 8 4 1
    (%y: global[f32]) {
      %v: f32 = Load %tile: shared[f32, size=32], %thread_y: u32
      Store %y, %thread_x: u32, %v
    }
    """
    assert_scheduled(split_block, before, after, Take("split block", width=8), block=(32, 1, 1))
    assert_refused(split_block, before, Take("split block", width=5), block=(32, 1, 1))


def test_a_flat_index_becomes_two_axes():
    before = """
    (%y: global[f32], %x: global[f32], %n: i32) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %r: i32 = div %i, %n
      %c: i32 = rem %i, %n
      %v: f32 = Load %x, %c
      Store %y, %r, %v
    }
    """
    after = """
    # grid ? ? 1, block 32 8 1
    (%y: global[f32], %x: global[f32], %n: i32) {
      %0: u32 = mul %block_y: u32, 8:u32
      %1: u32 = add %0, %thread_y: u32
      %2: u32 = mul %block_x: u32, 32:u32
      %3: u32 = add %2, %thread_x: u32
      %x.1: i32 = cast %3
      %y.1: i32 = cast %1
      %4: bool = lt %x.1, %n
      %5: bool = lt %y.1, %6: i32
      %7: bool = and %4, %5
      If %7 {
        %v: f32 = Load %x, %x.1
        Store %y, %y.1, %v
      } {}
    }
    """
    assert_scheduled(delinearise, before, after, Take("delinearise", axes="xy"), grid=(4, 1, 1), block=(32, 1, 1), n=16)
    assert_refused(delinearise, before, Take("delinearise", axes="xy"), grid=(4, 1, 1), block=(32, 1, 1), n=17)


def test_a_clamped_load_gets_an_affine_case():
    before = """
    (%y: global[f32], %x: global[f32]) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %2: i32 = sub %i, 1
      %j: i32 = max %2, 0
      %a: f32 = Load %x, %j
      %b: f32 = Load %x, %i
      %c: f32 = mul %a, %b
      Store %y, %i, %c
    }
    """
    after = """
    # grid 4 1 1, block 32 1 1
    (%y: global[f32], %x: global[f32]) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %2: i32 = add %i, -1
      %j: i32 = max %2, 0
      %3: bool = le 0, %2
      %a: f32 = If %3 {
        %a.1: f32 = Load %x, %2
        yield %a.1
      } {
        %a.2: f32 = Load[fissioned] %x, %j
        yield %a.2
      }
      %b: f32 = Load %x, %i
      %c: f32 = mul %a, %b
      Store %y, %i, %c
    }
    """
    assert_scheduled(peel_edges, before, after, Take("peel edges"), grid=(4, 1, 1), block=(32, 1, 1))
    assert_refused(
        peel_edges, before.replace("Store %y", "Store %x"), Take("peel edges"), grid=(4, 1, 1), block=(32, 1, 1)
    )


def test_lanes_share_a_loop():
    def run(launch, context):
        return split_loops(launch, set(), context)

    before = """
    (%w: global[f32], %d_x: global[f32], %n: i32) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %2: i32, %s: f32 = Loop %n, true, 1.0 (%k: i32, %t: f32) {
        %v: f32 = Load %w, %k
        %u: f32 = add %t, %v
        yield true, %u
      }
      Accumulate[how=add] %d_x, %i, %s
    }
    """
    after = """
    # grid 16 1 1, block 32 1 1
    (%w: global[f32], %d_x: global[f32], %n: i32) {
      %0: u32 = div %thread_x: u32, 4:u32
      %part: u32 = rem %thread_x, 4:u32
      %1: u32 = mul %block_x: u32, 8:u32
      %2: u32 = add %1, %0
      %i: i32 = cast %2
      %3: bool = eq %part, 0:u32
      %4: f32 = select %3, 1.0, 0.0
      %5: i32 = cast %part
      %6: i32 = trips %5, %n, 4
      %7: i32, %8: f32 = Loop %6, true, %4 (%step: i32, %t: f32) {
        %9: i32 = mul %step, 4
        %k: i32 = add %5, %9
        %v: f32 = Load %w, %k
        %u: f32 = add %t, %v
        yield true, %u
      }
      %10: f32 = WarpSum[width=4] 4294967295:u32, %8
      If %3 {
        Accumulate[how=add] %d_x, %i, %10
      } {}
    }
    """
    assert_scheduled(
        run, before, after, Take("split over lanes", lanes=4, run=1), grid=(4, 1, 1), block=(32, 1, 1), n=9
    )
    assert_refused(
        run,
        before.replace("add %t, %v", "mul %t, %v"),
        Take("split over lanes", lanes=4, run=1),
        grid=(4, 1, 1),
        block=(32, 1, 1),
        n=9,
    )


def test_blocks_share_a_loop():
    def run(launch, context):
        return split_loops(launch, set(), context)

    before = """
    (%w: global[f32], %d_x: global[f32], %n: i32) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %2: i32, %s: f32 = Loop %n, true, 1.0 (%k: i32, %t: f32) {
        %v: f32 = Load %w, %k
        %u: f32 = add %t, %v
        yield true, %u
      }
      Accumulate[how=add] %d_x, %i, %s
    }
    """
    after = """
    # grid 4 ? 1, block 32 1 1
    (%w: global[f32], %d_x: global[f32], %n: i32) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %2: bool = eq %block_y: u32, 0:u32
      %3: f32 = select %2, 1.0, 0.0
      %4: i32 = cast %block_y
      %5: i32 = mul %4, %stretch: i32
      %6: i32 = sub %n, %5
      %7: i32 = min %6, %stretch
      %8: i32, %9: f32 = Loop %7, true, %3 (%step: i32, %t: f32) {
        %k: i32 = add %5, %step
        %v: f32 = Load %w, %k
        %u: f32 = add %t, %v
        yield true, %u
      }
      Accumulate[how=atomic] %d_x, %i, %9
    }
    """
    assert_scheduled(
        run, before, after, Take("split over blocks", fewest=4, run=1), grid=(4, 1, 1), block=(32, 1, 1), n=9
    )
    assert_refused(run, before, Take("split over blocks", fewest=4, run=2), grid=(4, 1, 1), block=(32, 1, 1), n=9)


def test_a_thread_takes_two_neighbours():
    def run(launch, context):
        return coarsen(launch, set(), context)

    before = """
    (%x: global[f32], %d_w: global[f32]) {
      %0: u32 = mul %block_x: u32, 32:u32
      %1: u32 = add %0, %thread_x: u32
      %i: i32 = cast %1
      %v: f32 = Load %x, %i
      Accumulate[how=atomic] %d_w, 0, %v
    }
    """
    after = """
    # grid 2 1 1, block 32 1 1
    (%x: global[f32], %d_w: global[f32]) {
      %0: u32 = div %thread_x: u32, 16:u32
      %1: u32 = rem %thread_x, 16:u32
      %2: u32 = mul %block_x: u32, 2:u32
      %3: u32 = add %2, %0
      %4: u32 = mul %1, 2:u32
      %5: u32 = add %4, 1:u32
      %6: u32 = mul %3, 32:u32
      %7: u32 = add %6, %4
      %8: u32 = add %6, %5
      %i: i32 = cast %7
      %i.1: i32 = cast %8
      %v: f32 = Load %x, %i
      %v.1: f32 = Load %x, %i.1
      %d_w_sum: f32 = add %v, %v.1
      Accumulate[how=atomic] %d_w, 0, %d_w_sum
    }
    """
    assert_scheduled(run, before, after, Take("coarsen", count=2, along="x"), grid=(4, 1, 1), block=(32, 1, 1))
    assert_refused(
        run,
        before.replace("%v: f32 = Load", "Barrier\n%v: f32 = Load"),
        Take("coarsen", count=2, along="x"),
        grid=(4, 1, 1),
        block=(32, 1, 1),
    )


def test_jammed_threads_share_a_loop_and_its_reduction():
    def run(launch, context):
        return coarsen(launch, set(), context)

    before = """
    (%x: global[f32], %d_w: global[f32], %n: i32) {
      %v: f32 = Load %x, %thread_x: u32
      %0: i32 = Loop %n, true (%k: i32) {
        Accumulate[how=atomic] %d_w, %k, %v
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%x: global[f32], %d_w: global[f32], %n: i32) {
      %0: u32 = add %thread_x: u32, 32:u32
      %v: f32 = Load %x, %thread_x
      %v.1: f32 = Load %x, %0
      %1: i32 = Loop[unroll=1] %n, true (%k: i32) {
        %d_w_sum: f32 = add %v, %v.1
        Accumulate[how=atomic] %d_w, %k, %d_w_sum
        yield true
      }
    }
    """
    assert_scheduled(run, before, after, Take("coarsen", count=2, along="warps"), block=(64, 1, 1), n=9)
    assert_refused(run, before, Take("coarsen", count=4, along="warps"), block=(64, 1, 1), n=9)


def test_a_block_is_padded_to_whole_warps():
    before = """
    (%y: global[f32]) {
      Store %y, %thread_y: u32, 1.0
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%y: global[f32]) {
      %0: bool = lt %thread_x: u32, 15:u32
      %1: u32 = div %thread_x, 5:u32
      If %0 {
        Store %y, %1, 1.0
      } {}
    }
    """
    assert_scheduled(pad_to_whole_warps, before, after, block=(5, 3, 1))
    assert_refused(pad_to_whole_warps, before, block=(8, 4, 1))


def test_a_persistent_block_takes_a_run_of_blocks():
    def run(launch, context):
        return persist(launch, "x", {}, {}, context)

    before = """
    (%y: global[f32]) {
      Store %y, %block_x: u32, 1.0
    }
    """
    after = """
    # grid ? 1 1, block 32 1 1
    (%y: global[f32], %persistent_blocks: u32, %blocks_each: u32) {
      %0: u32 = mul %block_x: u32, %blocks_each
      %1: u32 = sub 4:u32, %0
      %2: u32 = min %1, %blocks_each
      %3: u32 = Loop[unroll=1] %2, true (%block_step: u32) {
        %block: u32 = add %0, %block_step
        Store %y, %block, 1.0
        yield true
      }
    }
    """
    assert_scheduled(run, before, after, grid=(4, 1, 1), block=(32, 1, 1))


def test_a_short_loop_is_unrolled():
    def run(launch, context):
        return unroll_short_loops(launch, set(), context)

    before = """
    (%d_x: global[f32], %d: f32) {
      %0: i32 = Loop 2, true (%k: i32) {
        Accumulate[how=atomic] %d_x, %k, %d
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%d_x: global[f32], %d: f32) {
      Accumulate[how=atomic] %d_x, 0, %d
      Accumulate[how=atomic] %d_x, 1, %d
    }
    """
    assert_scheduled(run, before, after, Take("unroll"))
    assert_refused(run, before.replace("Loop 2", "Loop 20"), Take("unroll"))
