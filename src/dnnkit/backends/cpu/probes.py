"""Kernels that do nothing but multiply, or nothing but copy: the ceilings that others are measured against."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu import amx, floats, targets, threads
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, multiply_add, operand_type
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work
from dnnkit.backends.cpu.values import F64, I32
from dnnkit.core import settings
from dnnkit.core.arrays import aligned_bytes, numpy_address
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import ceil_div

_STEPS, _TASKS_A_THREAD = 10_000, 16
_AMX_STEPS, _AMX_CHAINS = 2000, 4
_MOST_COPY_PIECE = 1 << 16


class _Multiply(NamedTuple):
    """Enough independent chains of multiply-adds to hide their latency."""

    target: targets.Target
    dtype: DType

    @property
    def chains(self) -> int:
        return self.target.registers * 3 // 4

    @property
    def operand(self) -> DType:
        return operand_type(self.target, self.dtype)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type = floats.sum_type(b, self.dtype)
        with b.tasks():
            factor = b.broadcast(b.convert(b.argument("factor", F64), type.times(0)), type.lanes)
            sums = [b.variable(factor + chain) for chain in range(self.chains)]
            with b.loop(_STEPS):
                for total in sums:
                    # Through the sum itself, so that the product cannot be moved out of the loop.
                    total.set(multiply_add(b, self.operand, total.get(), total.get(), factor))
            b.store(sum((total.get() for total in sums), factor), b.scratch("result"))
        return b.module


class _MultiplyOnAmx(NamedTuple):
    target: targets.Target
    operand: DType

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        unit = amx.Unit(b, self.operand, [amx.Shape(amx.ROWS, amx.ROW_BYTES)] * (_AMX_CHAINS + 2))
        with unit.configured(), b.tasks(), b.loop(_AMX_STEPS):
            for sums in range(_AMX_CHAINS):
                unit.multiply(sums, _AMX_CHAINS, _AMX_CHAINS + 1)
        return b.module


class _Copy(NamedTuple):
    target: targets.Target

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        width = self.target.vector_bytes
        with b.tasks() as task:
            source, target = (b.array(position) + task * b.argument("piece") for position in (0, 1))
            with b.loop(b.argument("piece"), 4 * width) as start:
                for offset in range(0, 4 * width, width):
                    b.store(b.load(I32.times(width // 4), source + start + offset), target + start + offset)
        return b.module


def fma_probe(dtype: DType) -> tuple[Callable[[], None], int]:
    """A call that runs at the peak rate for that type on the current threads, and the operations that it does."""
    kernel, tasks = _Multiply(targets.current(dtype), dtype), threads.count() * _TASKS_A_THREAD
    work, vectors = Work(kernel, tasks, {"factor": -1.0}, {"result": 128}), _STEPS * kernel.chains
    if kernel.target.amx:
        work = work._replace(kernel=_MultiplyOnAmx(kernel.target, kernel.operand))
        vectors = _AMX_STEPS * _AMX_CHAINS * amx.ROWS * amx.ROWS
    launch = Launch(work, 0, threads.count(), settings.current())
    scratch = aligned_bytes(launch.scratch_bytes)
    per_vector = kernel.target.lanes(dtype) * 2 * BroadcastTile(kernel.operand).step_inputs
    return lambda: launch.run(numpy_address(scratch)), tasks * vectors * per_vector


def copy_probe(nbytes: int) -> tuple[Callable[[], None], int]:
    """A call that copies about `nbytes` on the current threads, and the bytes that it reads and writes."""
    piece = min(_MOST_COPY_PIECE, ceil_div(max(nbytes, 1), 4096 * threads.count()) * 4096)
    tasks = ceil_div(max(nbytes, 1), piece)
    work = Work(_Copy(targets.current(FLOAT32)), tasks, {"piece": piece}, {})
    launch = Launch(work, 2, threads.count(), settings.current())
    # Half a page apart: a store just above a load, modulo the page size, would stall it.
    memory, distance = aligned_bytes(2 * tasks * piece + 2048), tasks * piece + 2048
    memory.view(np.float32).fill(1)
    return lambda: launch.run(0, numpy_address(memory), numpy_address(memory) + distance), 2 * tasks * piece
