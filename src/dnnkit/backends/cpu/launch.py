"""A compiled kernel with its run-time arguments filled in, ready to be given arrays."""

import copy
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    shared_bytes: int = 0  # a multiple of the cache line
    before: "Work | None" = None  # a stage that must end first; it shares the arguments and the memory
    rounds: int = 1  # how often the stages run in turn. The argument "round" counts them.
    kept: object = None  # whatever the arguments point into

    @property
    def scratch_bytes(self) -> int:
        return sum(round_up(size, CACHE_LINE) for size in self.scratch.values())


def threads_for(cycles: float) -> int:
    """How many threads that much work is worth."""
    return max(1, int(min(threads.count(), cycles / LEAST_CYCLES_A_THREAD)))


def threads_within(settings: Settings, cycles: float, fixed_bytes: int, scratch_bytes: int) -> int:
    """Likewise, but no more than have room for their scratch under the workspace limit."""
    if settings.workspace_limit is None or not scratch_bytes:
        return threads_for(cycles)
    return max(1, min(threads_for(cycles), (settings.workspace_limit - fixed_bytes) // scratch_bytes))


@functools.cache
def _native_launch() -> Callable[[bytes, bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(threads.native().functions["launch"])


class _Rounds:
    """There may be very many, so their jobs are made as they are needed."""

    def __init__(self, count: int, jobs: Callable[[int], list[bytes]]) -> None:
        self._count, self._jobs = count, jobs

    def __iter__(self) -> Iterator[bytes]:
        for index in range(self._count):
            yield from self._jobs(index)


class Launch:
    """A call changes nothing in it, so any number of threads may run it at once."""

    def __init__(self, work: Work, arrays: int, thread_count: int, settings: Settings) -> None:
        stages = [work]
        while stages[0].before:
            stages.insert(0, stages[0].before)
        self._launch, self._threads = _native_launch(), min(thread_count, max(stage.tasks for stage in stages))
        self._addresses = struct.Struct(f"{1 + arrays}Q").pack
        self.scratch_bytes = work.shared_bytes + self._threads * work.scratch_bytes
        threads.prepare(self._threads)

        self._arguments, offset = {**work.arguments, "round": 0}, work.shared_bytes
        for name, size in work.scratch.items():
            self._arguments[f"scratch.{name}"] = offset
            offset += round_up(size, CACHE_LINE)
        self._stages = []
        for stage in stages:
            loaded = code.load(stage.kernel)
            header = scheduler.Job(
                kernel=loaded.functions["kernel"],
                tasks=stage.tasks,
                threads=min(self._threads, stage.tasks),
                # OpenMP ends and restarts threads whenever the team's size changes. 0 is PyTorch's own size.
                omp_team=settings.threads or 0,
                flush_subnormals=settings.flush_subnormals,
                scratch_bytes=work.scratch_bytes,
                pool=ctypes.addressof(threads.pool),
            )
            self._stages.append((loaded, bytes(header)))
        self._rounds = work.rounds
        self._kept: object = [stage.kept for stage in stages]
        self._jobs = self._jobs_with({})

    def _jobs_with(self, changes: Mapping[str, float]) -> Iterable[bytes]:
        if self._rounds > 1:
            return _Rounds(self._rounds, lambda index: self._one_round({**changes, "round": index}))
        return self._one_round(changes)

    def _one_round(self, changes: Mapping[str, float]) -> list[bytes]:
        jobs = []
        for loaded, header in self._stages:
            values = [changes[name] if name in changes else self._arguments[name] for name in loaded.arguments]
            jobs.append(header + struct.pack("".join("d" if isinstance(v, float) else "q" for v in values), *values))
        return jobs

    def changed(self, arguments: Mapping[str, float], *, keeping: object = None) -> "Launch":
        """A copy, with other values for some of the arguments. It keeps alive whatever they point into."""
        other = copy.copy(self)
        other._jobs, other._kept = self._jobs_with(arguments), (self._kept, keeping)
        return other

    def run(self, *addresses: int) -> None:
        """Takes the scratch memory and then the arrays, and returns when every task is done."""
        if self._threads > threads.ready:  # after a fork
            threads.prepare(self._threads)
        for job in self._jobs:
            self._launch(job, self._addresses(*addresses))
