"""Memory between two guard pages, so that a stray access crashes the test."""

import ctypes
import mmap

import numpy as np

from dnnkit.backends.cpu import memory
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import round_up

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_MAP_NORESERVE = 0x4000  # Linux's, without which it refuses to map more than it has


def guarded_bytes(size, *, at_end=True, poisoned=True):
    """`size` bytes of 0xFF (NaN in every floating type) that touch the guard page after them, or the one before.

    If they are not `poisoned` they are zeros, which take no memory until they are written.
    """
    page = mmap.PAGESIZE
    inner, flags = round_up(size, page), mmap.MAP_PRIVATE | mmap.MAP_ANON | (0 if poisoned else _MAP_NORESERVE)
    raw = np.frombuffer(mmap.mmap(-1, inner + 2 * page, flags=flags), np.uint8)
    if poisoned:
        raw[page:-page] = 0xFF
    assert _mprotect(raw.ctypes.data, page, 0) == _mprotect(raw.ctypes.data + page + inner, page, 0) == 0
    start = page + (inner - size if at_end else 0)
    return raw[start : start + size]


class GuardedBlock:
    """Exactly as large as was asked for, full of NaN, and against a guard page."""

    def __init__(self, size):
        self._owner = guarded_bytes(round_up(size, CACHE_LINE))
        self.address, self.size = self._owner.ctypes.data, size


def guard_workspaces(monkeypatch):
    """Every workspace and every packed form of weights on the CPU becomes a new GuardedBlock."""
    monkeypatch.setattr(memory, "Block", GuardedBlock)
    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", -1)
    monkeypatch.setattr(memory, "_idle", [])
