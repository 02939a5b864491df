"""A workload with its data on the device, ready to check any implementation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core import settings
from dnnkit.core.arrays import assign
from dnnkit.core.dtypes import FLOAT16, FLOAT32
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.verify import Expectation, Verdict
from dnnkit.profiler.workload import Workload

COPIES_HELD = 3  # of each array, at the worst: ours, a packed or converted one, and a peer's


@dataclass(frozen=True)
class Contender:
    """An implementation bound to a trial's arrays."""

    variant: str
    call: Callable[[], Any]
    writes_out: bool = False  # whether its result is in the trial's `out`; otherwise the call returns it
    solves: Workload | None = None  # if it is let off a part of the trial's workload, the part that it does


class Trial:
    """Every side reads the same arrays and, if it can, writes the same one, so none has luckier addresses."""

    def __init__(self, workload: Workload, bench: Bench) -> None:
        specs = workload.specs
        needed, free = COPIES_HELD * sum(spec.nbytes for spec in specs.values()), bench.free_bytes()
        if needed > free:
            raise InvalidArgument(
                f"{workload.problem.command_line()} needs {needed / 1e9:,.1f} GB of memory,"
                f" and {free / 1e9:,.1f} GB is free"
            )
        self._workload, self._values = workload, workload.draw(np.random.default_rng(0))
        self._expectations: dict[Workload, Expectation] = {}
        self.arrays = {name: bench.place(values, specs[name]) for name, values in self._values.items() if name != "out"}
        self.arrays["out"] = bench.empty(specs["out"])

        dtype, on_gpu = specs["out"].dtype, specs["out"].device.kind == "gpu"
        rounds_to_tf32 = on_gpu and dtype == FLOAT32 and settings.current().tf32  # whose mantissa is float16's
        self._tolerance = (FLOAT16 if rounds_to_tf32 else dtype).tolerance

    def check(self, contender: Contender) -> Verdict:
        expectation, out = self._expectation(contender.solves or self._workload), self.arrays["out"]
        if "out" in self._values:
            assign(out, self._values["out"])
        else:
            out[...] = math.nan
        returned = contender.call()
        result = out if contender.writes_out else returned
        if result.shape != out.shape:
            return Verdict(None, f"the result has shape {tuple(result.shape)} instead of {tuple(out.shape)}")
        return expectation.judge(result, self._tolerance)

    def _expectation(self, workload: Workload) -> Expectation:
        if workload not in self._expectations:
            expectation, dtype = workload.expect(self._values), workload.problem.out.dtype
            with np.errstate(over="ignore"):
                if not np.isfinite(expectation.values.astype(dtype.numpy)).all():
                    raise InvalidArgument(f"the result of {workload.problem.command_line()} overflows {dtype}")
            self._expectations[workload] = expectation
        return self._expectations[workload]
