"""The passes that sum over a channel, for the statistics and for the parameters' gradients. Memory bounds their speed.

Each lane sums its own elements of some tiles, and the lanes are added once at the end. Nothing is atomic. What follows
from the sums is computed in float64.
"""

import triton
import triton.language as tl

from dnnkit.ops.batch_norm.gpu import tiles
from dnnkit.ops.batch_norm.gpu.elements import coefficients_of, gradient_of
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers, Layer

_SHRINK = tl.constexpr(2.0**-80)  # after which the square of any float32, and a sum of many, is finite


@triton.jit
def moments(layer: Layer, block: tl.tensor, first: tl.tensor, step: tl.tensor) -> tl.tuple:
    """Over every `step`th tile: the sums of x - pivot and of its square, the pivot, and the count. All are float64.

    The pivot is the first tile's mean. If that proves far from the true one, or the squares overflow, the sums are
    taken again about the true mean, or of smaller numbers.
    """
    values = tiles.load(layer.arrays.x, tiles.place_of(layer, block, first))
    pivot = tiles.channel_sums(layer, values * (1 / tl.maximum(tiles.count_of(layer, first), 1).to(values.dtype)))
    scale, total, squares = tl.full(pivot.shape, 1, pivot.dtype), tl.zeros_like(pivot), tl.zeros_like(pivot)
    count, attempts = layer.rows * 0, tl.full((), 3, tl.int32)
    while attempts > 0:
        sums = tl.zeros((layer.ROWS // layer.FOLD, layer.COLUMNS), pivot.dtype)
        products, count = tl.zeros_like(sums), count * 0
        for tile in tl.range(first, layer.tiles, step, num_stages=layer.STAGES):
            place = tiles.place_of(layer, block, tile)
            deviation = tl.where(place[1], tiles.load(layer.arrays.x, place) * scale - pivot * scale, 0.0)
            sums += tiles.folded(layer, deviation)
            products += tiles.folded(layer, deviation * deviation)
            count += tiles.count_of(layer, tile)
        total, squares = tiles.channel_sums(layer, sums), tiles.channel_sums(layer, products)

        drift = total * (1 / count.to(total.dtype))
        overflowed = (squares == float("inf")) & (scale == 1)
        cancelled = drift * total > 0.9 * squares
        spoilt = (overflowed | cancelled).to(tl.int32) + tl.zeros((1, 1), tl.int32)
        attempts = tl.where(tl.max(spoilt) > 0, attempts - 1, 0)
        pivot = tl.where(cancelled & (attempts > 0), pivot + tl.where(scale == 1, drift, drift * (1 / _SHRINK)), pivot)
        scale = tl.where(overflowed & (attempts > 0), _SHRINK, scale)
    grow = tl.where(scale == 1, 1.0, 1 / _SHRINK).to(tl.float64)
    return total.to(tl.float64) * grow, squares.to(tl.float64) * grow * grow, pivot.to(tl.float64), count.to(tl.float64)


@triton.jit
def gradient_sums(
    layer: Layer, numbers: KernelNumbers, block: tl.tensor, first: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """Over every `step`th tile: the float64 sums of the gradient, and of its product with the normalized x."""
    coefficients = coefficients_of(layer, numbers, tiles.channels_of(layer, block))
    sums = tl.zeros((layer.ROWS // layer.FOLD, layer.COLUMNS), coefficients[0].dtype)
    products = tl.zeros_like(sums)
    for tile in tl.range(first, layer.tiles, step, num_stages=layer.STAGES):
        gradient, normalized = gradient_of(layer, block, tile, coefficients, LAST=False)
        live = tiles.place_of(layer, block, tile)[1]
        sums += tiles.folded(layer, tl.where(live, gradient, 0.0))
        products += tiles.folded(layer, tl.where(live, gradient * normalized, 0.0))
    return tiles.channel_sums(layer, sums).to(tl.float64), tiles.channel_sums(layer, products).to(tl.float64)


@triton.jit
def store_moments(layer: Layer, numbers: KernelNumbers, channels: tl.tuple, sums: tl.tuple) -> None:
    """`sums` starts as the result of `moments` does, and covers the whole channel."""
    rest = sums[0] * layer.own_share
    variance = sums[1] * layer.own_share - rest * rest
    _store_statistics(layer, numbers, channels, sums[2], rest, tl.where(variance < 0, 0.0, variance))


@triton.jit
def store_given(layer: Layer, numbers: KernelNumbers, channels: tl.tuple) -> None:
    mean = tiles.load(layer.arrays.given_mean, channels).to(tl.float64)
    variance = tiles.load(layer.arrays.given_variance, channels).to(tl.float64)
    _store_statistics(layer, numbers, channels, mean, tl.zeros_like(mean), variance)


@triton.jit
def store_sums(layer: Layer, numbers: KernelNumbers, channels: tl.tuple, sums: tl.tuple) -> None:
    _, low, inv_std, _, _ = coefficients_of(layer, numbers, channels)
    tiles.store(layer.arrays.dshift, channels, sums[0])
    tiles.store(layer.arrays.dscale, channels, sums[1] - tl.where(layer.tiles > 0, low * inv_std, 0.0) * sums[0])


@triton.jit
def _store_statistics(
    layer: Layer, numbers: KernelNumbers, channels: tl.tuple, near: tl.tensor, rest: tl.tensor, variance: tl.tensor
) -> None:
    """The mean is near + rest."""
    # The loads come first, because none may pass a store.
    keep, updated = 1 - numbers.momentum, (channels[0], channels[1] & (numbers.share > 0))
    running_mean, running_variance = numbers.momentum * (near + rest), numbers.momentum * numbers.correction * variance
    if layer.arrays.running_mean.present:
        running_mean += keep * tiles.load(layer.arrays.running_mean, updated)
    if layer.arrays.running_variance.present:
        running_variance += keep * tiles.load(layer.arrays.running_variance, updated)
    mean = (near + rest).to(layer.activation.alpha.dtype).to(tl.float64)
    tiles.store(layer.arrays.mean, channels, mean)
    tiles.store(layer.arrays.mean_low, channels, near - mean + rest)
    tiles.store(layer.arrays.variance, channels, variance)
    tiles.store(layer.arrays.inv_std, channels, 1 / tl.sqrt(variance + numbers.eps))
    tiles.store(layer.arrays.running_mean, updated, running_mean)
    tiles.store(layer.arrays.running_variance, updated, running_variance)
