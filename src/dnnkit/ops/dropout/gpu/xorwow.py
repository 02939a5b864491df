"""XORWOW inside a kernel. A draw follows from the one before in nine instructions, but a start takes two thousand.

A step is linear over single bits, so a state reaches its start in two jumps. A program's threads together multiply it
by the step's matrix to the power of each bit of the program's position. Each then goes its own distance d further: the
matrix to the power d is a polynomial of degree 159 in the matrix, so that state is an XOR of some of the next 160.
"""

import functools
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.table import Table
from dnnkit.ops.dropout.generators import XORWOW_COUNTER_STEP, xorwow_jumps

_CHARACTERISTIC = 0x100000F0E0F3C0035000621210861003000060001  # the matrix's polynomial: bit k stands for x ** k
_COUNTER_STEP = tl.constexpr(XORWOW_COUNTER_STEP)


@functools.cache
def jump_table(card: Card) -> Table:
    """As [level, word of the result, bit of the state]."""
    return Table(np.ascontiguousarray(xorwow_jumps().transpose(0, 2, 1)).view(np.int32), card)


def polynomial_table(card: Card, counts: Sequence[int], distances: Sequence[int]) -> Table:
    """As [word, lane], for lanes that form nested loops of these counts, and lie so far apart along each."""
    polynomials = [1]
    for count, distance in zip(reversed(counts), reversed(distances)):
        inner, step = len(polynomials), _power_of_x(distance)
        for lane in range(inner * (count - 1)):
            polynomials.append(_product(polynomials[lane], step))
    words = np.frombuffer(b"".join(each.to_bytes(20, "little") for each in polynomials), np.int32)
    return Table(words.reshape(-1, 5).T.copy(), card)


def _power_of_x(exponent: int) -> int:
    power = 1
    for digit in f"{exponent:b}":
        power = _product(power, power << int(digit))
    return power


def _product(a: int, b: int) -> int:
    """Modulo the characteristic polynomial."""
    total = 0
    for digit in f"{b:b}":
        total = total << 1 ^ a * (digit == "1")
        total ^= _CHARACTERISTIC * (total >> 160)
    return total


@triton.jit
def start(
    seeded: tl.tuple, jumps: tl.tensor, polynomials: tl.tensor, position: tl.tensor, distance: tl.tensor
) -> tl.tuple:
    """Each lane's five words and counter, `distance` draws after the program's `position`."""
    LANES: tl.constexpr = distance.shape[0]
    words = _jumped(seeded, jumps, position)
    zero = tl.zeros((LANES,), tl.uint32)
    found = (zero, zero, zero, zero, zero)
    part = 0
    while part < 5:
        coefficients = tl.load(polynomials + part * LANES + tl.arange(0, LANES)).to(tl.uint32)
        for bit in tl.static_range(32):
            taken = (coefficients >> bit & 1) != 0
            summed: tl.tuple = ()
            for word in tl.static_range(5):
                summed += (tl.where(taken, found[word] ^ words[word], found[word]),)
            found, words = summed, _stepped(words)
        part += 1
    return found, seeded[5].to(tl.uint32) + (position.to(tl.uint32) + distance.to(tl.uint32)) * _COUNTER_STEP


@triton.jit
def kept_bits(state: tl.tuple, least_kept: tl.tensor, DRAWS: tl.constexpr) -> tl.tuple:
    """Bit i tells whether the i-th draw from here keeps its element. With the state after them."""
    words, counter = state
    bits = tl.zeros_like(counter)
    for draw in tl.static_range(DRAWS):
        words, counter = _stepped(words), counter + _COUNTER_STEP
        bits = tl.where(words[4] + counter >= least_kept, bits | (1 << draw), bits)
    return bits, (words, counter)


@triton.jit
def _stepped(words: tl.tuple) -> tl.tuple:
    t = words[0] ^ words[0] >> 2
    return words[1], words[2], words[3], words[4], words[4] ^ words[4] << 4 ^ t ^ t << 1


@triton.jit
def _jumped(seeded: tl.tuple, jumps: tl.tensor, distance: tl.tensor) -> tl.tuple:
    """A thread takes one bit of each word."""
    words: tl.tuple = ()
    for word in tl.static_range(5):
        words += (seeded[word].to(tl.uint32),)
    bit = tl.arange(0, 32)
    while distance != 0:
        if distance & 1:
            moved: tl.tuple = ()
            for result in tl.static_range(5):
                terms = tl.zeros((32,), tl.uint32)
                for word in tl.static_range(5):
                    column = tl.load(jumps + 160 * result + 32 * word + bit).to(tl.uint32)
                    terms ^= column * (words[word] >> bit.to(tl.uint32) & 1)
                moved += (tl.xor_sum(terms, 0),)
            words = moved
        distance >>= 1
        jumps += 800
    return words
