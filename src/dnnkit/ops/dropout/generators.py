"""The random streams, in NumPy. Each gives the 32-bit draw at any position without those before it."""

import functools

import numpy as np

WORD = 2**32 - 1

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

XORWOW_COUNTER_STEP = 362437
_RUN = 64  # draws that follow each skip


def philox_block(counter: list[np.ndarray], key: tuple[int, int]) -> list[np.ndarray]:
    """Philox 4x32-10. Its words are held in uint64, which has room for their products."""
    c0, c1, c2, c3 = counter
    for done in range(PHILOX_ROUNDS):
        k0, k1 = ((word + done * step) & WORD for word, step in zip(key, PHILOX_KEY_STEPS))
        first, second = c0 * PHILOX_MULTIPLIERS[0], c2 * PHILOX_MULTIPLIERS[1]
        c0, c1, c2, c3 = second >> 32 ^ c1 ^ k0, second & WORD, first >> 32 ^ c3 ^ k1, first & WORD
    return [c0, c1, c2, c3]


def philox(seed: int, positions: np.ndarray) -> np.ndarray:
    """Draw d is word d % 4 of the block whose counter is d // 4 and whose key is the seed, low words first."""
    block, zero = positions >> 2, np.zeros_like(positions)
    words = philox_block([block & WORD, block >> 32, zero, zero], (seed & WORD, seed >> 32))
    return np.choose((positions & 3).astype(np.intp), words).astype(np.uint32)


def xorwow_start(seed: int) -> tuple[np.ndarray, int]:
    """The five words and the counter before draw 0, seeded as rocRAND and MIOpen do it."""
    low = 1228688033 * (seed & WORD ^ 0x2C7F967F) & WORD
    high = 2073658381 * (seed >> 32 ^ 0xA03697CB) & WORD
    words = 123456789 + low, 362436069 ^ low, 521288629 + high, 88675123 ^ high, 5783321 + low
    return np.array([word & WORD for word in words], np.uint32), (6615241 + low + high) & WORD


def xorwow_step(words: np.ndarray) -> np.ndarray:
    """The next state of each row of five words. A draw is its last word plus the counter, which has stepped too."""
    t, last = words[:, 0] ^ words[:, 0] >> 2, words[:, 4]
    return np.column_stack([words[:, 1:], last ^ last << 4 ^ t ^ t << 1])


@functools.cache
def xorwow_jumps() -> np.ndarray:
    """As [64, 160, 5]: entry [k, 32 * w + i] is what bit i of word w adds, by XOR, to the state 2 ** k steps on."""
    jumps = [xorwow_step(_words(np.eye(160, dtype=np.uint8)))]
    while len(jumps) < 64:
        jumps.append(_jumped(jumps[-1], jumps[-1]))
    return np.array(jumps)


def xorwow_skip(words: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """One state's five words after each of so many steps."""
    states, needed = np.tile(words, (len(distances), 1)), int(np.bitwise_or.reduce(distances))
    for level in (level for level in range(needed.bit_length()) if needed >> level & 1):
        moving = (distances >> level & 1).astype(bool)
        states[moving] = _jumped(states[moving], xorwow_jumps()[level])
    return states


def xorwow(seed: int, positions: np.ndarray) -> np.ndarray:
    words, counter = xorwow_start(seed)
    runs, run_of = np.unique(positions // _RUN, return_inverse=True)
    states, last_words = xorwow_skip(words, runs * _RUN), []
    for _ in range(_RUN):
        states = xorwow_step(states)
        last_words.append(states[:, 4])
    counters = (counter + (positions + 1) * XORWOW_COUNTER_STEP).astype(np.uint32)
    return np.array(last_words)[positions % _RUN, run_of] + counters


def _jumped(states: np.ndarray, jump: np.ndarray) -> np.ndarray:
    """A step is linear over single bits, so this is a matrix product modulo 2."""
    return _words((_bits(states) @ _bits(jump)).astype(np.uint8) & 1)


def _bits(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").astype(np.float32)


def _words(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits, axis=1, bitorder="little").view(np.uint32)


GENERATORS = {"philox": philox, "xorwow": xorwow}  # each takes a seed, and a vector of positions as uint64
