"""Arrays in memory whose bounds are watched: by guard pages on the host, and by compute-sanitizer on a card."""

import sys

import numpy as np

from dnnkit.core.arrays import to_numpy
from tests.guarded import guarded_bytes

POISON = 0xFF  # NaN in every floating type
MOST_POISONED_BYTES = 1 << 28  # The gaps of an array that spans more are never touched, and so take no memory.


class Placed:
    """`array` is laid out as `spec` says, over `memory`, which it starts or ends with. All of it starts as poison."""

    def __init__(self, spec, *, at_end):
        low, high = spec.span
        self.spec, self._is_far, self._start = spec, high - low > MOST_POISONED_BYTES, -low
        if spec.device.kind == "cpu":
            self.memory = guarded_bytes(high - low, at_end=at_end, poisoned=not self._is_far)
            self.array = np.ndarray(spec.shape, spec.dtype.numpy, self.memory, -low, spec.strides)
        else:
            self._start = 0 if spec.aligned else spec.dtype.size
            self.memory = _device_bytes(self._start + high, at_end=at_end, poisoned=not self._is_far)
            self.array = self.memory[self._start :].view(spec.dtype.torch).as_strided(spec.shape, spec.steps)
        if self._is_far:
            self.write(np.full(spec.nbytes, POISON, np.uint8).view(spec.dtype.numpy).reshape(spec.shape))

    def write(self, values):
        """Along a broadcast dimension, only the first counts."""
        distinct = (*(slice(None if stride else 1) for stride in self.spec.strides), ...)
        if isinstance(self.array, np.ndarray):
            self.array[distinct] = values[distinct]
        else:
            bits = np.array(values[distinct], order="C").view(f"i{values.itemsize}")
            self.array[distinct] = sys.modules["torch"].from_numpy(bits).view(self.array.dtype)

    def read(self):
        return np.array(to_numpy(self.array if isinstance(self.array, np.ndarray) else self.array.contiguous()))

    def has_clean_gaps(self):
        if self._is_far or self.spec.nbytes >= len(self.memory):
            return True
        memory = to_numpy(self.memory).copy()
        shape, strides = (*self.spec.shape, self.spec.dtype.size), (*self.spec.strides, 1)
        np.ndarray(shape, np.uint8, memory, self._start, strides)[...] = POISON
        return bool((memory == POISON).all())


def _device_bytes(size, *, at_end, poisoned):
    """They start on a multiple of 16. Without a card they are on the host, for Triton's interpreter."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():
        return torch.from_numpy(guarded_bytes(size + -size % 16, at_end=at_end, poisoned=poisoned)[:size])
    memory = torch.empty(size, dtype=torch.uint8, device="cuda")
    return memory.fill_(POISON) if poisoned else memory
