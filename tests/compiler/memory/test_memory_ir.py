"""How adjoints and rows are held and moved, from IR to IR, and a case that each must refuse."""

from compiler.scheduling import Take, assert_refused, assert_scheduled

from retrograde.compiler.memory.rows import Rows
from retrograde.compiler.memory.seeds import zero_seeds_late
from retrograde.compiler.memory.widths import mark_wide


def test_a_row_is_loaded_once():
    before = """
    (%x: global[f32], %y: global[f32], %n: u32) {
      %m: u32 = trips %thread_x: u32, %n, 32:u32
      %0: u32 = Loop %m, true (%k: u32) {
        %v: f32 = Load %x, %k
        Store %y, 0, %v
        yield true
      }
      %1: u32 = Loop %m, true (%j: u32) {
        %u: f32 = Load %x, %j
        Store %y, 1, %u
        yield true
      }
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%x: global[f32], %y: global[f32], %n: u32) {
      %x_row: local[f32, size=8] = Alloc
      %m: u32 = trips %thread_x: u32, %n, 32:u32
      %0: u32 = Loop %m, true (%k: u32) {
        %v: f32 = Load %x, %k
        Store %x_row, %k, %v
        yield true
      }
      %1: u32 = Loop %m, true (%k.1: u32) {
        %v.1: f32 = Load %x_row, %k.1
        Store %y, 0, %v.1
        yield true
      }
      %2: u32 = Loop %m, true (%j: u32) {
        %u: f32 = Load %x_row, %j
        Store %y, 1, %u
        yield true
      }
    }
    """
    assert_scheduled(Rows, before, after, Take("unroll row", length=2), block=(32, 1, 1), n=64)
    assert_refused(Rows, before, Take("unroll row", length=2), block=(32, 1, 1), n=65)


def test_neighbours_are_marked_as_one_wide_access():
    def run(launch, context):
        return mark_wide(launch.body, context)

    before = """
    (%y: global[f32], %n: u32) {
      %a: u32 = mul %thread_x: u32, %n
      %b: u32 = add %a, 1:u32
      Store %y, %a, 0.0
      Store %y, %b, 1.0
    }
    """
    after = """
    # grid 1 1 1, block 32 1 1
    (%y: global[f32], %n: u32) {
      %a: u32 = mul %thread_x: u32, %n
      %b: u32 = add %a, 1:u32
      Store[wide=(8, 0)] %y, %a, 0.0
      Store[wide=(8, 4)] %y, %b, 1.0
    }
    """
    assert_scheduled(run, before, after, block=(32, 1, 1), n=6)
    assert_refused(run, before, block=(32, 1, 1), n=7)


def test_a_seed_is_zeroed_last():
    def run(launch, context):
        return zero_seeds_late(launch.body, {launch.arguments[0]})

    before = """
    (%d_y: global[f32], %d_x: global[f32]) {
      %d: f32 = Load %d_y, 0
      Store %d_y, 0, 0.0
      Accumulate[how=add] %d_x, 0, %d
    }
    """
    after = """
    # grid 1 1 1, block 1 1 1
    (%d_y: global[f32], %d_x: global[f32]) {
      %d: f32 = Load %d_y, 0
      Accumulate[how=add] %d_x, 0, %d
      Store %d_y, 0, 0.0
    }
    """
    assert_scheduled(run, before, after)
    assert_refused(run, before.replace("Store %d_y", "Store %d_x"))
