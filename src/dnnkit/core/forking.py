"""Keeping the package's locks sound across a fork and a Ctrl-C.

A forked child inherits every lock as it was, without the threads that would release it. So a fork waits for `guard`,
which covers imports and the compiler, and the child gets the other locks afresh.
"""

import _thread
import atexit
import contextlib
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_imported: set[str] = set()  # `sys.modules` also has those that are only begun


def new_lock() -> Any:
    """A re-entrant lock that is free in a forked child."""
    _locks.add(lock := threading.RLock())
    return lock


guard = new_lock()


def import_module(name: str) -> ModuleType:
    """For modules that are loaded on first use."""
    if name not in _imported:
        in_own_thread(lambda: importlib.import_module(name))
        _imported.add(name)
    return importlib.import_module(name)


def in_own_thread(work: Callable[[], Result]) -> Result:
    """Run `work` under the guard, and out of the reach of signal handlers.

    Their exceptions can leave llvmlite or Python's importer locked, or be lost in a destructor. Here Ctrl-C ends the
    wait at once, and the work goes on to its end.
    """
    if guard._is_owned() or sys.is_finalizing():  # Another thread would never get to run.
        return work()
    results, errors, pending = [], [], threading.Lock()

    def run() -> None:
        try:
            with guard:
                results.append(work())
        except BaseException as error:
            errors.append(error)
        pending.release()

    pending.acquire()
    try:
        _thread.start_new_thread(run, ())  # Ctrl-C can break the handshake of `threading.Thread.start`.
    except RuntimeError:  # the system allows no more threads, or Python is exiting
        run()
    pending.acquire()
    if errors:
        raise errors.pop()
    return results[0]


class cached_property(functools.cached_property[Result]):
    """Without Python 3.11's lock, which all instances share and a fork may leave held."""

    lock = property(lambda self: contextlib.nullcontext(), lambda self, lock: None)


@atexit.register
def _wait_for_guard() -> None:
    """The exit destroys LLVM's globals, which a compilation that was interrupted may still be using."""
    with guard:
        pass


def _renew_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


os.register_at_fork(before=guard.acquire, after_in_parent=guard.release, after_in_child=_renew_locks)
