"""From a kernel's work to a Kernel that the dispatcher can run: threads, workspace and packed weights."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_for
from dnnkit.core.arrays import CACHE_LINE, addresses, unpacked
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu.layer import ARRAYS, layer_arguments
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.problem import ConvProblem

MOST_SCRATCH_BYTES = 32 << 20  # for a thread; a variant that needs more is not offered


class ConvKernel(Protocol):
    @property
    def variant(self) -> str: ...

    def packing(self, w: ArraySpec) -> Packing | None:
        """None if it reads the weights as they are."""

    def cycles(self, problem: ConvProblem) -> float:
        """An estimate for one thread, without the packing."""

    def work(self, problem: ConvProblem, threads: int) -> Work:
        """More threads never need more scratch each, and never change the order of a sum."""


def offers(problem: ConvProblem, settings: Settings, kernels: Iterable[ConvKernel]) -> list[Candidate]:
    return [candidate for kernel in kernels if (candidate := _offer(problem, settings, kernel))]


def _offer(problem: ConvProblem, settings: Settings, kernel: ConvKernel) -> Candidate | None:
    packing, cycles = kernel.packing(problem.w), kernel.cycles(problem)
    scratch, packed_bytes = kernel.work(problem, 1).scratch_bytes, 0
    if packing and not problem.w.packed:
        scratch, packed_bytes = max(scratch, packing.work({}).scratch_bytes), round_up(packing.nbytes, CACHE_LINE)
        cycles += packing.cycles

    def build() -> Kernel:
        threads = threads_for(cycles)
        if settings.workspace_limit is not None and scratch:
            threads = min(threads, (settings.workspace_limit - packed_bytes) // scratch)
        work, arguments = kernel.work(problem, threads), layer_arguments(problem)
        launch = Launch(work._replace(arguments={**arguments, **work.arguments}), len(ARRAYS), threads, settings)
        if packing is None:
            return Kernel(lambda arrays, at: launch.run(0, at[0], *addresses([unpacked(arrays[1])]), *at[2:]), 0)
        pack = Launch(packing.work(arguments), 2, min(threads, threads_for(packing.cycles)), settings)
        if problem.w.packed:
            return _with_kept_weights(launch, pack, packing, settings)
        return _with_fresh_weights(launch, pack, packed_bytes)

    if scratch > MOST_SCRATCH_BYTES:
        return None
    return Candidate(kernel.variant, cycles / CLOCK, scratch + packed_bytes, build)


def _with_kept_weights(launch: Launch, pack: Launch, packing: Packing, settings: Settings) -> Kernel:
    key = repr((packing, settings.flush_subnormals))  # a string keeps its hash
    size, borrow, give_back = launch.scratch_bytes, memory.borrow, memory.give_back

    def make(snapshot: Any) -> memory.Block:
        packed, scratch = memory.Block(packing.nbytes), borrow(pack.scratch_bytes)
        pack.run(scratch.address, *addresses([snapshot]), packed.address)
        give_back(scratch)
        return packed

    def run(arrays: Sequence[Any], at: list[int]) -> None:
        at[1] = arrays[1].form(key, make).address
        scratch = borrow(size)
        launch.run(scratch.address, *at)
        give_back(scratch)

    return Kernel(run, size)


def _with_fresh_weights(launch: Launch, pack: Launch, packed_bytes: int) -> Kernel:
    """Weights that may have changed since the last call are packed anew, into the workspace."""
    size, borrow, give_back = (
        packed_bytes + max(launch.scratch_bytes, pack.scratch_bytes),
        memory.borrow,
        memory.give_back,
    )

    def run(arrays: Sequence[Any], at: list[int]) -> None:
        workspace = borrow(size)
        packed, scratch = workspace.address, workspace.address + packed_bytes
        pack.run(scratch, at[1], packed)
        at[1] = packed
        launch.run(scratch, *at)
        give_back(workspace)

    return Kernel(run, size)
