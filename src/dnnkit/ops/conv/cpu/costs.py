"""What the steps that kernels share cost, in cycles of one core. Only the order of the estimates matters."""

import math
from collections.abc import Sequence

from dnnkit.backends.cpu.gemm_tile import tile_cycles
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.problem import ConvProblem

WORTH_A_KERNEL = 60_000  # cycles. Compiling for less would stall a program whose images keep changing their size.

_SHARED_CACHE_BYTES = 24 << 20
_MOST_ZONED_TAPS = 49


def block_step(blocking: Blocking, count: int) -> float:
    """One step of a sum, for `count` rows and every block. A short last block leaves its empty vectors out."""
    outputs = blocking.bundle_groups * blocking.group_outputs
    whole, rest = divmod(outputs, blocking.width)
    cycles = whole * tile_cycles(blocking.tile, count, blocking.rows, blocking.vectors)
    if rest:
        cycles += tile_cycles(blocking.tile, count, blocking.rows, len(blocking.lane_counts(rest)))
    return cycles * blocking.bundles


def staging(plan: Staging, box: Sequence[int]) -> float:
    """For one slab. A dense row goes in whole vectors; otherwise each cell's last few channels take several moves."""
    layer, cell_bytes = plan.layer, plan.channels * plan.dtype.size
    whole, rest = divmod(cell_bytes, layer.target.vector_bytes)
    if not layer.x.interleaved:
        return plan.cells(box) * 8 * ceil_div(plan.channels, layer.lanes)
    if layer.x.column_stride == plan.channels * layer.dtype.size and not plan.unfolded[2]:
        return 3 * plan.nbytes(box) / layer.target.vector_bytes
    return plan.cells(box) * (3 * whole + 2 * rest.bit_count())


def stays_in_cache(layer: Layer, weight_bytes: int) -> bool:
    """Whether the core's own cache keeps the weights while the images pass through it."""
    return weight_bytes <= 0.6 * layer.target.cache_bytes


def streaming(layer: Layer, nbytes: int) -> float:
    """One pass over packed weights, which stay in the nearest cache that can hold them."""
    if stays_in_cache(layer, nbytes):
        return nbytes / 32
    return nbytes / (16 if nbytes < _SHARED_CACHE_BYTES // 4 else 8 if nbytes < _SHARED_CACHE_BYTES else 5)


def footprint(problem: ConvProblem, layer: Layer, kept_bytes: int) -> float:
    """Of keeping weights in a form that is larger than they are.

    A layer alone does not show it. In a network the weights come from memory, and crowd out the others.
    """
    plain_bytes = problem.w.size * problem.dtype.accumulator.size
    return problem.w.packed * max(kept_bytes - plain_bytes, 0) / layer.target.vector_bytes * 3.2


def exceeds_caches(problem: ConvProblem) -> bool:
    """Whether its images must come from memory. Prefetching them then nearly doubles the speed; otherwise it costs."""
    return problem.x.nbytes + problem.out.nbytes > _SHARED_CACHE_BYTES // 2


def waiting_for_images(problem: ConvProblem) -> float:
    """In a kernel that reads and writes them apart from its multiplying, when the shared cache cannot hold them."""
    moved = problem.x.nbytes + problem.out.nbytes
    return moved / 4 if moved > _SHARED_CACHE_BYTES else 0


def wastes_much_on_padding(problem: ConvProblem) -> bool:
    """Whether a quarter of its products or more are with zeros, in a window small enough to cut the output by."""
    if problem.padding_mode != "zeros" or problem.taps > _MOST_ZONED_TAPS:
        return False
    inside = math.prod(sum(len(axis.outputs_inside(tap)) for tap in range(axis.window)) for axis in problem.axes)
    return 4 * inside <= 3 * math.prod(axis.window * axis.output for axis in problem.axes)
