"""Estimating a kernel's time from its tiling. Nothing is timed, and only the order of the estimates matters.

The rates here and in the kernels' own estimates were measured on an H100. They are for one multiprocessor, so another
card is taken for an H100 with its own number of them.
"""

from dnnkit.backends.gpu.card import Card
from dnnkit.core.integers import ceil_div
from dnnkit.core.spec import ArraySpec

LAUNCH_NS = 2000
MEMORY_BYTES_PER_NS = 21  # one multiprocessor's share
CACHE_BYTES_PER_NS = 72  # from L2


def seconds(card: Card, *, programs: int, resident: int, busy_ns: float, alone_ns: float, memory_bytes: int) -> float:
    """The time of a kernel whose programs run in waves, `resident` at a time on each multiprocessor.

    A program occupies its multiprocessor for `busy_ns`, and takes `alone_ns` with no other to hide its waits.
    """
    waves, rest = divmod(ceil_div(programs, card.multiprocessors), resident)
    compute = waves * max(alone_ns, resident * busy_ns) + (max(alone_ns, rest * busy_ns) if rest else 0)
    memory = memory_bytes / (MEMORY_BYTES_PER_NS * card.multiprocessors)
    # A soft maximum, because the two never overlap perfectly. It also breaks ties between memory-bound tilings.
    return (LAUNCH_NS + (compute**3 + memory**3) ** (1 / 3)) * 1e-9


def pass_seconds(card: Card, memory_bytes: float) -> float:
    """A launch that is bound by memory."""
    return (LAUNCH_NS + memory_bytes / (MEMORY_BYTES_PER_NS * card.multiprocessors)) * 1e-9


def copy_seconds(card: Card, spec: ArraySpec) -> float:
    """A launch of its own that changes an array's layout, at about half of the memory's speed."""
    return LAUNCH_NS * 1e-9 + pass_seconds(card, 4 * spec.nbytes)
