"""Other libraries' arrays (JAX, CuPy), taken in and handed back through DLPack without a copy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.core import extras
from dnnkit.core.arrays import is_native, is_tensor, to_numpy
from dnnkit.core.errors import InvalidArgument

_DLPACK_HOST = (1, 3)  # ordinary and pinned memory


def is_foreign(array: Any) -> bool:
    return array is not None and not is_native(array) and hasattr(type(array), "__dlpack_device__")


def is_immutable(array: Any) -> bool:
    """JAX's arrays cannot be written, and are always in C order."""
    return type(array).__module__.startswith("jax")


def adopt(name: str, array: Any) -> Any:
    """A NumPy or PyTorch view of a foreign array. Anything else is returned as it is."""
    if not is_foreign(array):
        return array
    if name == "out" and is_immutable(array):
        raise InvalidArgument(f"out is an immutable {type(array).__module__} array; leave it out and use the result")
    try:
        if array.__dlpack_device__()[0] not in _DLPACK_HOST:
            if not sys.modules.get("torch") and (absence := extras.why_missing("gpu")):
                raise ImportError(absence)
            import torch

            if any(stride < 0 for stride in getattr(array, "strides", ())):  # which no PyTorch tensor can have
                if name == "out":
                    raise ValueError(f"its strides are {array.strides}, and on a GPU none may be negative")
                array = array.copy()
            return torch.from_dlpack(array)
        # NumPy's DLPack import lacks bfloat16, which its array protocol carries.
        return np.asarray(array) if str(getattr(array, "dtype", "")) == "bfloat16" else np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError, ImportError) as error:
        raise InvalidArgument(f"{name}, a {type(array).__name__}, cannot be read through DLPack: {error}") from error


def finish_with(arrays: Sequence[Any], result: Any) -> None:
    """Wait for the GPU if any of `arrays` is foreign: its library may read it or reuse its memory on another stream."""
    if is_tensor(result) and result.is_cuda and any(map(is_foreign, arrays)):
        cuda = sys.modules["torch"].cuda
        if not cuda.is_current_stream_capturing():
            cuda.current_stream(result.device).synchronize()


def hand_back(result: Any, like: Any) -> Any:
    """`result` as an array of the library of `like`, if that is foreign and imports DLPack."""
    if not is_foreign(like):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    if not hasattr(library, "from_dlpack"):
        return result
    if is_immutable(like):
        result = result.contiguous() if is_tensor(result) else np.asarray(result, order="C")
    if str(result.dtype) == "bfloat16":
        return library.asarray(to_numpy(result))
    return library.from_dlpack(result)
