"""Turning a stretch of a random stream into one bit a draw, which is set if that draw keeps its element."""

from collections.abc import Callable

from dnnkit.backends.cpu.builder import Variable
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import lane_numbers
from dnnkit.backends.cpu.values import I32, I64, POINTER, Type, Value
from dnnkit.ops.dropout import generators
from dnnkit.ops.dropout.cpu.numbers import COUNTER, LEAST_KEPT, OFFSET, SEED, STATE, number

Meanwhile = Callable[[int], None]  # emits other work beside so many draws

_WORD = generators.WORD


def _keeps(draws: Value, least: Value) -> Value:
    return ~draws.in_range(least)


class Philox:
    """Each lane computes a block of four draws. Its words lie in 64-bit lanes, where one instruction multiplies them.

    The vector units bound it, at about 60 operations for a register of blocks.
    """

    slack = 64 + 3  # the bits that it may write beyond those asked for

    def __init__(self, b: KernelBuilder) -> None:
        self._b, self._type = b, I64.times(b.target.vector_bytes // 4)

    def phase(self, position: Value) -> Value:
        """The bit at which `fill` puts the draw of that element."""
        return (position + number(self._b, OFFSET, position.type)) & 3

    def fill(self, bits: Value, position: Value, count: Value, meanwhile: Meanwhile) -> None:
        b, blocks, seed = self._b, self._type.lanes, number(self._b, SEED)
        keys = [
            [
                b.broadcast(word + done * step, blocks)
                for word, step in zip((seed, seed >> 32), generators.PHILOX_KEY_STEPS)
            ]
            for done in range(generators.PHILOX_ROUNDS)
        ]
        least = number(b, LEAST_KEPT, I32.times(4 * blocks))
        counters = b.variable(b.broadcast((position + number(b, OFFSET)) >> 2, blocks) + lane_numbers(b, self._type))
        with b.loop(count + self.phase(position), 4 * blocks) as done:
            meanwhile(4 * blocks)
            draws = self._draws(counters.get(), keys)
            b.store(b.reinterpret(_keeps(draws, least), Type(f"i{4 * blocks}")), bits + (done >> 3))
            counters.set(counters.get() + blocks)

    def _draws(self, counters: Value, keys: list[list[Value]]) -> Value:
        """Only the low half of a lane counts."""
        b, blocks = self._b, self._type.lanes
        c0, c1, c2, c3 = counters, counters >> 32, *[b.constant(self._type, 0)] * 2
        for k0, k1 in keys:
            first, second = ((c & _WORD) * factor for c, factor in zip((c0, c2), generators.PHILOX_MULTIPLIERS))
            c0, c1, c2, c3 = second >> 32 ^ c1 ^ k0, second, first >> 32 ^ c3 ^ k1, first
        halves = b.reinterpret(b.concatenate([c0, c1, c2, c3]), I32.times(8 * blocks))
        return b.shuffle(halves, [2 * (word * blocks + block) for block in range(blocks) for word in range(4)])


class Xorwow:
    """Each lane skips to its own part of the stretch, and then steps through it.

    A skip takes a product with a 160 x 160 matrix of bits for each bit of its distance, so stretches must be long.
    """

    slack = 32 * 16

    def __init__(self, b: KernelBuilder) -> None:
        self._b, self._type = b, I32.times(b.target.vector_bytes // 4)

    def phase(self, position: Value) -> Value:
        return self._b.constant(position.type, 0)

    def fill(self, bits: Value, position: Value, count: Value, meanwhile: Meanwhile) -> None:
        b, type, lanes = self._b, self._type, self._type.lanes
        words_each, least = (count + (32 * lanes - 1)) // (32 * lanes), number(b, LEAST_KEPT, type)
        distances = b.broadcast(position, lanes) + lane_numbers(b, type.of(I64)) * b.broadcast(32 * words_each, lanes)
        state = self._skip(distances)
        counter = b.variable(number(b, COUNTER, type) + b.convert(distances, type) * generators.XORWOW_COUNTER_STEP)
        with b.loop(words_each) as word:
            kept = b.variable(b.constant(type, 0))
            with b.loop(32, 8):
                words = [each.get() for each in state]
                for _ in range(8):
                    t = words[0] ^ words[0] >> 2
                    words = [*words[1:], t ^ t << 1 ^ words[4] ^ words[4] << 4]
                    counter.set(counter.get() + generators.XORWOW_COUNTER_STEP)
                    moved = kept.get() >> 1
                    kept.set(b.select(_keeps(words[4] + counter.get(), least), moved | -(1 << 31), moved))
                for each, value in zip(state, words):
                    each.set(value)
            for lane in range(lanes):
                b.store(b.lane(kept.get(), lane), bits + 4 * (lane * words_each + word))

    def _skip(self, distances: Value) -> list[Variable]:
        b, type = self._b, self._type
        state = [b.variable(number(b, STATE + word, type)) for word in range(5)]
        left, matrix = b.variable(distances), b.variable(b.argument("jumps", POINTER))
        with b.repeat() as leave_if:
            leave_if(~b.any(left.get().differs(0)))
            moves = (left.get() & 1).differs(0)
            with b.when(b.any(moves)):
                jumped = [b.variable(b.constant(type, 0)) for _ in state]
                for word, source in enumerate(state):
                    with b.loop(32) as bit:
                        is_set = (source.get() & b.broadcast(b.convert(b.index(1) << bit, I32), type.lanes)).differs(0)
                        for index, total in enumerate(jumped):
                            term = b.load(I32, matrix.get() + (20 * bit + (640 * word + 4 * index)))
                            total.set(b.select(is_set, total.get() ^ b.broadcast(term, type.lanes), total.get()))
                for each, total in zip(state, jumped):
                    each.set(b.select(moves, total.get(), each.get()))
            left.set(left.get() >> 1)
            matrix.set(matrix.get() + 160 * 20)
        return state


STREAMS: dict[str, type[Philox | Xorwow]] = {"philox": Philox, "xorwow": Xorwow}
