"""From forward convolutions to the layers of any direction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.conv_gradients import DataGradientWorkload, WeightGradientWorkload
from dnnkit.profiler.primitives.conv_transpose import (
    TransposedDataGradientWorkload,
    TransposedWeightGradientWorkload,
    TransposedWorkload,
)
from dnnkit.profiler.workload import Layer

_GRADIENTS: dict[type, dict[str, Any]] = {
    ConvWorkload: {"data": DataGradientWorkload, "weights": WeightGradientWorkload},
    TransposedWorkload: {"data": TransposedDataGradientWorkload, "weights": TransposedWeightGradientWorkload},
}


def directed(forward: Iterable[Layer], directions: Sequence[str], *, pack_gradients: bool) -> list[Layer]:
    """A gradient is named for its direction. It keeps the blend, and nothing else of the epilogue."""

    def turned(layer: Layer, direction: str) -> Layer:
        gradient = _GRADIENTS[type(layer.workload)][direction].like(layer.workload, pack=pack_gradients)
        return replace(layer, name=f"{layer.name}.{direction}", workload=gradient)

    return [layer if each == "forward" else turned(layer, each) for layer in forward for each in directions]
