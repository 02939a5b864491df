"""What the steps that kernels share cost, in cycles of one core. Only the order of the estimates matters."""

from dnnkit.backends.cpu.gemm_tile import tile_cycles
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.problem import ConvProblem

_SHARED_CACHE_BYTES = 24 << 20


def block_step(blocking: Blocking, count: int) -> float:
    """One step of a sum, for `count` rows and every block. A short last block leaves its empty vectors out."""
    outputs = blocking.bundle_groups * blocking.group_outputs
    whole, rest = divmod(outputs, blocking.width)
    cycles = whole * tile_cycles(blocking.tile, count, blocking.rows, blocking.vectors)
    if rest:
        cycles += tile_cycles(blocking.tile, count, blocking.rows, len(blocking.lane_counts(rest)))
    return cycles * blocking.bundles


def staging(layer: Layer, nbytes: int) -> float:
    vectors = nbytes / min(layer.target.vector_bytes, layer.groups * layer.group_inputs * layer.dtype.accumulator.size)
    return vectors * (3 if layer.x.interleaved else 8)


def stays_in_cache(layer: Layer, weight_bytes: int) -> bool:
    """Whether the core's own cache keeps the weights while the images pass through it."""
    return weight_bytes <= 0.6 * layer.target.cache_bytes


def streaming(layer: Layer, nbytes: int) -> float:
    """One pass over packed weights, which stay in the nearest cache that can hold them."""
    if stays_in_cache(layer, nbytes):
        return nbytes / 32
    return nbytes / (16 if nbytes < _SHARED_CACHE_BYTES // 4 else 8 if nbytes < _SHARED_CACHE_BYTES else 5)


def exceeds_caches(problem: ConvProblem) -> bool:
    """Whether its images must come from memory. Prefetching them then nearly doubles the speed; otherwise it costs."""
    return problem.x.nbytes + problem.out.nbytes > _SHARED_CACHE_BYTES // 2
