"""A compiled kernel with its run-time arguments filled in, ready to be given arrays."""

import copy
import ctypes
import functools
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dnnkit.backends.cpu import code, scheduler, threads
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings

CLOCK = 3e9  # the cycles a second that cost models assume
LEAST_CYCLES_A_THREAD = 12_000  # less work than this is done sooner than handed over


class Work(NamedTuple):
    """A kernel, and the sizes to run it at."""

    kernel: code.Description
    tasks: int
    arguments: Mapping[str, float]
    scratch: Mapping[str, int]  # the bytes of each region, for one thread

    @property
    def scratch_bytes(self) -> int:
        return sum(round_up(size, CACHE_LINE) for size in self.scratch.values())


def threads_for(cycles: float) -> int:
    """How many threads that much work is worth."""
    return max(1, int(min(threads.count(), cycles / LEAST_CYCLES_A_THREAD)))


@functools.cache
def _native_launch() -> Callable[[bytes, bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(threads.native().functions["launch"])


class Launch:
    """It holds no state, so any number of threads may run it at once."""

    def __init__(self, work: Work, arrays: int, thread_count: int, settings: Settings) -> None:
        self._code, self._launch = code.load(work.kernel), _native_launch()  # type: ignore[arg-type]
        self._threads = min(thread_count, work.tasks)
        self._addresses = struct.Struct(f"{1 + arrays}Q").pack
        self.scratch_bytes = self._threads * work.scratch_bytes
        threads.prepare(self._threads)

        self._arguments, offset = dict(work.arguments), 0
        for name, size in work.scratch.items():
            self._arguments[f"scratch.{name}"] = offset
            offset += round_up(size, CACHE_LINE)
        header = scheduler.Job(
            kernel=self._code.functions["kernel"],
            tasks=work.tasks,
            threads=self._threads,
            # OpenMP ends and restarts threads whenever the team's size changes. 0 is PyTorch's own size.
            omp_team=settings.threads or 0,
            flush_subnormals=settings.flush_subnormals,
            scratch_bytes=offset,
            pool=ctypes.addressof(threads.pool),
        )
        self._header = bytes(header)
        self._job = self._job_with({})

    def _job_with(self, changes: Mapping[str, float]) -> bytes:
        values = [changes.get(name, self._arguments[name]) for name in self._code.arguments]
        return self._header + struct.pack("".join("d" if isinstance(each, float) else "q" for each in values), *values)

    def changed(self, arguments: Mapping[str, float]) -> "Launch":
        """A copy, with other values for some of the arguments."""
        other = copy.copy(self)
        other._job = self._job_with(arguments)
        return other

    def run(self, *addresses: int) -> None:
        """Takes the scratch memory and then the arrays, and returns when every task is done."""
        if self._threads > threads.ready:  # after a fork
            threads.prepare(self._threads)
        self._launch(self._job, self._addresses(*addresses))
