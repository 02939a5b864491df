"""The loops around a product of two matrices, which a kernel walks by its task's number."""

from collections.abc import Sequence

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.core.loops import Loop


def batch_arguments(batch: Sequence[Loop]) -> dict[str, float]:
    arguments: dict[str, float] = {}
    for level, loop in enumerate(reversed(batch)):
        arguments |= {f"batch{level}": loop.size} | {f"batch{level}.{n}": each for n, each in enumerate(loop.strides)}
    return arguments


def batch_start(b: KernelBuilder, product: Value, loops: int, array: int) -> Value:
    """Where that product's matrix starts in one of the call's arrays."""
    start = b.array(array)
    for level in range(loops):
        size = b.argument(f"batch{level}")
        start, product = start + product % size * b.argument(f"batch{level}.{array}"), product // size
    return start
