"""A piece of CPU work as the dispatcher sees it, for kernels that take a primitive's arrays as they come."""

from collections.abc import Callable, Sequence
from typing import Any

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_within
from dnnkit.backends.cpu.tiles import with_room
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel, OpenKernel, Run

BYTES_A_CYCLE = 24


def offer(
    variant: str,
    work: Work,
    cycles: float,
    settings: Settings,
    arrays: int,
    finish: Callable[[Run, int], Kernel | OpenKernel] = Kernel,
) -> Candidate:
    """`finish` takes what launches the work on so many addresses, and the bytes of its workspace."""
    work = with_room(work)

    def build() -> Kernel | OpenKernel:
        threads = threads_within(settings, cycles, work.shared_bytes, work.scratch_bytes)
        launch = Launch(work, arrays, threads, settings)
        size = launch.scratch_bytes

        def run_in_workspace(arrays: Sequence[Any], at: list[int]) -> None:
            block = memory.borrow(size)
            launch.run(block.address, *at)
            memory.give_back(block)

        return finish(run_in_workspace if size else lambda arrays, at: launch.run(0, *at), size)

    return Candidate(variant, cycles / CLOCK, work.shared_bytes + work.scratch_bytes, build)


def nothing_to_do() -> list[Candidate]:
    """For an empty array, whose kernel is never built."""
    return [Candidate("empty", 0, 0, lambda: None)]
