"""A compare-and-swap loop that adds is an atomic add. Any other is left as it is, and refused."""

import pytest
import torch
from compiler.ir_text import check, cleaned
from harness import Launch, normal

import retrograde as rg
from retrograde.compiler.passes.swap_loops import recognise_atomic_adds

SOURCE = """
    __global__ void k(real* y, const real* x) {
      word *p = (word*)y + threadIdx.x % 4, seen = *p, was;
      real v = x[threadIdx.x];
      LOOP
    }"""
FLOAT = {"real": "float", "word": "int", "BITS": "__float_as_int", "REAL": "__int_as_float"}
DOUBLE = {
    "real": "double",
    "word": "unsigned long long",
    "BITS": "__double_as_longlong",
    "REAL": "__longlong_as_double",
}
USUAL = "do { was = seen; seen = atomicCAS(p, was, BITS(%s)); } while (%s);"


@pytest.mark.parametrize(
    ("defines", "loop"),
    [
        (DOUBLE, USUAL % ("v * v + REAL(was)", "was != seen")),
        (
            FLOAT,
            "while (true) { was = atomicCAS(p, seen, BITS(REAL(seen) + v * v)); if (was == seen) break; seen = was; }",
        ),
    ],
)
def test_it_adds(defines, loop, device):
    dtype = torch.float32 if defines is FLOAT else torch.float64
    arguments = {"y": normal(4).to(dtype), "x": normal(32).to(dtype)}
    launch = Launch(rg.compile(SOURCE.replace("LOOP", loop), defines=defines).k, "y, x", 1, 32, arguments)
    launch.expect(lambda a: {"y": a.y + (a.x * a.x).view(8, 4).sum(0)}).check_forward(device)
    launch.check(device)


@pytest.mark.parametrize(
    "loop",
    [
        USUAL % ("v * REAL(was)", "was != seen"),
        USUAL % ("REAL(was) + v * REAL(was)", "was != seen"),
        USUAL % ("REAL(was) + v", "was == seen"),
        USUAL % ("REAL(was) + (v += 1)", "was != seen"),
    ],
)
def test_any_other_is_refused(loop):
    with pytest.raises(rg.SourceError):
        rg.gradient(rg.compile(SOURCE.replace("LOOP", loop), defines=FLOAT).k, "y, x")


def test_the_loop_becomes_one_atomic():
    check(
        cleaned(recognise_atomic_adds),
        """
        (%y: global[f32], %v: f32) {
          %first: i32 = Load %y, 0
          %n: i32, %last: i32 = Loop 2147483647, true, %first (%i: i32, %was: i32) {
            %old: f32 = bitcast %was
            %sum: f32 = add %old, %v
            %new: i32 = bitcast %sum
            %seen: i32 = Atomic[function=atomicCAS] %y, 0, %was, %new
            %again: bool = ne %seen, %was
            yield %again, %seen
          }
        }
        """,
        """
        (%y: global[f32], %v: f32) {
          %old: f32 = Atomic[function=atomicAdd] %y, 0, %v
        }
        """,
    )
