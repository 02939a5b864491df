"""The threads that kernels run on: PyTorch's OpenMP team where there is one, and otherwise a pool of our own.

Two sets of spinning threads would take cores from each other, hence the sharing. OpenMP hangs in a forked child, so
there the pool always serves. It is built on Python's portable threads and locks, and never takes the GIL.
"""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

from dnnkit.backends.cpu import code, scheduler, targets
from dnnkit.core import cores, forking, settings

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in Linux's /proc/self/stat
# at::get_num_threads(), whose first call in a thread gives that thread's team the size of `torch.set_num_threads`
_GET_NUM_THREADS = "_ZN2at15get_num_threadsEv"

pool = scheduler.Pool()
ready = 1  # a call may use this many threads without `prepare`

_python = ctypes.PyDLL(None)
_python.PyThread_allocate_lock.restype = ctypes.c_void_p
_python.PyThread_start_new_thread.restype = ctypes.c_long
_preparing = forking.new_lock()
_forked = False


def count() -> int:
    """The most threads that a call uses under the current settings."""
    return settings.current().threads or cores.available()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def native() -> code.Code:
    """The scheduler's code."""
    loaded = code.load(scheduler.Scheduler(targets.baseline()))
    for shared in (loaded, pool):
        _python.Py_IncRef(ctypes.py_object(shared))  # workers outlive the interpreter's clean-up
    pool.acquire, pool.release = _address(_python.PyThread_acquire_lock), _address(_python.PyThread_release_lock)
    pool.give_way = _address(code.libc.sched_yield)
    return loaded


def prepare(threads: int) -> None:
    """Join PyTorch's OpenMP runtime if it has appeared, or else start the workers that so many threads need."""
    global ready
    serve = ctypes.c_void_p(native().functions["serve"])
    with _preparing:
        if not pool.omp_parallel and "torch._C" in sys.modules and not _is_forked():
            with contextlib.suppress(OSError, AttributeError):  # a build without OpenMP
                torch = ctypes.CDLL(sys.modules["torch._C"].__file__)
                pool.omp_thread = _address(torch.omp_get_thread_num)
                pool.omp_adopt = _address(torch[_GET_NUM_THREADS])
                pool.omp_parallel = _address(torch.GOMP_parallel)
        while not pool.omp_parallel and pool.workers < threads - 1:
            worker = pool.worker[pool.workers]
            worker.mailbox, worker.pool = scheduler.IDLE, ctypes.addressof(pool)
            worker.lock = _python.PyThread_allocate_lock()
            _python.PyThread_acquire_lock(ctypes.c_void_p(worker.lock), 1)
            pool.workers += 1  # first, so that Ctrl-C may leave a mailbox without a thread, but never with two
            if _python.PyThread_start_new_thread(serve, ctypes.byref(worker)) == -1:
                pool.workers -= 1
                break  # the system allows no more, and fewer threads give the same result
        ready = max(ready, threads)


def _is_forked() -> bool:
    """Linux also tells of a fork from before this module was imported."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
        return _forked or bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return _forked


def _forget_threads() -> None:
    global ready, _forked
    ready, _forked = 1, True
    pool.workers = pool.omp_parallel = 0


os.register_at_fork(after_in_child=_forget_threads)
