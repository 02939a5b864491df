"""NVIDIA's driver: its library, its errors and its contexts."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from dnnkit.core.errors import DeviceError


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise DeviceError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def primary_context(index: int) -> c_void_p:
    """The context that PyTorch, JAX and CuPy all use for that device."""
    device, context = c_int(), c_void_p()
    check(library().cuDeviceGet(byref(device), index))
    check(library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextmanager
def entered(context: c_void_p) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(context))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))
