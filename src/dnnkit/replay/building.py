"""Making layers from sizes, types and layouts, as every parser does. A layout is anything that `--arrays` takes."""

import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dnnkit.core.dtypes import DType
from dnnkit.core.geometry import Axis
from dnnkit.core.spec import Device, channels_last_order
from dnnkit.profiler.arrangement import Arrangement, changed
from dnnkit.profiler.primitives.conv import ConvShape, RealConvolution
from dnnkit.profiler.primitives.conv_gradients import BiasGradientWorkload
from dnnkit.profiler.primitives.directions import directed
from dnnkit.profiler.primitives.recipes import RecipeWorkload, recipes
from dnnkit.profiler.workload import Layer, Workload

Changes = Iterable[tuple[str, str]]

# For each direction, which of the forward call's arrays each of its own is laid out like.
_ROLES = {
    "forward": {"x": "x", "w": "w", "residual": "y", "out": "y"},
    "data": {"dy": "y", "w": "w", "out": "x"},
    "weights": {"dy": "y", "x": "x", "out": "w"},
    "bias": {"dy": "y"},
}


def layout_of(order: Sequence[int]) -> str:
    """From the dimensions, outermost first."""
    names = {tuple(range(len(order))): "contiguous", channels_last_order(len(order)): "channels_last"}
    return names.get(tuple(order)) or "".join(string.ascii_lowercase[d] for d in order)


def nearest_named(layout: str) -> str:
    return "channels_last" if layout == "channels_last" else "contiguous"


def arranged(name: str, workload: Workload, changes: Changes = (), fill: tuple[int, int] | None = None) -> Layer:
    """Changes that change nothing, or name no array of the call, are left out."""
    specs = workload.specs

    def matters(array: str, change: str) -> bool:
        spec = specs.get(array)
        return spec is not None and not spec.packed and (change == "out" or changed(spec, change) != spec)

    return Layer(name, workload, arrangement=Arrangement(tuple(each for each in changes if matters(*each)), fill))


def geometry(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "stride": tuple(axis.stride for axis in axes),
        "padding": tuple((axis.before, axis.after) for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
    }


def primitive_of(direction: str, *, transposed: bool = False) -> str:
    if direction == "bias":
        return "conv_backward_bias"
    return "conv" + "_transpose" * transposed + ("" if direction == "forward" else f"_backward_{direction}")


def named(name: str, direction: str) -> str:
    return name if direction == "forward" else f"{name}.{direction}"


def convolution(
    name: str,
    forward: ConvShape,
    direction: str,
    layouts: Mapping[str, str],
    changes: Changes = (),
    fill: tuple[int, int] | None = None,
) -> Layer:
    """One direction of `forward`. `layouts` has those of its x, w and y."""
    workload: Workload = replace(forward, layout=nearest_named(layouts["x"]))
    if direction == "bias":
        assert isinstance(forward, RealConvolution)
        shape, layout = forward.problem.out.shape, nearest_named(layouts["y"])
        workload = BiasGradientWorkload(shape, None, forward.dtype, layout, forward.device)
    elif direction != "forward":
        workload = directed([Layer(name, workload)], [direction], pack_gradients=forward.pack)[0].workload
    laid_out = [(array, layouts[role]) for array, role in _ROLES[direction].items()]
    return arranged(named(name, direction), workload, [*laid_out, *changes], fill)


def from_recipe(
    name: str,
    primitive: str,
    shape: tuple[int, ...],
    dtype: DType,
    device: Device,
    layouts: tuple[str, str] = ("contiguous", "contiguous"),
    *,
    in_place: bool = False,
    **flags: Any,
) -> Layer:
    """`layouts` are those of the forward call's input and result. Only a flag whose default is text must be given."""
    recipe, (x, y), backward = recipes()[primitive], layouts, primitive.endswith("_backward")
    flags = {"blend": (1.0, 0.0)} | flags
    settings = tuple((flag.name, flags.get(flag.name, flag.default)) for flag in recipe.flags)
    workload = RecipeWorkload(recipe, shape, settings, dtype, nearest_named(x), device)
    changes = {"dy": y, "y": y, "indices": y, "x": x, "out": x if backward else y}
    aliases = [("dy" if backward else "x", "out")] if in_place else []
    return arranged(f"{name}.backward" if backward else name, workload, [*changes.items(), *aliases])


def pooling_flags(axes: Sequence[Axis]) -> dict[str, Any]:
    return geometry(axes) | {"window": tuple(axis.window for axis in axes), "index_dtype": "int32"}
