"""Where the time of an integer convolution goes on the CPU, from a copy of its kernel that reads the clock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import POINTER, Value
from dnnkit.core import settings
from dnnkit.core.arrays import addresses, allocator, numpy_address
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.plan import plan
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.destination import Destination, Place
from dnnkit.ops.conv.cpu.ends import Ends
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.quantized.api import integer_conv
from dnnkit.ops.quantized.cpu import amx_kernel, gemm, kernel, winograd
from dnnkit.ops.quantized.problem import QuantizedProblem

_GATHERING, _BLOCKS, _FINISHING = range(3)


@contextmanager
def _clocked(b: KernelBuilder, phase: int) -> Iterator[None]:
    began = b.ticks()
    yield
    total = b.argument("clocks", POINTER) + 8 * phase
    b.store(b.load(began.type, total) + (b.ticks() - began), total)


class _ClockedEnds:
    def __init__(self, b: KernelBuilder, ends: Ends) -> None:
        self._b, self._ends = b, ends
        self.start, self.ones, self.completed = ends.start, ends.ones, ends.completed

    def finish(self, totals: list[Value], places: list[Place]) -> None:
        with _clocked(self._b, _FINISHING):
            self._ends.finish(totals, places)


@dataclass(frozen=True, kw_only=True)
class _Clocked(kernel.IntegerTiled):
    clocks: int = field(default=0, repr=False, compare=False)  # an address, which the code does not depend on

    def stage(self, b: KernelBuilder, box: Box, slab: Value, start: Value) -> None:
        with _clocked(b, _GATHERING):
            super().stage(b, box, slab, start)

    def _block(self, b: KernelBuilder, *rest: Any) -> None:
        with _clocked(b, _BLOCKS):
            super()._block(b, *rest)

    def _ends(self, b: KernelBuilder, destination: Destination, block: Value, outputs: int) -> Ends:
        return _ClockedEnds(b, super()._ends(b, destination, block, outputs))

    def work(self, problem: ConvProblem, threads: int) -> Work:
        work = super().work(problem, threads)
        return work._replace(arguments={**work.arguments, "clocks": self.clocks})


@dataclass(frozen=True, kw_only=True)
class _ClockedFromMatrix(_Clocked, gemm.FromMatrix):
    pass


@dataclass(frozen=True, kw_only=True)
class _ClockedAmx(_Clocked, amx_kernel.IntegerAmx):
    pass


@dataclass(frozen=True, kw_only=True)
class _ClockedWinograd(_Clocked, winograd.Winograd):
    pass


def breakdown(x: Any, w: Any, *, x_zero_point: Any = 0, w_zero_point: Any = 0, **options: Any) -> dict[str, float]:
    """The seconds of one call of `dk.integer_conv` on one thread, split as the clocks inside it were.

    "im2col" is building the whole matrix, and "packing" is gathering inputs within the kernel; a call has one of the
    two. Instructions overlap the reading of the clock, so the line between "kernel" and "postprocessing" is blurred.
    """
    zero_points = {"x_zero_point": x_zero_point, "w_zero_point": w_zero_point}
    with settings.config(threads=1) as current:
        chosen = plan(integer_conv, x, w, **zero_points, **options)
        problem, unfused, clocks = chosen.problem, chosen.algorithm == "gemm", np.zeros(3, np.int64)
        if problem.out.device.kind != "cpu" or chosen.algorithm == "reference" or not problem.out.size:
            raise Unsupported("a breakdown needs a generated kernel on the CPU")
        assert isinstance(problem, QuantizedProblem)
        if unfused:
            kernels = gemm.kernels(problem, _ClockedFromMatrix)
        elif chosen.algorithm == "winograd":
            kernels = winograd.kernels(problem, _ClockedWinograd)
        else:
            patches = chosen.algorithm == "implicit_gemm"
            kernels = kernel.kernels(problem, patches=patches, kind=_Clocked)
            kernels += amx_kernel.kernels(problem, patches=patches, kind=_ClockedAmx)
        same = [replace(each, clocks=numpy_address(clocks)) for each in kernels if each.variant == chosen.variant]  # type: ignore[call-arg]
        run = kernel.candidates(problem, current, same)[0].build().bind(problem.parameters(**zero_points))

    out = options.get("out")
    arrays = x, w, None, None, allocator(x, problem.out, problem.out.order)() if out is None else out
    run(arrays, addresses(arrays))  # which packs the weights
    clocks[:], began = 0, time.perf_counter()
    run(arrays, addresses(arrays))
    gathering, blocks, finishing = (clocks * (time.perf_counter() - began) / clocks[:_FINISHING].sum()).tolist()
    gathered = {"im2col": gathering * unfused, "packing": gathering * (not unfused)}
    return gathered | {"kernel": blocks - finishing, "postprocessing": finishing}
