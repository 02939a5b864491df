"""How much memory a model's constants may take, since a small file can ask for any amount."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.core.errors import InvalidArgument

MOST_CONSTANT_BYTES = 1 << 30  # of one that is computed; one that the file spells out may be larger
MOST_FOLDED_BYTES = 8 << 30  # of all of them


def constant_bytes(shape: Sequence[int], dtype: Any) -> int:
    """Call it before allocating."""
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"the shape {tuple(shape)} has a negative size")
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MOST_CONSTANT_BYTES:
        raise InvalidArgument(
            f"a constant of shape {tuple(shape)} would take {size:,} bytes, over the limit of {MOST_CONSTANT_BYTES:,}"
        )
    return size
