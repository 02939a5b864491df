"""What the steps that kernels share cost, in cycles of one core. Only the order of the estimates matters."""

from dnnkit.backends.cpu.gemm_tile import tile_cycles
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.layer import Layer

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


def streaming(layer: Layer, nbytes: int) -> float:
    """One pass over packed weights, which stay in the nearest cache that can hold them."""
    return nbytes / (32 if nbytes < layer.target.cache_bytes // 2 else 12 if nbytes < _SHARED_CACHE_BYTES else 6)
