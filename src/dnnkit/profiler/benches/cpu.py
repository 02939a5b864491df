"""Timing on the CPU."""

import resource
import time
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit.backends.cpu import probes, targets, threads
from dnnkit.core.dtypes import DType
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data
from dnnkit.profiler.benches import Call, host

# In seconds.
WARM_UP = 0.005
TURN = 0.015
PROBE = 0.05
LONG_CALL = 0.1  # beside which cold caches and sleeping threads cost nothing
QUIET = 0.01  # the system counts other threads' time at its clock ticks, which are up to this far apart
LONGEST_SETTLING = 0.5  # OMP_WAIT_POLICY=active spins for ever

MOST_ATTEMPTS = 4  # at a turn
FEW_FAULTS = 16  # in a call

# In bytes. Below the smallest, a copy shows the cost of a call instead of the bandwidth.
SMALLEST_COPY = 2**19
SMALLEST_FLUSH = 2**27


class CpuBench:
    def __init__(self) -> None:
        self.threads = threads.count()
        plural = "s" * (self.threads > 1)
        self.description = f"{host.processor_name()}, {targets.current().name}, {self.threads} thread{plural}"
        self._beyond_caches = max(SMALLEST_FLUSH, 4 * host.cache_bytes())
        self._bandwidths: dict[int, float] = {}

    def free_bytes(self) -> int:
        return host.free_bytes()

    def empty(self, spec: ArraySpec) -> Any:
        return data.empty(spec)

    def place(self, values: np.ndarray, spec: ArraySpec) -> Any:
        return values

    def settle(self) -> None:
        """Wait until the other threads of the process sleep.

        Each library's workers spin for a while after a call, and would take cores from the next library.
        """
        deadline = time.perf_counter() + LONGEST_SETTLING
        while time.perf_counter() < deadline:
            before = time.process_time()
            time.sleep(QUIET)
            if time.process_time() - before < QUIET / 10:
                return

    def time_turn(self, call: Call, *, cold: bool) -> list[float]:
        if cold:
            self._flush()
        if self.threads > 1:
            self.settle()  # after a flush too, which runs on dnnkit's threads: every side has to wake its own
        if cold:
            return _timings(call, 0)
        for _ in range(MOST_ATTEMPTS):  # A side that allocates its results may still be growing the heap.
            timings, faults = _timings_and_faults(call, WARM_UP)
            if timings[0] <= LONG_CALL:
                timings, faults = _timings_and_faults(call, TURN)
            if faults < FEW_FAULTS * len(timings):
                break
        return timings

    def launch_seconds(self, call: Call) -> None:
        return None

    def peak_flops(self, dtype: DType) -> float:
        return self._best_rate(*self.peak_probe(dtype))

    def peak_probe(self, dtype: DType) -> tuple[Call, int]:
        return probes.fma_probe(dtype)

    def copy_probe(self, footprint: int | None) -> tuple[Call, int]:
        size = self._beyond_caches if footprint is None else min(max(footprint, SMALLEST_COPY), self._beyond_caches)
        return probes.copy_probe(size // 2)

    def bandwidth(self, footprint: int | None) -> float:
        # Rounding down to a power of two lets layers share a probe, and errs towards a higher ceiling.
        size = self._beyond_caches
        if footprint is not None and footprint < size:
            size = 1 << max(footprint, SMALLEST_COPY).bit_length() - 1
        if size not in self._bandwidths:
            self._bandwidths[size] = self._best_rate(*probes.copy_probe(size // 2))
        return self._bandwidths[size]

    def _best_rate(self, call: Call, amount: int) -> float:
        self.settle()
        call()
        return amount / min(_timings(call, PROBE))

    @cached_property
    def _flush(self) -> Call:
        """A copy on every thread, which empties each core's own caches as well as the shared one."""
        return probes.copy_probe(self._beyond_caches // 2)[0]


def _timings_and_faults(call: Call, seconds: float) -> tuple[list[float], int]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    return _timings(call, seconds), resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def _timings(call: Call, duration: float) -> list[float]:
    """The seconds of each call, for one call and as many more as fill `duration`."""
    clock = time.perf_counter
    ticks = [clock()]
    deadline = ticks[0] + duration
    while len(ticks) == 1 or ticks[-1] < deadline:
        call()
        ticks.append(clock())
    return np.diff(ticks).tolist()
