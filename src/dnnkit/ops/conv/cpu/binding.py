"""From a kernel's work to a Kernel that the dispatcher can run: threads, workspace and packed weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_for, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.core.arrays import CACHE_LINE, addresses, unpacked
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu.layer import ARRAYS, layer_arguments
from dnnkit.ops.conv.problem import ConvProblem

MOST_SCRATCH_BYTES = 32 << 20  # for a thread; a variant that needs more is not offered


class Packer(NamedTuple):
    run: Callable[[Any, int, int, int], None]  # takes w, then the addresses of w, of its packed form and of scratch
    scratch_bytes: int


def packer_of(work: Work, cycles: float, threads: int, settings: Settings) -> Packer:
    """The work's two arrays are w and its packed form."""
    launch = Launch(work, 2, min(threads, threads_for(cycles)), settings)
    return Packer(lambda w, address, packed, scratch: launch.run(scratch, address, packed), launch.scratch_bytes)


class Weights(Protocol):
    """A packed form of w. Its repr names it."""

    @property
    def nbytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int:
        """For each thread that makes it."""

    @property
    def cycles(self) -> float: ...

    def packer(self, arguments: dict[str, float], threads: int, settings: Settings) -> Packer: ...


# Takes a Launch and the function that makes a Kernel of it, and gives what the dispatcher is to have.
Finish = Callable[[Launch, Callable[[Launch], Kernel]], Any]


class ConvKernel(Protocol):
    @property
    def variant(self) -> str: ...

    def packing(self, w: ArraySpec) -> Weights | None:
        """None if it reads the weights as they are."""

    def cycles(self, problem: ConvProblem) -> float:
        """An estimate for one thread, without the packing."""

    def work(self, problem: ConvProblem, threads: int) -> Work:
        """More threads never need more scratch each, and never change the order of a sum."""


def offers(
    problem: ConvProblem,
    settings: Settings,
    kernels: Iterable[ConvKernel],
    finish: Finish = lambda launch, connect: connect(launch),
    *,
    steady: bool = False,
) -> list[Candidate]:
    """A `steady` workspace has room for every thread that is allowed, however few the problem needs."""
    return [candidate for kernel in kernels if (candidate := _offer(problem, settings, kernel, finish, steady))]


def _offer(
    problem: ConvProblem, settings: Settings, kernel: ConvKernel, finish: Finish, steady: bool
) -> Candidate | None:
    weights, cycles, alone = kernel.packing(problem.w), kernel.cycles(problem), kernel.work(problem, 1)
    scratch, packed_bytes = alone.scratch_bytes, 0
    if weights and not problem.w.packed:
        scratch, packed_bytes = max(scratch, weights.scratch_bytes), round_up(weights.nbytes, CACHE_LINE)
        cycles += weights.cycles
    fixed_bytes = packed_bytes + alone.shared_bytes

    def build() -> Any:
        allowed = threads_within(settings, math.inf, fixed_bytes, scratch)
        threads = min(allowed, threads_for(cycles))
        work, arguments = kernel.work(problem, threads), layer_arguments(problem)
        launch = Launch(work._replace(arguments={**arguments, **work.arguments}), len(ARRAYS), threads, settings)
        if steady:
            launch.scratch_bytes = work.shared_bytes + allowed * work.scratch_bytes
        if weights is None:
            return finish(launch, _with_plain_weights)
        packer = weights.packer(arguments, threads, settings)
        if problem.w.packed:
            view = problem.w.strides, arguments["w.offset"]  # a data gradient reads the same snapshot another way
            key = repr((weights, view, settings.flush_subnormals))  # a string keeps its hash
            return finish(launch, lambda launch: _with_kept_weights(launch, packer, weights.nbytes, key))
        return finish(launch, lambda launch: _with_fresh_weights(launch, packer, packed_bytes))

    if scratch > MOST_SCRATCH_BYTES:
        return None
    return Candidate(kernel.variant, cycles / CLOCK, scratch + fixed_bytes, build)


def _with_plain_weights(launch: Launch) -> Kernel:
    def run(arrays: Sequence[Any], at: list[int]) -> None:
        scratch = borrow(launch.scratch_bytes)
        launch.run(scratch.address, at[0], *addresses([unpacked(arrays[1])]), *at[2:])
        give_back(scratch)

    return Kernel(run, launch.scratch_bytes)


def _with_kept_weights(launch: Launch, packer: Packer, packed_bytes: int, key: str) -> Kernel:
    def make(snapshot: Any) -> memory.Block:
        packed, scratch = memory.Block(packed_bytes), borrow(packer.scratch_bytes)
        packer.run(snapshot, addresses([snapshot])[0], packed.address, scratch.address)
        give_back(scratch)
        return packed

    def run(arrays: Sequence[Any], at: list[int]) -> None:
        at[1] = arrays[1].form(key, make).address
        scratch = borrow(launch.scratch_bytes)
        launch.run(scratch.address, *at)
        give_back(scratch)

    return Kernel(run, launch.scratch_bytes)


def _with_fresh_weights(launch: Launch, packer: Packer, packed_bytes: int) -> Kernel:
    """Weights that may have changed since the last call are packed anew, into the workspace."""
    size = packed_bytes + max(launch.scratch_bytes, packer.scratch_bytes)

    def run(arrays: Sequence[Any], at: list[int]) -> None:
        workspace = borrow(size)
        packed, scratch = workspace.address, workspace.address + packed_bytes
        packer.run(arrays[1], at[1], packed, scratch)
        at[1] = packed
        launch.run(scratch, *at)
        give_back(workspace)

    return Kernel(run, size)
