"""An integer convolution as its GPU kernels see it."""

from dataclasses import replace
from typing import Any

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.conv.gpu.layer import OUT, layer_arguments
from dnnkit.ops.quantized.gpu.epilogue import requantization
from dnnkit.ops.quantized.problem import QuantizedProblem

TABLE, FILTERS, FILTER_SUMS, PATCHES = range(OUT + 1, OUT + 5)  # the slots after those of a call's arrays


def integer_arguments(problem: QuantizedProblem, card: Card, *, bundle: int = 0) -> dict[str, Any]:
    """The arguments `grid` and `layer`.

    `bundle` is for a program that takes the channels of so many neighbouring groups. Its layer has them as one group.
    """
    seen = problem
    if bundle:
        shape = (problem.out_channels, bundle * problem.group_inputs, *problem.w.shape[2:])
        seen = replace(problem, groups=problem.groups // bundle, w=replace(problem.w, shape=shape))
    arguments = layer_arguments(seen, card, by_group=bundle > 0)
    layer = arguments["layer"]
    return arguments | {"layer": layer._replace(epilogue=requantization(problem, TABLE, layer.epilogue))}


def exact_program(kernel: Any, arguments: dict[str, Any], *, count: int, warps: int, stages: int = 1) -> Program:
    """One that rounds every product before adding it, as the reference does."""
    return Program(kernel=kernel, arguments=arguments, count=count, warps=warps, stages=stages, fuses=False)
