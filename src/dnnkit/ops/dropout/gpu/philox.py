"""Philox 4x32-10 inside a kernel. Any draw costs the same, about ten instructions."""

import triton
import triton.language as tl

from dnnkit.ops.dropout.generators import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, PHILOX_MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(tl.constexpr, PHILOX_KEY_STEPS)


@triton.jit
def kept_bits(
    seed: tl.tensor, position: tl.tensor, least_kept: tl.tensor, in_step: tl.tensor, DRAWS: tl.constexpr
) -> tl.tensor:
    """Bit i tells whether draw `position + i` keeps its element. `in_step` says that every position starts a block."""
    first, bits = position >> 2, tl.zeros(position.shape, tl.uint32)
    # A `while`, because Triton would repeat any other code in each thread that uses one of these bits.
    block = tl.full((), 0, tl.uint32)
    while block < DRAWS // 4:
        bits |= _block_bits(seed, first + block, least_kept) << 4 * block
        block += 1
    if not in_step:
        beyond = _block_bits(seed, first + DRAWS // 4, least_kept).to(tl.uint64) << DRAWS
        bits = ((beyond | bits.to(tl.uint64)) >> (position & 3)).to(tl.uint32)
    return bits


@triton.jit
def _block_bits(seed: tl.tensor, counter: tl.tensor, least_kept: tl.tensor) -> tl.tensor:
    c0, c1 = _halves(counter)
    k0, k1 = _halves(seed)
    c2, c3 = tl.zeros_like(c0), tl.zeros_like(c0)
    for _ in tl.static_range(_ROUNDS):
        low_0, high_0 = _halves(c0.to(tl.uint64) * _MULTIPLIER_0)
        low_1, high_1 = _halves(c2.to(tl.uint64) * _MULTIPLIER_1)
        c0, c1, c2, c3 = high_1 ^ c1 ^ k0, low_1, high_0 ^ c3 ^ k1, low_0
        k0, k1 = k0 + _KEY_STEP_0, k1 + _KEY_STEP_1
    words, bits = (c0, c1, c2, c3), tl.zeros_like(c0)
    for word in tl.static_range(4):
        bits |= (words[word] >= least_kept).to(tl.uint32) << word
    return bits


@triton.jit
def _halves(number: tl.tensor) -> tl.tuple:
    return number.to(tl.uint32), (number >> 32).to(tl.uint32)
