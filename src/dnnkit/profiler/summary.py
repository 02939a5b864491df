"""A suite's rows in a few figures. Each layer counts by its fastest algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from dnnkit.profiler.rows import Row

STEADY = 0.85  # the least steadiness of a quiet run
TIE = 0.1  # a ratio this close to 1 is within the noise of most machines


@dataclass(frozen=True)
class Summary:
    """Of one score, such as the ratio over the peers, among the layers that have it."""

    layers: int
    seconds: float  # in total, weighted by repeats
    total: float  # the score of the layers run one after another, weighted by repeats
    geometric_mean: float  # with each distinct layer once
    worst: float
    worst_layer: str


def fastest(rows: Sequence[Row]) -> Row | None:
    return min((row for row in rows if row.seconds), key=lambda row: row.seconds or 0, default=None)


def steadiness(rows: Sequence[Row]) -> float:
    """The lowest measured peak as a share of the highest, among rows of one type and one number of threads."""
    peaks: dict[tuple[str | None, int | None], list[float]] = {}
    for row in rows:
        if row.peak_gflops:
            peaks.setdefault((row.compute_dtype, row.threads), []).append(row.peak_gflops)
    return min((min(each) / max(each) for each in peaks.values()), default=1)


def verdict(ratio: float) -> str:
    """On a ratio over a peer."""
    return "win" if ratio > 1 + TIE else "loss" if ratio < 1 - TIE else "tie"


def summarise(rows: Sequence[Row], score: str) -> Summary | None:
    """`score` names a field that is inversely proportional to a row's time: a rate, "roofline" or a ratio."""
    scored = [(getattr(row, score), row.seconds * row.repeats, row.name) for row in rows if row.best and row.seconds]
    scored = [entry for entry in scored if entry[0]]
    if not scored:
        return None
    seconds = sum(time for _, time, _ in scored)
    total = sum(value * time for value, time, _ in scored) / seconds
    worst, _, worst_layer = min(scored)
    return Summary(len(scored), seconds, total, geometric_mean(value for value, _, _ in scored), worst, worst_layer)
