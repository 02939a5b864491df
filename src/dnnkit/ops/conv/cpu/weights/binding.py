"""From a kernel's work to a Kernel that the dispatcher can run: splits, threads and workspace."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back, odd_lines
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu import partial_sums
from dnnkit.ops.conv.cpu.binding import MOST_SCRATCH_BYTES
from dnnkit.ops.conv.cpu.layer import ARRAYS, layer_arguments
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

_MOST_PARTIAL_BYTES = 16 << 20


class GradientKernel(Protocol):
    """Each split of the pixels writes whole sums, laid out as the problem's w, the argument "split_bytes" apart."""

    @property
    def variant(self) -> str: ...

    def splits(self, problem: ConvProblem) -> int:
        """As many as are worth their partial sums."""

    def cycles(self, problem: ConvProblem, splits: int) -> float: ...

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        """More threads never need more scratch each, and never change the order of a sum."""


def summed(problem: WeightGradientProblem) -> ConvProblem:
    """The forward problem, whose w is the unrounded sums: channels-last if `out` is, and otherwise contiguous."""
    out, rank = problem.out, len(problem.out.shape)
    order = channels_last_order(rank) if out.order[-1] == 1 else tuple(range(rank))
    return replace(problem.forward, w=ArraySpec.dense(out.shape, order, out.dtype.accumulator))


def offers(problem: WeightGradientProblem, settings: Settings, kernels: Iterable[GradientKernel]) -> list[Candidate]:
    return [candidate for kernel in kernels if (candidate := _offer(problem, settings, kernel))]


def _offer(problem: WeightGradientProblem, settings: Settings, kernel: GradientKernel) -> Candidate | None:
    forward, out, epilogue, limit = summed(problem), problem.out, problem.epilogue, settings.workspace_limit
    split_bytes = odd_lines(forward.w.nbytes)
    if not forward.batch:
        return Candidate(kernel.variant, 0, 0, lambda: _of_no_pixels(problem, forward.w, settings))

    room = _MOST_PARTIAL_BYTES if limit is None else min(_MOST_PARTIAL_BYTES, limit // 4)
    splits = 1 << max(min(kernel.splits(forward), room // split_bytes), 1).bit_length() - 1
    as_summed = (out.dtype, out.strides, epilogue.alpha, epilogue.beta) == (forward.w.dtype, forward.w.strides, 1, 0)
    partial_bytes = 0 if as_summed and splits == 1 else splits * split_bytes
    alone, cycles = kernel.work(forward, splits, 1), kernel.cycles(forward, splits)
    fixed_bytes = partial_bytes + alone.shared_bytes

    def build() -> Kernel:
        threads = threads_within(settings, cycles, fixed_bytes, alone.scratch_bytes)
        work = kernel.work(forward, splits, threads)
        arguments = layer_arguments(forward) | {"splits": splits, "split_bytes": split_bytes, **work.arguments}
        launch = Launch(work._replace(arguments=arguments), len(ARRAYS), threads, settings)
        total = partial_bytes and partial_sums.total(forward.w, splits, split_bytes, out, epilogue, settings)

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            workspace = borrow(partial_bytes + launch.scratch_bytes)
            launch.run(workspace.address + partial_bytes, at[1], workspace.address if total else at[2], 0, 0, at[0])
            if total:
                total.run(0, workspace.address, at[2])
            give_back(workspace)

        return Kernel(run, partial_bytes + launch.scratch_bytes)

    if alone.scratch_bytes > MOST_SCRATCH_BYTES:
        return None
    adding = partial_sums.cycles(forward.w, splits) if partial_bytes else 0
    return Candidate(kernel.variant, (cycles + adding) / CLOCK, fixed_bytes + alone.scratch_bytes, build)


def _of_no_pixels(problem: WeightGradientProblem, sums: ArraySpec, settings: Settings) -> Kernel:
    total = partial_sums.total(sums, 0, 0, problem.out, problem.epilogue, settings)
    return Kernel(lambda arrays, at: total.run(0, 0, at[2]), 0)
