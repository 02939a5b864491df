"""The BLAS behind `numpy.matmul`. It is let off the epilogue."""

import contextlib
import ctypes
import functools

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined,unused-ignore]

from dnnkit.backends.cpu import threads
from dnnkit.core.errors import Unsupported
from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

_BLAS = np.show_config("dicts")["Build Dependencies"]["blas"]
VERSION = f"{np.__version__} with {_BLAS['name']} {_BLAS.get('version', '')}".rstrip()

_THREAD_SETTERS = ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads", "MKL_Set_Num_Threads")


def as_given(workload: MatmulWorkload, arrays: Arrays) -> Contender:
    return _product("as given", workload, arrays, arrays["b"])


def transposed(workload: MatmulWorkload, arrays: Arrays) -> Contender | None:
    if not workload.pack or len(workload.weight) < 2:
        return None
    return _product("transposed", workload, arrays, np.ascontiguousarray(arrays["b"].mT).mT)


def _product(variant: str, workload: MatmulWorkload, arrays: Arrays, b: np.ndarray) -> Contender:
    if workload.dtype.size == 2:
        raise Unsupported("has no BLAS for 16-bit types")
    hold_threads()
    call = functools.partial(np.matmul, arrays["a"], b, out=arrays["out"])
    return Contender(variant, call, writes_out=True, solves=workload.bare)


def hold_threads() -> None:
    for name in _THREAD_SETTERS:
        with contextlib.suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(_multiarray_umath.__file__), name)(threads.count())


CONFIGURATIONS = {"matmul": (as_given, transposed)}
