"""Memory between two guard pages, so that a stray access crashes the test."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_bytes(size, *, at_end=True):
    """`size` bytes of 0xFF (NaN in every floating type) that touch the guard page after them, or the one before."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    raw = np.frombuffer(mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON), np.uint8)
    raw[:] = 0xFF
    assert _mprotect(raw.ctypes.data, page, 0) == _mprotect(raw.ctypes.data + page + inner, page, 0) == 0
    start = page + (inner - size if at_end else 0)
    return raw[start : start + size]
