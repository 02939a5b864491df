"""Huge pages for large results, which NumPy asks for and PyTorch does not.

The C library hands such memory back to the system when it is freed. A training step then faults it in again, and in
pages of 4 KB that takes longer than a batch norm.
"""

import ctypes
import functools
import mmap
from typing import Any

HUGE_PAGE = 2 << 20
LEAST_BYTES = 2 * HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")


def on_huge_pages(tensor: Any) -> Any:
    """For a new, dense tensor. The system may decline."""
    if tensor.nbytes >= LEAST_BYTES and tensor.is_cpu:
        start = tensor.data_ptr()
        _madvise()(start - start % mmap.PAGESIZE, tensor.nbytes, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", ctypes.CDLL(None)))
