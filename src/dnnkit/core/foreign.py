"""Other libraries' arrays (JAX, CuPy), taken in and handed back through DLPack without a copy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.core import extras
from dnnkit.core.arrays import check_readable, is_native, is_tensor, to_numpy
from dnnkit.core.errors import InvalidArgument

_DLPACK_HOST = (1, 3, 11)  # ordinary memory, and that pinned by CUDA or ROCm
_DLPACK_GPU = (2, 10)  # CUDA and ROCm


def is_foreign(array: Any) -> bool:
    return array is not None and not is_native(array) and hasattr(type(array), "__dlpack_device__")


def is_immutable(array: Any) -> bool:
    """JAX's arrays cannot be written, and are always in C order."""
    return type(array).__module__.startswith("jax")


def adopt(name: str, array: Any, *, written: bool = False) -> Any:
    """A NumPy or PyTorch view of a foreign array. Anything else is returned as it is."""
    if not is_foreign(array):
        return array
    if written and is_immutable(array):
        raise InvalidArgument(f"{name} is an immutable {type(array).__module__} array, and cannot be written")
    try:
        if is_immutable(array) and array.is_deleted():
            raise ValueError("it has been deleted or donated")
        kind, index = array.__dlpack_device__()
        if kind in _DLPACK_GPU:
            return _on_a_gpu(array, index, written=written)
        if kind not in _DLPACK_HOST:
            raise ValueError(f"its device type is {kind!r}, and not the plain memory of the CPU or of a GPU")
        if str(getattr(array, "dtype", "")) == "bfloat16":  # NumPy's DLPack import lacks it, unlike its array protocol.
            return np.asarray(array, copy=False if written else None)
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError, ImportError) as error:
        raise InvalidArgument(f"{name}, a {type(array).__name__}, cannot be read through DLPack: {error}") from error


def _on_a_gpu(array: Any, index: int, *, written: bool) -> Any:
    if not sys.modules.get("torch") and (absence := extras.why_missing("gpu")):
        raise ImportError(absence)
    import torch

    if index >= torch.cuda.device_count():
        raise ValueError(f"it is on GPU {index}, and PyTorch sees {torch.cuda.device_count()} GPUs")
    strides = getattr(array, "strides", ())
    if _is_cupy(_library_of(array)) and any(stride % array.itemsize for stride in strides):
        raise ValueError(f"its strides are {strides}, and on a GPU they must be whole elements")  # CuPy rounds them.
    # The exporter makes our stream wait for its own, which it looks up on the current device.
    with torch.cuda.device(index):
        if any(stride < 0 for stride in strides):  # which no PyTorch tensor can have
            if written:
                raise ValueError(f"its strides are {strides}, and on a GPU none that is written may be negative")
            array = array.copy()
        tensor = torch.from_dlpack(array)
    if tensor.data_ptr() % tensor.itemsize:
        raise ValueError("on a GPU its address must be a multiple of an element's size")
    return tensor


def to_host(name: str, value: Any) -> np.ndarray:
    """The values of any library's array, or of a number or nested lists. One on a GPU is waited for and copied."""
    native = adopt(name, value)
    check_readable(name, native.detach() if is_tensor(native) else native)
    try:
        return to_numpy(native)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{name} is no array of numbers: {error}") from None


def finish_with(arrays: Sequence[Any], result: Any) -> None:
    """Wait for the GPU if any of `arrays` is foreign: its library may read it or reuse its memory on another stream."""
    if is_tensor(result) and result.is_cuda and any(map(is_foreign, arrays)):
        with (cuda := sys.modules["torch"].cuda).device(result.device):
            if not cuda.is_current_stream_capturing():
                cuda.current_stream().synchronize()


def hand_back(result: Any, like: Any) -> Any:
    """`result` as an array of the library of `like`, if that is foreign and imports DLPack."""
    if not is_foreign(like):
        return result
    if not hasattr(library := _library_of(like), "from_dlpack"):
        return result
    if is_tensor(result):
        return _from_a_gpu(result.contiguous() if is_immutable(like) else result, library)
    is_bfloat16 = result.dtype.name == "bfloat16"
    if is_immutable(like):  # To DLPack, all of JAX's CPU devices are the first.
        take = library.asarray if is_bfloat16 else library.from_dlpack
        return take(np.asarray(result, order="C"), device=like.device)
    return library.asarray(result) if is_bfloat16 else library.from_dlpack(result)


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


def _is_cupy(library: Any) -> bool:
    return getattr(library, "__name__", "") == "cupy"


def _from_a_gpu(result: Any, library: Any) -> Any:
    with (cuda := sys.modules["torch"].cuda).device(result.device):  # PyTorch exports only from the current one.
        theirs = library.from_dlpack(result)
        # CuPy frees an array while its stream has yet to read it, and PyTorch would reuse the memory on its own.
        if _is_cupy(library):
            stream = library.cuda.get_current_stream()
            if stream.ptr != cuda.current_stream().cuda_stream:
                theirs = theirs.copy("K")
                stream.synchronize()
        return theirs
