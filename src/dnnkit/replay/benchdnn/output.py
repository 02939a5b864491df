"""The result lines of benchdnn."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dnnkit.core.geometry import Axis
from dnnkit.profiler.primitives.conv import ConvShape
from dnnkit.profiler.rows import Row
from dnnkit.replay.job import Job
from dnnkit.replay.native import kernel_name, status_of, winners

_STATUSES = {"passed": "PASSED", "failed": "FAILED", "unsupported": "SKIPPED", "listed": "LISTED"}


def lines(job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
    parts, status = winners(rows), status_of(rows)
    reason = next((f" ({row.reason})" for row in parts if row.reason), "")
    yield f"{number}:{_STATUSES[status]}{reason} __REPRO: {job.text}"
    if all(row.seconds for row in parts):
        workload: Any = job.layers[0].workload
        billions = _operations(workload.ordinary) / 1e9 if isinstance(workload, ConvShape) else 0
        creation, least, usual = (
            sum(getattr(row, name) for row in parts) for name in ("plan_seconds", "fastest_seconds", "seconds")
        )
        figures = billions, creation * 1e3, least * 1e3, billions / least, usual * 1e3, billions / usual
        name = job.text.rpartition(" ")[2].partition("n")[2]
        words = "perf", workload.device.kind, kernel_name(parts[0]), name, job.text
        yield ",".join([*words, *(f"{figure:g}" for figure in figures)])


def closing(statuses: Counter[str]) -> str:
    return (
        f"tests:{statuses.total()} passed:{statuses['passed']} skipped:{statuses['unsupported']} mistrusted:0"
        f" unimplemented:0 invalid_arguments:0 failed:{statuses['failed']} listed:{statuses['listed']}"
    )


def _operations(convolution: Any) -> int:
    """Without the taps in the padding."""
    taps = math.prod(map(_taps_inside, convolution.axes))
    return int(2 * convolution.batch * convolution.out_channels * convolution.group_inputs * taps)


def _taps_inside(axis: Axis) -> int:
    firsts = (tap * axis.dilation - axis.before for tap in range(axis.window))
    cells = (range(first, min(first + axis.output * axis.stride, axis.size), axis.stride) for first in firsts)
    return sum(len(each) - len(range(each.start, min(each.stop, 0), axis.stride)) for each in cells)
