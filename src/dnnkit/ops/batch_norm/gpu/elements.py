"""The arithmetic on each element, and the passes that store y or dx. Memory bounds their speed.

The formulas are those of the CPU's kernels.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu.activation import activate, slope
from dnnkit.ops.batch_norm.gpu import tiles
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers, Layer


@triton.jit
def coefficients_of(layer: Layer, numbers: KernelNumbers, channels: tl.tuple) -> tl.tuple:
    """The mean as the arithmetic can hold it, the rest of it, the inverse deviation, the gain and the offset."""
    REAL: tl.constexpr = layer.activation.alpha.dtype
    mean = tiles.load(layer.arrays.mean, channels)
    center = mean.to(REAL)
    low = tl.zeros_like(center)
    if mean.dtype != REAL:
        low = (mean - center).to(REAL)
    if layer.arrays.mean_low.present:
        low += tiles.load(layer.arrays.mean_low, channels)
    if layer.arrays.inv_std.present:
        inv_std = tiles.load(layer.arrays.inv_std, channels).to(REAL)
    else:
        inv_std = 1 / tl.sqrt(tiles.load(layer.arrays.variance, channels).to(REAL) + numbers.eps.to(REAL))
    gain = inv_std
    if layer.arrays.scale.present:
        gain *= tiles.load(layer.arrays.scale, channels).to(REAL)
    offset = -low * gain
    if layer.arrays.shift.present:
        offset += tiles.load(layer.arrays.shift, channels).to(REAL)
    return center, low, inv_std, gain, offset


@triton.jit
def gradient_of(
    layer: Layer, block: tl.tensor, tile: tl.tensor, coefficients: tl.tuple, LAST: tl.constexpr
) -> tl.tuple:
    """dy, taken back through the activation, and x less the center, times the inverse deviation."""
    center, _, inv_std, gain, offset = coefficients
    place = tiles.place_of(layer, block, tile)
    KEEP: tl.constexpr = layer.arrays.dresidual.present  # Two results would soon push them out.
    dy = tiles.load(layer.arrays.dy, place, LAST, KEEP)
    centred = tiles.load(layer.arrays.x, place, LAST, KEEP) - center
    if layer.arrays.mask.present:
        if layer.activation.kind == "leaky_relu":
            dy = tl.where(tiles.load_bits(layer, block, tile), dy, dy * layer.activation.alpha)
        else:
            dy = tl.where(tiles.load_bits(layer, block, tile), dy, 0.0)
    elif layer.recomputes:
        dy *= slope(_with_residual(layer, place, centred * gain + offset, LAST), layer.activation)
    return dy, centred * inv_std


@triton.jit
def forward(layer: Layer, numbers: KernelNumbers, block: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    """On the block's tiles from the last to the first, which is the order in which the cache holds them."""
    center, _, _, gain, offset = coefficients_of(layer, numbers, tiles.channels_of(layer, block))
    for step in range(end - first):
        tile = end - 1 - step
        place = tiles.place_of(layer, block, tile)
        total = _with_residual(
            layer, place, (tiles.load(layer.arrays.x, place, LAST=True) - center) * gain + offset, LAST=True
        )
        if layer.arrays.mask.present:
            tiles.store_bits(layer, block, tile, _passes(layer, total) & place[1])
        tiles.store(layer.arrays.y, place, activate(total, layer.activation), layer.rereads)


@triton.jit
def backward(layer: Layer, numbers: KernelNumbers, block: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    channels = tiles.channels_of(layer, block)
    coefficients = coefficients_of(layer, numbers, channels)
    _, low, inv_std, gain, _ = coefficients
    if not layer.constant:
        share = numbers.share.to(gain.dtype)
        tilt = tiles.load(layer.arrays.dscale, channels).to(gain.dtype) * share
        base = tiles.load(layer.arrays.dshift, channels).to(gain.dtype) * share - low * inv_std * tilt
    for step in range(end - first):
        tile = end - 1 - step
        gradient, normalized = gradient_of(layer, block, tile, coefficients, LAST=True)
        place = tiles.place_of(layer, block, tile)
        tiles.store(layer.arrays.dresidual, place, gradient, layer.rereads)
        if not layer.constant:
            gradient = gradient - base - normalized * tilt
        tiles.store(layer.arrays.dx, place, gradient * gain, layer.rereads)


@triton.jit
def _with_residual(layer: Layer, place: tl.tuple, total: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    if layer.arrays.residual.present:
        total += tiles.load(layer.arrays.residual, place, LAST)
    return total


@triton.jit
def _passes(layer: Layer, total: tl.tensor) -> tl.tensor:
    """Where an activation of the ReLU family has a slope of 1."""
    if layer.activation.kind == "clip":
        inside = (total > layer.activation.alpha) & (total < layer.activation.beta)
    elif layer.activation.kind == "clipped_relu":
        inside = (total > 0) & (total < layer.activation.alpha)
    else:
        inside = total > 0
    return inside
