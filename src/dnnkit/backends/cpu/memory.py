"""Memory that kernels work in. A call borrows a block and returns it, so the next call finds it warm."""

import numpy as np

from dnnkit.core.arrays import CACHE_LINE, numpy_address
from dnnkit.core.integers import ceil_div
from dnnkit.core.pages import HUGE_PAGE

MOST_KEPT_BYTES = 256 << 20  # a larger block goes back to the system after its call


def odd_lines(nbytes: int) -> int:
    """A stride of at least so many bytes that visits every set of a cache."""
    return (ceil_div(nbytes, CACHE_LINE) | 1) * CACHE_LINE


class Block:
    __slots__ = ("_owner", "address", "size")

    def __init__(self, size: int) -> None:
        # On huge pages, which NumPy asks for from 4 MB, a block that fits the cache has no conflicts in it.
        alignment = HUGE_PAGE if size >= HUGE_PAGE // 4 else CACHE_LINE
        self._owner = np.empty(size + 2 * alignment, np.uint8)
        self.address, self.size = numpy_address(self._owner) // alignment * alignment + alignment, size


_idle: list[Block] = []  # at most one for each caller that has run beside others


def borrow(size: int) -> Block:
    try:
        block = _idle.pop()
    except IndexError:
        return Block(size)
    return block if block.size >= size else Block(size)


def give_back(block: Block) -> None:
    if block.size <= MOST_KEPT_BYTES:
        _idle.append(block)
