"""The result lines of MIOpenDriver."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dnnkit.profiler.primitives.conv_transpose import Transposed
from dnnkit.profiler.rows import Row
from dnnkit.replay.job import Job
from dnnkit.replay.native import kernel_name, winners

_ALGORITHMS = {"gemm": 0, "direct": 1, "fft": 2, "winograd": 3, "implicit_gemm": 5}
_PREFIXES = {"Forward Conv.": "fwd", "Backward Data Conv.": "bwdd", "Backward Weights Conv.": "bwdw"}


@dataclass(frozen=True)
class Lines:
    label: str  # such as "Backward Data Conv."

    def __call__(self, job: Job, rows: Sequence[Row], number: int) -> Iterator[str]:
        (row,), (direction, *rest) = winners(rows), self.label.split()
        is_convolution = rest[-1] == "Conv."
        subject = " ".join([direction, "Convolution", *rest[:-1]]) if is_convolution else self.label
        yield job.text
        if row.seconds and self.label in _PREFIXES:
            yield f"MIOpen {self.label} Algorithm: {_ALGORITHMS.get(row.algorithm, -1)}, Solution: 0/{kernel_name(row)}"
        if row.seconds:
            yield f"GPU Kernel Time {self.label} Elapsed: {row.seconds * 1e3:f} ms" + " (average)" * is_convolution
        if row.seconds and self.label in _PREFIXES:
            yield from _statistics(job, row.seconds, _PREFIXES[self.label])
        if row.status != "passed":
            yield f"{subject} {'FAILED' if row.status == 'failed' else 'is not supported'}: {row.reason}"
        else:
            yield f"{subject} Verifies OK on CPU reference ({row.error:g})"


def _statistics(job: Job, seconds: float, prefix: str) -> Iterator[str]:
    workload: Any = job.layers[0].workload
    ordinary, window, written = workload.ordinary, workload.weight[2:], workload.specs["out"].nbytes
    result = ordinary.x if isinstance(workload, Transposed) else ordinary.out
    read = sum(spec.nbytes for spec in workload.specs.values()) - written
    sizes = (
        dict(zip("nc", workload.input))
        | dict(zip(("do", "ho", "wo")[-len(window) :], result.shape[2:]))
        | dict(zip("zyx"[-len(window) :], window))
    )
    fields = {
        "name": f"{prefix}-conv{'x'.join(map(str, window))}u{workload.stride[0]}",
        **sizes,
        "k": result.shape[1],
        "flopCnt": ordinary.operations,
        "bytesRead": read,
        "bytesWritten": written,
        "GFLOPs": f"{ordinary.operations / seconds / 1e9:.0f}",
        "GB/s": f"{(read + written) / seconds / 1e9:.0f}",
        "timeMs": f"{seconds * 1e3:f}",
    }
    yield f"stats: {', '.join(fields)}"
    yield f"stats: {', '.join(map(str, fields.values()))}"
