"""The result lines of ckProfiler and of the examples. Each algorithm stands for one of its instances."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dnnkit.core.spec import dense_strides
from dnnkit.profiler.rows import Row
from dnnkit.replay.job import Job
from dnnkit.replay.native import kernel_name

_NONE_FITS = "Error: No kernel is applicable"


def options(*, timed: bool) -> tuple[tuple[str, Any], ...]:
    return ("algorithm", "all"), ("no_time", not timed)


def refused(job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
    yield _NONE_FITS


@dataclass(frozen=True)
class BatchNormLines:
    bytes_moved: int

    def __call__(self, job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
        timed = [row for row in rows if row.seconds]
        yield f"found {len(rows)} instances"
        yield from (f"Perf: {self._figures(row)}" for row in timed)
        yield from (f"best perf = {self._figures(row)}" for row in timed if row.best)
        yield from _faults(rows)

    def _figures(self, row: Row) -> str:
        return f"{_milliseconds(row):g} ms, {_rate(self.bytes_moved, row):g} GB/s, {kernel_name(row)}"


@dataclass(frozen=True)
class SearchLines:
    bytes_moved: int
    operations: int | None = None
    calls: int = 1  # of which a row has the time of one
    split_k: int | None = None

    def __call__(self, job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
        passed, workload = [row for row in rows if row.status == "passed"], job.layers[0].workload
        split = "" if self.split_k is None else f", SplitK {self.split_k}"
        for row in passed:
            flops = f"{_rate(self.operations, row) / 1e3:g} TFlops, " if self.operations else ""
            rates = f"{flops}{_rate(self.bytes_moved, row):g} GB/s"
            yield f"Perf: {self.calls * _milliseconds(row):10g} ms, {rates}, {kernel_name(row)}{split}"
        tried = {row.algorithm for row in rows if row.status != "unsupported"}
        for each in workload.primitive.algorithms if ("algorithm", "all") in job.options else ():
            if each.device == workload.problem.out.device.kind and each.name not in tried:
                yield f"dnnkit:{each.name} does not support this problem"
        yield from _faults(rows)
        for row in sorted(passed, key=lambda row: (not row.best, not row.auto))[:1]:
            yield from ("Best configuration parameters:", f"name: {kernel_name(row)}")
            yield f"avg_time: {self.calls * _milliseconds(row):g}"
            if self.operations:
                yield f"tflops: {_rate(self.operations, row) / 1e3:g}"
            yield f"GB/s: {_rate(self.bytes_moved, row):g}{split}"


@dataclass(frozen=True)
class ExampleLines:
    bytes_moved: int

    def __call__(self, job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
        workload: Any = job.layers[0].workload
        patches, inverse = workload.patches, workload.primitive_name == "col2im"
        image = (patches.groups, patches.batch, patches.group_channels, *workload.input[2:])
        described = (
            _descriptor(image, (0, 1, *range(3, len(image)), 2)),
            _descriptor(patches.columns_shape, (0, 1, 2)),
        )
        yield from (f"in: {described[inverse]}", f"out: {described[not inverse]}")
        for row in [row for row in rows if row.status == "passed"][:1]:
            yield f"Perf: {_milliseconds(row):g} ms, {_rate(self.bytes_moved, row):g} GB/s"
        yield from _faults(rows)


def _descriptor(lengths: tuple[int, ...], order: tuple[int, ...]) -> str:
    strides = dense_strides(lengths, order, 1)
    return f"dim {len(lengths)}, lengths {{{', '.join(map(str, lengths))}}}, strides {{{', '.join(map(str, strides))}}}"


def _faults(rows: Sequence[Row]) -> Iterator[str]:
    yield from (f"Error: Incorrect results! {kernel_name(row)}: {row.reason}" for row in rows if row.status == "failed")
    if all(row.status == "unsupported" for row in rows):
        yield _NONE_FITS


def _milliseconds(row: Row) -> float:
    return (row.seconds or 0) * 1e3


def _rate(amount: int, row: Row) -> float:
    """In 1e9 a second. Without a time the original prints infinity."""
    return amount / row.seconds / 1e9 if row.seconds else math.inf
