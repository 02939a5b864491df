"""The matrix products of `gemm` and `winograd`. A batch of them is a pointwise convolution with one group for each."""

from dataclasses import replace

from dnnkit.backends.gpu.card import Card
from dnnkit.core.geometry import Axis
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu import gather, hopper, plain
from dnnkit.ops.conv.gpu.layer import flattened
from dnnkit.ops.conv.gpu.variant import Variant, cheapest
from dnnkit.ops.conv.gpu.weight_gradient import gather as gather_weights
from dnnkit.ops.conv.gpu.weight_gradient import hopper as hopper_weights
from dnnkit.ops.conv.gpu.weight_gradient import plain as plain_weights
from dnnkit.ops.conv.problem import ConvProblem


def pointwise(problem: ConvProblem, x: ArraySpec, w: ArraySpec, out: ArraySpec) -> ConvProblem:
    """`problem` with these arrays, and a window of one tap."""
    axes = tuple(Axis(size) for size in out.shape[2:])
    return flattened(replace(problem, x=x, w=w, out=out, axes=axes, padding_mode="zeros"))


def product(problem: ConvProblem, card: Card, settings: Settings) -> Variant:
    found = [*gather.variants(problem, card, settings), *hopper.variants(problem, card), *plain.variants(problem, card)]
    return cheapest(found, settings)


def product_over_pixels(problem: ConvProblem, card: Card, settings: Settings) -> Variant:
    kernels = gather_weights, hopper_weights, plain_weights
    return cheapest([variant for kernel in kernels for variant in kernel.variants(problem, card, settings)], settings)
