"""Computes the polynomials with which the XORWOW generator jumps ahead. A polynomial over GF(2) is an int's bits."""

from __future__ import annotations

import functools

_STATE_BITS = 160
_POWERS = 67 + 64  # a sequence is 2^67 steps, and there are 2^64 sequences
_WORD = 0xFFFFFFFF


def _output_bits(count: int) -> list[int]:
    v, bits = [1, 0, 0, 0, 0], []
    for _ in range(count):
        t = v[0] ^ v[0] >> 2
        v = [*v[1:], (v[4] ^ v[4] << 4 ^ t ^ t << 1) & _WORD]
        bits.append(v[4] & 1)
    return bits


def _characteristic_polynomial() -> int:
    """By Berlekamp and Massey's algorithm, from the generator's own output."""
    current, previous, length, window = 1, 1, 0, 0
    for at, bit in enumerate(_output_bits(2 * _STATE_BITS)):
        window, previous = window << 1 | bit, previous << 1
        if (window & current).bit_count() % 2:
            current, old = current ^ previous, current
            if 2 * length <= at:
                length, previous = at + 1 - length, old
    return int(f"{current:0{_STATE_BITS + 1}b}"[::-1], 2)


@functools.cache
def jump_table() -> str:
    """C++ for x^(2^k) modulo the characteristic polynomial, five words for each k."""
    modulus, power, words = _characteristic_polynomial(), 0b10, []
    for _ in range(_POWERS):
        words += [power >> shift & _WORD for shift in range(0, _STATE_BITS, 32)]
        power = int("0".join(f"{power:b}"), 2)  # squaring spreads the bits
        while power.bit_length() > _STATE_BITS:
            power ^= modulus << power.bit_length() - 1 - _STATE_BITS
    return f"__device__ const unsigned __rg_xorwow_jumps[] = {{{', '.join(map(hex, words))}}};\n"
