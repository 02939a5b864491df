"""Timing calls on the current GPU, with the device's share and the host's share apart."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

_BURST = 20  # calls timed together, which spreads the cost of the events
_COLD_CALLS = 5
_STALL_CYCLES = 1 << 21  # about a millisecond
_MOST_STALLS = 6
# Seconds. A longer burst could hold more launches than the driver queues, and would then run at the host's pace.
_LONGEST_BURST = 1.5e-3


def device_seconds(call: Callable[[], object], *, cold: bool) -> float:
    """The device time of one `call`, which must have run before and must not synchronise.

    Warm, it is the mean of a burst of calls back to back. Cold, it is the median of single calls, each after the
    L2 cache has been overwritten.
    """
    if cold:
        return statistics.median(_queued_seconds(call, 1, before=_flush_cache) for _ in range(_COLD_CALLS))
    single = _queued_seconds(call, 1, before=call)
    count = min(_BURST, int(_LONGEST_BURST / single))
    return _queued_seconds(call, count, before=call) if count > 1 else single


def launch_seconds(call: Callable[[], object]) -> float:
    """The host time of one `call`: the median over bursts too short to fill the device's queue."""
    samples: list[float] = []
    deadline = time.perf_counter() + 0.05
    while len(samples) < 3 or (len(samples) < 15 and time.perf_counter() < deadline):
        torch.cuda.synchronize()
        call()  # The first launch on an idle device is slower than the rest.
        start = time.perf_counter()
        for _ in range(_BURST):
            call()
        samples.append((time.perf_counter() - start) / _BURST)
    torch.cuda.synchronize()
    return statistics.median(samples)


def _queued_seconds(call: Callable[[], object], count: int, *, before: Callable[[], object]) -> float:
    """Stall the stream while the host queues the calls, so that the device never waits for a launch."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for attempt in range(_MOST_STALLS):
        torch.cuda._sleep(_STALL_CYCLES << attempt)
        before()
        start.record()
        for _ in range(count):
            call()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            break
    return start.elapsed_time(end) / 1e3 / count


def _flush_cache() -> None:
    # Reading leaves clean lines, so the timed call pays for no write-backs but its own.
    _larger_than_cache(torch.cuda.current_device()).sum()


@functools.cache
def _larger_than_cache(device: int) -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return torch.zeros(cache_bytes, dtype=torch.float32, device=device)
