"""ONNX's element types."""

from typing import Any

import numpy as np
import onnx

from dnnkit.core.dtypes import ARRAY_DTYPES, DTYPES
from dnnkit.core.errors import InvalidArgument, Unsupported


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


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Packed weights on a GPU have PyTorch's."""
    return ARRAY_DTYPES[str(dtype).removeprefix("torch.")].numpy
