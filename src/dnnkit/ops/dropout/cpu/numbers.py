"""The numbers that change from call to call. Kernels find them in an array, so a new seed costs little."""

import struct

import numpy as np

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import F64, I64, Type, Value
from dnnkit.ops.dropout import generators
from dnnkit.ops.dropout.problem import Chances

PLACE = 3  # among the kernel's arrays
SCALE, LEAST_KEPT, SEED, OFFSET, COUNTER, STATE = range(6)  # XORWOW's counter and five words are those at the offset


def packed(chances: Chances, generator: str | None) -> np.ndarray:
    record = struct.pack("d3Q", *chances)
    if generator == "xorwow":
        words, counter = generators.xorwow_start(chances.seed)
        words = generators.xorwow_skip(words, np.array([chances.offset], np.uint64))[0]
        counter += chances.offset * generators.XORWOW_COUNTER_STEP
        record += struct.pack("6Q", counter & generators.WORD, *words)
    return np.frombuffer(record, np.uint8)


def number(b: KernelBuilder, field: int, type: Type = I64) -> Value:
    """In every lane, if that type is a vector."""
    value = b.convert(b.load(F64 if field == SCALE else I64, b.array(PLACE) + 8 * field), type.times(0))
    return b.broadcast(value, type.lanes) if type.lanes else value
