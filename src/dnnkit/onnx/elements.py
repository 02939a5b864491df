"""ONNX's element types, and the limits on constants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from dnnkit.core.dtypes import ARRAY_DTYPES, DTYPES
from dnnkit.core.errors import InvalidArgument, Unsupported

MOST_CONSTANT_BYTES = 1 << 30  # of one that is computed; one that the file spells out may be larger
MOST_FOLDED_BYTES = 8 << 30  # of all of them


def dtype_of(code: int) -> np.dtype[Any]:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise InvalidArgument(f"{code} is no element type") from None


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.name in DTYPES


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The floating type that sums and statistics are kept in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def check_runs(dtype: np.dtype[Any]) -> None:
    if dtype.name not in ARRAY_DTYPES:
        name = "string" if dtype.hasobject else dtype.name
        raise Unsupported(f"no kernel takes {name}; the types are {', '.join(ARRAY_DTYPES)}")


def constant_bytes(shape: Sequence[int], dtype: Any) -> int:
    """Call it before allocating."""
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"the shape {tuple(shape)} has a negative size")
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MOST_CONSTANT_BYTES:
        raise InvalidArgument(
            f"a constant of shape {tuple(shape)} would take {size:,} bytes, over the limit of {MOST_CONSTANT_BYTES:,}"
        )
    return size


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Packed weights on a GPU have PyTorch's."""
    return ARRAY_DTYPES[str(dtype).removeprefix("torch.")].numpy
