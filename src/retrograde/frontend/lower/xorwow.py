"""Computes the polynomials with which the XORWOW generator jumps ahead. A polynomial over GF(2) is an int's bits."""

from __future__ import annotations

import functools

_STATE_BITS = 160
_POWERS = 67 + 64  # a sequence is 2^67 steps, and there are 2^64 sequences
_WORD = 0xFFFFFFFF
_CHARACTERISTIC = 0x100000F0E0F3C0035000621210861003000060001  # of the generator's step, which is linear over bits


@functools.cache
def jump_table() -> str:
    """C++ for x^(2^k) modulo the characteristic polynomial, five words for each k."""
    power, words = 0b10, []
    for _ in range(_POWERS):
        words += [power >> shift & _WORD for shift in range(0, _STATE_BITS, 32)]
        power = int("0".join(f"{power:b}"), 2)  # squaring spreads the bits
        while power.bit_length() > _STATE_BITS:
            power ^= _CHARACTERISTIC << power.bit_length() - 1 - _STATE_BITS
    return f"__device__ const unsigned __rg_xorwow_jumps[] = {{{', '.join(map(hex, words))}}};\n"
