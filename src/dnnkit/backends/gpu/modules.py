"""Compiled kernels on an NVIDIA card, loaded for as long as a plan, a graph or queued work may need them.

Unloading must wait for the card, and would break a capture. So it is done in batches, as a new kernel is loaded.
"""

import functools
import threading
import weakref
from collections import defaultdict
from ctypes import byref, c_void_p

import torch

from dnnkit.backends.gpu import driver
from dnnkit.backends.gpu.program import MOST_COMPILED

MOST_UNUSED = 64  # on each card

_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8  # from cuda.h

captured: set[object] = set()  # A graph may be replayed for as long as the process lives.
_unused: defaultdict[int, list[c_void_p]] = defaultdict(list)  # by card
_unloading = threading.Lock()


class Module:
    def __init__(self, index: int, name: str, binary: bytes, shared_bytes: int) -> None:
        library, handle, self.function = driver.library(), c_void_p(), c_void_p()
        with driver.entered(driver.primary_context(index)):
            if len(_unused[index]) >= MOST_UNUSED and not torch.cuda.is_current_stream_capturing():
                _unload(_unused[index])
            driver.check(library.cuModuleLoadData(byref(handle), binary))
            weakref.finalize(self, _unused[index].append, handle)
            driver.check(library.cuModuleGetFunction(byref(self.function), handle, name.encode()))
            driver.check(library.cuFuncSetAttribute(self.function, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes))


load = functools.lru_cache(maxsize=MOST_COMPILED)(Module)


def keep_if_captured(kernel: object) -> None:
    """For a launch on the current stream of the current card."""
    if torch._C._cuda_isCurrentStreamCapturing():
        captured.add(kernel)


def _unload(unused: list[c_void_p]) -> None:
    with _unloading:
        handles = [unused.pop() for _ in range(len(unused))]
    driver.check(driver.library().cuCtxSynchronize())
    for handle in handles:
        driver.check(driver.library().cuModuleUnload(handle))
