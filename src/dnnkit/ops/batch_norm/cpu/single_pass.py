"""A task makes every pass over its block of channels, so x comes from memory once if the block stays in the cache."""

from dnnkit.backends.cpu import targets
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.batch_norm.cpu.layer import Tiling
from dnnkit.ops.batch_norm.cpu.offers import offer
from dnnkit.ops.batch_norm.problem import BatchNormProblem
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE

_ENOUGH_BLOCKS = 16  # to keep the threads of most machines busy
_SMALL_BYTES = 200_000  # which a second thread would not speed up


def candidates(problem: BatchNormProblem, settings: Settings) -> list[Candidate]:
    tiling, walk = Tiling.of(problem, whole_channels=True), problem.walk
    read_again = problem.bytes_read_again
    fits = read_again / max(tiling.blocks, 1) <= 2 * targets.current(problem.arithmetic).cache_bytes
    cycles = (problem.bytes_moved + read_again * (0.3 if fits else 1.1)) / BYTES_A_CYCLE
    if problem.bytes_moved > _SMALL_BYTES:
        cycles *= max(_ENOUGH_BLOCKS / tiling.blocks, 1)
        if walk.across and tiling.block < min(walk.columns.size, 256):
            cycles *= 2  # Short pieces of long rows defeat the prefetcher, and crowd a few sets of the cache.
    return [offer(problem, settings, tiling, cycles, single=True)]
