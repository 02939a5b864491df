"""Arrays past 2^31 elements that repeat a short period. On the host they take only the memory of that period."""

import ctypes
import math
import mmap
import os
import sys

import numpy as np

from dnnkit.core.arrays import allocator, assign, is_tensor
from tests.guarded import guarded_bytes
from tests.soak.trial import drawn

ELEMENTS = 2**31 * 33 // 32  # enough past the limit that a sum shows it if the rest is lost

_LEAST_PERIOD = 1 << 22  # bytes, so that the mappings are few
_MAP_FIXED = 0x10
_CHUNK = 1 << 24

_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes, _mmap.restype = (ctypes.c_size_t,) * 2 + (ctypes.c_int,) * 3 + (ctypes.c_size_t,), ctypes.c_size_t


def repeating(period, spec):
    """A read-only array whose memory, laid out as the dense `spec` says, holds the values of `period` over and over.

    A period with an odd factor in its length shows an offset that is wrong by a power of two.
    """
    whole_pages = math.lcm(period.nbytes, mmap.PAGESIZE)
    size = whole_pages * math.ceil(_LEAST_PERIOD / whole_pages)
    memory = guarded_bytes(math.ceil(spec.nbytes / size) * size, at_end=False, poisoned=False)
    with open(os.memfd_create("period"), "wb") as file:
        file.write(period.tobytes() * (size // period.nbytes))
        file.flush()
        for start in range(memory.ctypes.data, memory.ctypes.data + len(memory), size):
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
            assert _mmap(start, size, mmap.PROT_READ, flags, file.fileno(), 0) == start
    return np.ndarray(spec.shape, spec.dtype.numpy, memory, 0, spec.strides)


def tiled(period, spec):
    """The same values in memory of their own, on the device of `spec`."""
    array, period = empty(spec), period.reshape(-1)[: spec.size]
    flat, whole = _memory_of(array, spec), spec.size - spec.size % len(period)
    assign(flat[: len(period)], period)
    flat[len(period) : whole].reshape(-1, len(period))[...] = flat[: len(period)]
    flat[whole:] = flat[: spec.size - whole]
    return array


def placed(period, spec):
    return repeating(period, spec) if spec.device.kind == "cpu" else tiled(period, spec)


def periods(call):
    """Random values for each input of that call, in the order of their memory."""
    random = np.random.default_rng(0)
    return [spec and drawn(call, name, spec, random).transpose(spec.order) for name, spec in call.operands[0]]


def empty(spec):
    like = None if spec.device.kind == "cpu" else sys.modules["torch"].empty(0, device=str(spec.device))
    return allocator(like, spec, spec.order)()


def words(array, spec):
    """Its memory as integers of the size of its elements, in chunks."""
    integers = getattr(sys.modules["torch"] if is_tensor(array) else np, f"int{8 * spec.dtype.size}")
    flat = _memory_of(array, spec).view(integers)
    return [flat[start : start + _CHUNK] for start in range(0, spec.size, _CHUNK)]


def zeros(spec):
    array = empty(spec)
    array[...] = 0
    return array


def _memory_of(array, spec):
    return (array.permute(spec.order) if is_tensor(array) else array.transpose(spec.order)).reshape(-1)
