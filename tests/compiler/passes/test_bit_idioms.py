"""Shifts and masks that have a derivative, however they are spelled, and those beside them that have none."""

import pytest
import torch
from compiler.ir_text import check, cleaned
from harness import Launch, assert_near, normal

import retrograde as rg
from retrograde.compiler.passes.bit_idioms import recognise_bit_idioms

LANE = torch.arange(32)
ODD = 1 - 2 * (LANE % 2)
HEAD = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #define I threadIdx.x
    #define BITS __float_as_uint
    #define FLOAT __uint_as_float
"""


def kernel(body, output="float", input="float"):
    return rg.compile(f"{HEAD} __global__ void k({output}* y, const {input}* x) {{ {body}; }}").k


SIGNS = {
    "y[I] = FLOAT(BITS(x[I]) ^ I << 31)": lambda x: x * ODD,
    "y[I] = FLOAT(BITS(x[I]) + 0x80000000u)": lambda x: -x,
    "y[I] = __int_as_float(__float_as_int(x[I]) & ~(1 << 31))": torch.abs,
    "y[I] = FLOAT(BITS(x[I]) << 1 >> 1 | BITS(x[I ^ 1]) & 0x80000000u)": lambda x: x.copysign(x[LANE ^ 1]),
    "y[I] = x[I] * FLOAT(0x40000000 | BITS(x[I]) & 0x80000000u)": lambda x: 2 * x.abs(),
    "unsigned w = BITS(x[I]); if (I % 2) w ^= 1u << 31; y[I] = FLOAT(w)": lambda x: x * ODD,
    "((unsigned*)y)[I] = ((const unsigned*)x)[I] | 0x80000000u": lambda x: -x.abs(),
}


@pytest.mark.parametrize("body", SIGNS)
def test_a_change_of_sign(body, device):
    launch = Launch(kernel(body), "y, x", 1, 32, {"y": torch.zeros(32), "x": normal(32)})
    launch.expect(lambda a: {"y": SIGNS[body](a.x)}).check_forward(device)
    launch.check_pullback(device)


def test_an_odd_function_keeps_its_slope_at_zero(device):
    odd = kernel("y[I] = FLOAT(BITS(tanhf(FLOAT(BITS(x[I]) & 0x7fffffff))) ^ BITS(x[I]) & 0x80000000u)")
    launch = Launch(odd, "y, x", 1, 4, {"y": torch.zeros(4), "x": torch.tensor([0.0, -0.0, 0.5, -2])})
    launch.expect(lambda a: {"y": a.x.tanh()}).check_pullback(device)


DOUBLES = {
    "y[I] = __hiloint2double(__double2hiint(x[I]) ^ I << 31, __double2loint(x[I]))": lambda x: x * ODD,
    "int high = __shfl_sync(~0u, __double2hiint(x[I]), 3), low = __shfl_sync(~0u, __double2loint(x[I]), 3);"
    "y[I] = I % 2 ? 0 : __hiloint2double(high, low)": lambda x: x[3] * (1 - LANE % 2),
    "double v = x[I]; for (int by = 16; by; by /= 2) { int2 w = *(int2*)&v;"
    "w.x = __shfl_xor_sync(~0u, w.x, by), w.y = __shfl_xor_sync(~0u, w.y, by); v += *(double*)&w; }"
    "y[I] = v": lambda x: x.sum().expand(32),
    "int2 w = ((const int2*)x)[I ^ 1]; y[I] = __hiloint2double(w.y, w.x)": lambda x: x[LANE ^ 1],
}


@pytest.mark.parametrize("body", DOUBLES)
def test_a_double_as_two_halves(body, device):
    arguments = {"y": torch.zeros(32).double(), "x": normal(32).double() / 3}
    launch = Launch(kernel(body, "double", "double"), "y, x", 1, 32, arguments)
    launch.expect(lambda a: {"y": DOUBLES[body](a.x)}).check_forward(device)
    launch.check_pullback(device)


WORD = "unsigned w = ((const unsigned*)x)[I];"
PAIRS = {
    f"{WORD} y[I] = FLOAT(w << 16) - 2 * FLOAT(w & 0xffff0000u)": torch.bfloat16,
    f"{WORD} y[I] = FLOAT(__byte_perm(w, 0, 0x1044)) - 2 * FLOAT(w >> 16 << 16)": torch.bfloat16,
    "y[I] = FLOAT(((const short*)x)[2 * I] << 16) - 2 * FLOAT(__bfloat16_as_ushort(x[2 * I + 1]) * 65536u)": (
        torch.bfloat16
    ),
    f"{WORD} y[I] = float(__ushort_as_half(w & 0xffff)) - 2 * float(__ushort_as_half(w >> 16))": torch.float16,
    f"{WORD} w ^= 0x80000000u; __half2 h = *(__half2*)&w; y[I] = float(h.x) + 2 * float(h.y)": torch.float16,
}


@pytest.mark.parametrize("body", PAIRS)
def test_sixteen_bits_are_unpacked(body, device):
    x, seed = normal(32, 2).to(device, PAIRS[body]), normal(32, seed=1).mul(8).round().to(device)
    unpack, y = kernel(body, input="__half" if x.dtype is torch.float16 else "__nv_bfloat16"), torch.zeros_like(seed)
    unpack.launch(1, 32, y, x)
    assert_near(y, x[:, 0].float() - 2 * x[:, 1].float())
    found = rg.gradient(unpack).pullback(1, 32, y, x, seeds={"y": seed})["x"]
    assert torch.equal(found.float(), torch.stack([seed, -2 * seed], 1))


def test_sixteen_bits_are_packed(device):
    body = "((unsigned*)y)[I] = __half_as_ushort(__half(x[I])) | __half_as_ushort(__half(2 * x[I])) << 16"
    x, seed = normal(32).to(device), normal(32, 2).mul(8).round().to(device, torch.float16)
    found = rg.gradient(kernel(body, "__half")).pullback(1, 32, seed * 0, x, seeds={"y": seed})["x"]
    assert_near(found, seed[:, 0] + 2 * seed[:, 1])


@pytest.mark.parametrize(
    ("body", "input"),
    [
        ("y[I] = FLOAT(BITS(x[I]) & 0xffff0000u)", "float"),
        ("y[I] = FLOAT(BITS(x[I]) ^ I << 30)", "float"),
        ("y[I] = FLOAT(BITS(x[I]) + (I << 23))", "float"),
        ("y[I] = FLOAT(BITS(x[I]) ^ BITS(x[I ^ 1]))", "float"),
        ("__shared__ float t[32]; t[I] = x[I]; __syncthreads(); y[I] = FLOAT(((unsigned*)t)[I ^ 1] << 16)", "float"),
        (f"{WORD} y[I] = FLOAT(w << 16)", "__half"),
        (f"{WORD} y[I] = FLOAT(w << 15)", "__nv_bfloat16"),
        ("y[I] = __hiloint2double(__double2loint(x[I]), __double2hiint(x[I]))", "double"),
        (
            "y[I] = __hiloint2double(__shfl_sync(~0u, __double2hiint(x[I]), 0),"
            "__shfl_sync(~0u, __double2loint(x[I]), 1))",
            "double",
        ),
    ],
)
def test_other_tricks_are_refused(body, input):
    with pytest.raises(rg.SourceError, match="another type"):
        rg.gradient(kernel(body, input=input), "y, x")


def test_a_flipped_sign_is_a_negation():
    check(
        cleaned(recognise_bit_idioms),
        """
        (%y: global[f32], %x: f32) {
          %bits: u32 = bitcast %x
          %flipped: u32 = xor %bits, 2147483648:u32
          %v: f32 = bitcast %flipped
          Store %y, 0, %v
        }
        """,
        """
        (%y: global[f32], %x: f32) {
          %v: f32 = neg %x
          Store %y, 0, %v
        }
        """,
    )


def test_an_integer_that_is_kept_in_a_float_is_never_negated():
    check(
        recognise_bit_idioms,
        """
        (%y: global[f32], %colour: u32) {
          %marked: u32 = xor %colour, 2147483648:u32
          %v: f32 = bitcast %marked
          Store %y, 0, %v
        }
        """,
    )
