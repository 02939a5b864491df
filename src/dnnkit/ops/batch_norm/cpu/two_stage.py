"""Any thread sums any part of a channel, a short stage merges the sums, and a last one reads x again."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.batch_norm.cpu.layer import Tiling
from dnnkit.ops.batch_norm.cpu.offers import offer, passes_of
from dnnkit.ops.batch_norm.problem import BatchNormProblem
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE

_STAGE_CYCLES = 3000


def candidates(problem: BatchNormProblem, settings: Settings) -> list[Candidate]:
    cycles = (problem.bytes_moved + problem.bytes_read_again) / BYTES_A_CYCLE + _STAGE_CYCLES * len(passes_of(problem))
    return [offer(problem, settings, Tiling.of(problem, whole_channels=False), cycles, single=False)]
