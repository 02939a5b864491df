"""im2col and col2im as the dispatcher sees them: the kernel that suits the strides, its threads and its scratch."""

from typing import Any

import numpy as np

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.launch import CLOCK, Launch, threads_within
from dnnkit.core.arrays import numpy_address
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel, OpenKernel, Run
from dnnkit.ops.im2col.cpu import expand, gather
from dnnkit.ops.im2col.cpu.layer import Layer, layer_arguments
from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem

_BYTES_A_CYCLE = 16


def candidates(problem: Im2colProblem | Col2imProblem, settings: Settings) -> list[Candidate]:
    """The best kernel, and after it one that needs no stage."""
    layer, cycles = Layer.of(problem), problem.bytes_moved / _BYTES_A_CYCLE
    kernels = (expand if isinstance(problem, Im2colProblem) else gather).kernels(layer)
    return [_offer(problem, settings, kernel, cycles * (1 + place)) for place, kernel in enumerate(kernels)]


def _offer(problem: Im2colProblem | Col2imProblem, settings: Settings, kernel: Any, cycles: float) -> Candidate:
    scratch = kernel.work(problem.patches, 1).scratch_bytes

    def build() -> Kernel | OpenKernel:
        threads = threads_within(settings, cycles, 0, scratch)
        work = kernel.work(problem.patches, threads)
        if work.scratch_bytes > scratch:  # boxes cut for more threads may have other proportions
            work = kernel.work(problem.patches, 1)
        launch = Launch(work._replace(arguments={**layer_arguments(problem), **work.arguments}), 3, threads, settings)
        size, borrow, give_back = launch.scratch_bytes, memory.borrow, memory.give_back

        def run(*addresses: int) -> None:
            block = borrow(size)
            launch.run(block.address, *addresses)
            give_back(block)

        def with_pad_value(pad_value: np.ndarray) -> Run:
            return lambda arrays, at: run(*at, numpy_address(pad_value))

        if isinstance(problem, Im2colProblem):
            return OpenKernel(with_pad_value, size)
        return Kernel(lambda arrays, at: run(at[1], at[0], 0), size)

    return Candidate(kernel.variant, cycles / CLOCK, scratch, build)
