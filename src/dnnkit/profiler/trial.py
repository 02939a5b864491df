"""A workload with its data on the device, ready to check any implementation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core import settings
from dnnkit.core.arrays import assign, describe, to_numpy
from dnnkit.core.dtypes import BFLOAT16
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.verify import Expectation, Verdict, tolerance_of
from dnnkit.profiler.arrangement import USUAL, Arrangement
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.workload import Workload

COPIES_HELD = 3  # of each array, at the worst: ours, a packed or converted one, and a peer's


@dataclass(frozen=True)
class Contender:
    """An implementation bound to a trial's arrays."""

    variant: str
    call: Callable[[], Any]
    writes_out: bool = False  # whether its result is in the trial's `out`; otherwise the call returns it
    read: Callable[[Any], Any] = lambda returned: returned  # turns that into an array, outside the timing
    others: Callable[[Any], Mapping[str, Any]] = lambda returned: {}  # likewise, for any other results
    solves: Workload | None = None  # what it does with the same data, if that is not quite the trial's workload
    own_rounding: bool = False  # whether a result that should be exact may be a step off
    leeway: float = 1  # how many times the promised error a floating result may have
    judge: Callable[[Any], Verdict] | None = None  # for a result that no reference can predict, such as a random one


class Trial:
    """Every side reads the same arrays and, if it can, writes the same one, so none has luckier addresses."""

    def __init__(self, workload: Workload, bench: Bench, arrangement: Arrangement = USUAL) -> None:
        specs = arrangement.specs(workload.specs)
        needed, free = COPIES_HELD * sum(spec.span[1] for spec in specs.values()), bench.free_bytes()
        if needed > free:
            raise InvalidArgument(
                f"{workload.problem.command_line()} needs {needed / 1e9:,.1f} GB of memory,"
                f" and {free / 1e9:,.1f} GB is free"
            )
        random = np.random.default_rng(0)
        self._workload, self._values = workload, arrangement.values(workload.draw(random), specs, random)
        self._out, self._in_place = specs["out"], arrangement.in_place
        self._expectations: dict[Workload, Expectation] = {}
        self._updated = self._values.keys() & {"out", self._in_place, *workload.primitive.updated}
        self.arrays = {
            name: bench.empty(specs[name]) if name in self._updated else bench.place(values, specs[name])
            for name, values in self._values.items()
        }
        self._restore()
        if self._in_place:
            self.arrays["out"] = self.arrays[self._in_place]
        elif "out" not in self.arrays:
            self.arrays["out"] = bench.empty(specs["out"])

    def check(self, contender: Contender) -> Verdict:
        verdict = self._verdict(contender)
        if self._in_place:  # The next side may copy its input before it runs.
            self._restore()
        return verdict

    def _verdict(self, contender: Contender) -> Verdict:
        if contender.judge:
            return contender.judge(contender.call())
        workload, out = contender.solves or self._workload, self.arrays["out"]
        expectation, dtype = self._expectation(workload), self._out.dtype
        promised = workload.problem.out if contender.solves else self._out
        if contender.writes_out and dtype.is_integer:
            # No integer is a NaN. But a value that is never stored differs between runs that start from opposite ends.
            first = to_numpy(self._run(contender, dtype.limits[0])[0]).copy(order="K")
            result, others = self._run(contender, dtype.limits[1])
            if not np.array_equal(first, to_numpy(result)):
                return Verdict(None, "two runs differ, so some of the result is unsteady or was never written")
        else:
            result, others = self._run(contender, 0 if dtype.is_integer else math.nan)
        if result.shape != out.shape:
            return Verdict(None, f"the result has shape {tuple(result.shape)} instead of {tuple(out.shape)}")
        verdict = expectation.judge(result, _tolerance(expectation, promised, contender))
        for name, other in others.items():
            own = describe(name, other).dtype.tolerance
            fault = expectation.others[name].judge(other, max(own, dtype.tolerance * contender.own_rounding)).fault
            if fault and not verdict.fault:
                return Verdict(verdict.error, f"in {name}, {fault}")
        return verdict

    def _restore(self) -> None:
        for name in self._updated:
            assign(self.arrays[name], self._values[name])

    def _run(self, contender: Contender, blank: float) -> tuple[Any, Mapping[str, Any]]:
        out = self.arrays["out"]
        out[...] = blank
        self._restore()
        returned = contender.call()
        return out if contender.writes_out else contender.read(returned), contender.others(returned)

    def _expectation(self, workload: Workload) -> Expectation:
        if workload not in self._expectations:
            expectation, dtype = workload.expect(self._values), workload.problem.out.dtype
            with np.errstate(over="ignore"):
                if not np.isfinite(expectation.values.astype(dtype.numpy)).all():
                    raise InvalidArgument(f"the result of {workload.problem.command_line()} overflows {dtype}")
            self._expectations[workload] = expectation
        return self._expectations[workload]


def _tolerance(expectation: Expectation, out: ArraySpec, contender: Contender) -> float:
    promised = tolerance_of(expectation, out, settings.current())
    if out.dtype.is_integer:
        return max(promised, contender.own_rounding)
    lenient = min(promised * contender.leeway, BFLOAT16.tolerance)
    return max(promised, out.dtype.tolerance * contender.own_rounding, lenient)
