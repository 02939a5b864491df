"""Whether arrays share memory, from their addresses and strides alone."""

import functools
from types import SimpleNamespace

import numpy as np

from dnnkit.core.spec import ArraySpec

_ORIGIN = 1 << 62  # any address will do: nothing is read
_MOST_WORK = 1 << 20  # the exact problem is NP-hard; views that take longer than this count as overlapping


@functools.lru_cache(maxsize=1024)
def overlaps(first: ArraySpec, second: ArraySpec, distance: int) -> bool:
    """Whether they share a byte when `second` starts `distance` bytes after `first`."""
    try:
        return np.shares_memory(_phantom(first, 0), _phantom(second, distance), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(spec: ArraySpec) -> bool:
    """Whether two of its elements may share a byte, as in a broadcast view."""
    reach = spec.dtype.size
    for stride, size in sorted((abs(stride), size) for stride, size in zip(spec.strides, spec.shape) if size > 1):
        if stride < reach:
            return spec.size > 0
        reach += (size - 1) * stride
    return False


def _phantom(spec: ArraySpec, offset: int) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (_ORIGIN + offset, True),
        "shape": spec.shape,
        "strides": spec.strides,
        "typestr": f"|V{spec.dtype.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
