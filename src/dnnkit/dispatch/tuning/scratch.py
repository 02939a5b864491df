"""Arrays with the forms of a call's, on which kernels are checked and timed.

They hold seeded random values. The caller's own might be zeros or NaN, on which a wrong kernel looks right.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.ma  # NumPy would load these two in mid-search, where a fork does not wait for them
import numpy.random

from dnnkit.core import forking
from dnnkit.core.arrays import Packed, addresses, assign
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data
from dnnkit.dispatch.algorithm import Kernel, OpenKernel
from dnnkit.dispatch.tuning.subject import Subject
from dnnkit.dispatch.verify import tolerance_of

EFFORT = 1 / 8  # of the profiler's, on the reference
TURN = 0.004  # seconds of timed calls on the CPU, after one that warms the caches
LONG_CALL = 0.05  # seconds, beside which cold caches cost nothing


class Scratch:
    def __init__(self, subject: Subject) -> None:
        primitive, problem, random = subject.primitive, subject.problem, np.random.default_rng(0)
        self._subject, self._on_gpu = subject, problem.out.device.kind == "gpu"
        self._parameters = None
        if primitive.parameters:
            self._parameters = problem.parameters(**dict(zip(primitive.parameters, subject.values)))

        # The first array is scaled so that sums deviate by about 1, where no type overflows or activation saturates.
        deviation = max(problem.operations / 2 / max(problem.out.size, 1), 1) ** -0.5
        updated = (*primitive.updated, *["out"] * bool(getattr(getattr(problem, "epilogue", None), "beta", 0)))
        self._specs = {name: spec for name, spec in subject.operands if spec}
        self._arrays: list[Any] = []
        self._written: dict[str, tuple[Any, np.ndarray | None]] = {}  # each with the old values that it starts from
        drawn: list[np.ndarray | None] = []
        for place, (name, spec) in enumerate(subject.operands):
            array = values = None
            is_input = place < len(subject.given) - 1 and name not in updated
            if spec and (is_input or name in updated):
                values = _draw(spec, random, 1 if place else deviation, positive=name in primitive.positive)
                primitive.temper(problem, name, values, random)
            if spec and is_input:
                array = Packed(_placed(spec, values), spec.outlier_bits) if spec.packed else _placed(spec, values)
            elif spec:
                array = _placed(spec, None)
                self._written[name] = array, values
            self._arrays.append(array)
            drawn.append(values)
        primitive.complete(problem, self._arrays, subject.values)
        self._expectation = primitive.expect(problem, drawn[: len(subject.given)], self._parameters, EFFORT)

    def bind(self, kernel: Kernel | OpenKernel) -> Callable[[], None]:
        run = kernel.bind(self._parameters) if isinstance(kernel, OpenKernel) else kernel.run
        arrays, at = tuple(self._arrays), addresses(self._arrays)
        return lambda: run(arrays, at.copy())

    def check(self, call: Callable[[], None]) -> tuple[str | None, float]:
        """What is wrong with its results, if anything, and the seconds that this first call took on the host."""
        for name, (array, old) in self._written.items():
            if old is None:
                array[...] = 0 if self._specs[name].dtype.is_integer else np.nan
            else:
                assign(array, old)
        seconds = _clocked(call)
        for name, expectation in {"out": self._expectation, **self._expectation.others}.items():
            tolerance = tolerance_of(expectation, self._specs[name], self._subject.settings)
            if fault := expectation.judge(self._written[name][0], tolerance).fault:
                return fault if name == "out" else f"in {name}, {fault}", seconds
        return None, seconds

    def time(self, call: Callable[[], None], latest: float) -> float:
        """The seconds of a call that has run before, and then took `latest`. Noise only adds, so the fastest counts."""
        if self._on_gpu:
            with sys.modules["torch"].cuda.device(self._subject.problem.out.device.index):
                return forking.import_module("dnnkit.backends.gpu.timing").device_seconds(call, cold=False)
        fastest, deadline = _clocked(call), time.perf_counter() + TURN
        while latest < LONG_CALL and time.perf_counter() < deadline:
            fastest = min(fastest, _clocked(call))
        return fastest


def _clocked(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _draw(spec: ArraySpec, random: np.random.Generator, deviation: float, *, positive: bool) -> np.ndarray:
    """On the host, with the strides of `spec`."""
    dense = ArraySpec.dense(spec.shape, spec.order, spec.dtype)
    values = data.typical(dense, random) if spec.dtype.is_integer else data.normal(dense, random, deviation)
    if positive:
        values[...] = 0.5 + np.abs(values)
    if dense.strides == spec.strides:
        return values
    view = data.strided(spec)
    view[...] = values
    return view


def _placed(spec: ArraySpec, values: np.ndarray | None) -> Any:
    """On the device of `spec`."""
    if spec.device.kind == "cpu":
        return data.strided(spec) if values is None else values
    offset, torch = int(not spec.aligned), sys.modules["torch"]
    memory = torch.empty(offset + spec.span[1] // spec.dtype.size, dtype=spec.dtype.torch, device=str(spec.device))
    if values is not None:
        assign(memory[offset:], np.lib.stride_tricks.as_strided(values, memory[offset:].shape, (values.itemsize,)))
    return memory.as_strided(spec.shape, spec.steps, offset)
