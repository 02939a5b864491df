"""What to fetch while tiles multiply: the next weights, or if those stay in the cache anyway, the next images."""

from dnnkit.backends.cpu.gemm_tile import Lookahead, Stream
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.problem import ConvProblem


def lookahead(b: KernelBuilder, weights: Stream, images: tuple[Stream, Stream], turns: Value) -> Lookahead:
    on_images = b.argument("ahead.x") > 0
    halves = weights, weights._replace(start=weights.start + 64)
    first, second = (Stream(*(b.select(on_images, *pair) for pair in zip(*both))) for both in zip(images, halves))
    return Lookahead(b, (first, second), turns)


def image_stream(b: KernelBuilder, name: str, start: Value, pixels: Value, part: Value, parts: int) -> Stream:
    """A part of the memory of x or out that belongs to so many output pixels, from `start`."""
    nbytes = pixels * b.argument(f"ahead.{name}") // parts
    return Stream(start + part * nbytes, nbytes)


def lookahead_arguments(problem: ConvProblem, layer: Layer, weight_bytes: int, pixels: int) -> dict[str, int]:
    """The bytes of each image for an output pixel, or 0 to fetch weights. `pixels` are those fetched at a time."""
    x, out, outputs, cache = problem.x, problem.out, max(problem.pixels, 1), layer.target.cache_bytes
    rates = {"ahead.x": x.nbytes // outputs, "ahead.out": out.nbytes // outputs * out.is_channels_last}
    read_in_order = x.is_channels_last and all(window.stride <= window.taps for window in layer.windows)
    weights_are_nearer = costs.stays_in_cache(layer, weight_bytes) or (
        costs.exceeds_caches(problem) and weight_bytes <= 4 * cache
    )
    pays = read_in_order and weights_are_nearer and pixels * rates["ahead.x"] <= cache // 2
    return rates if pays else dict.fromkeys(rates, 0)
