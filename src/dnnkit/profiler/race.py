"""Timing several calls against each other."""

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnnkit.profiler.benches import Bench, Call
from dnnkit.profiler.rows import Outcome, Row

MOST_ROUNDS = 7
FEWEST_ROUNDS = 3
SECONDS_A_SIDE = 0.5  # past which the fewest rounds will do


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    fastest: float
    spread: float  # half the interquartile range, as a share of the median
    launch_seconds: float | None

    def enter(self, outcome: Outcome) -> None:
        outcome.seconds, outcome.spread, outcome.launch_seconds = self.seconds, self.spread, self.launch_seconds
        if isinstance(outcome, Row):
            outcome.fastest_seconds = self.fastest


def race(calls: Sequence[Call], bench: Bench, *, cold: bool) -> list[Timing]:
    """The sides take short turns, in an order that rotates, so that a noisy spell hits all of them alike."""
    samples: list[list[float]] = [[] for _ in calls]
    bench.settle()
    deadline = time.perf_counter() + SECONDS_A_SIDE * len(calls)
    gc.disable()
    try:
        for round_number in range(MOST_ROUNDS):
            if round_number >= FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for side in np.roll(range(len(calls)), -round_number):
                samples[side] += bench.time_turn(calls[side], cold=cold)
        return [_timing(seconds, bench.launch_seconds(call)) for call, seconds in zip(calls, samples)]
    finally:
        gc.enable()


def _timing(samples: list[float], launch_seconds: float | None) -> Timing:
    low, median, high = np.quantile(samples, (0.25, 0.5, 0.75)).tolist()
    return Timing(median, min(samples), (high - low) / 2 / median, launch_seconds)
