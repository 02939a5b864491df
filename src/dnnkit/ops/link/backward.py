"""The route of a link's backward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import DTYPES, as_dtype
from dnnkit.core.forking import import_module
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.ops.arithmetic.api import ARITHMETIC
from dnnkit.ops.batch_norm.api import BACKWARD
from dnnkit.ops.batch_norm.saved import Record
from dnnkit.ops.conv.gradient_api import CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHTS
from dnnkit.ops.link import norms
from dnnkit.ops.link.forward import GEOMETRY, take_statistics
from dnnkit.ops.link.route import Route

# `dy` is what the other users of y send back.
ARRAYS = ("x", "y", "weights", "statistics", "scale", "shift", "residual", "mask", "dy", "dz")
RESULTS = ("dx", "dscale", "dshift", "dresidual", "dw")

Weights = tuple[tuple[int, ...], tuple[int, ...], Any]  # the shape, strides and type of their gradient; () for none


def lay_out(
    specs: Mapping[str, ArraySpec | None],
    activation: Activation,
    of_residual: bool,
    of_weights: Weights,
    *geometry: Any,
) -> Route:
    """Without a head, dx is computed only if there are `weights`."""
    route, options = Route(specs, RESULTS), dict(zip(GEOMETRY, geometry), padding_mode="zeros")
    if specs["statistics"]:
        take_statistics(route)
    shape, strides, dtype = of_weights
    if shape:
        # Dimensions of size 1 keep their places too, since optimizers want a gradient with the very same strides.
        order = tuple(place for *_, place in sorted(zip(strides, shape, range(len(shape))), reverse=True))
        route.make(
            "dw",
            ArraySpec.dense(shape, order, as_dtype("w_dtype", dtype, DTYPES.values()), route.specs["x"].device),
            order,
        )
        route.call(CONV_BACKWARD_WEIGHTS, "dz", "y" if specs["statistics"] else "x", "dw", w_shape=shape, **options)
    if specs["statistics"]:
        _make_image(route, "dx")
        for name in ("dscale", "dshift"):
            route.make(name, route.specs["mean"])
        if of_residual:
            _make_image(route, "dresidual")
        if specs["dz"]:
            _through_both(route, activation, options)
        else:
            _normalization(route, activation, "dy")
    elif specs["weights"]:
        dx = _make_image(route, "dx")
        route.call(CONV_BACKWARD_DATA, "dz", "weights", "", "", "dx", x_shape=dx.shape, **options)
    return route


def _make_image(route: Route, name: str) -> ArraySpec:
    spec = route.specs["x"]
    return route.make(name, ArraySpec.dense(spec.shape, channels_last_order(len(spec.shape)), spec.dtype, spec.device))


def _through_both(route: Route, activation: Activation, options: dict[str, Any]) -> None:
    """The gradient of y is written where dx will be, unless it is that of the residual too."""
    names = "dz", "weights", "", "", "dx"
    problem, candidate = route.offer(CONV_BACKWARD_DATA, *names, x_shape=route.specs["x"].shape, **options)
    if candidate.variant.startswith("hopper") and activation.window and not activation.window[2]:
        masked = "dresidual" if "dresidual" in route.specs else "dx"
        norm = _gradients(route, Activation("identity"), masked, plain=True)
        if import_module("dnnkit.ops.link.hopper").sum_gradient(route, problem, masked, norm):
            norms.add_step(route, norm, 0.0, {"dy": masked}, "backward")
            return
    route.add_offer(candidate, *names)
    if "dy" in route.specs:
        route.call(ARITHMETIC, "dx", "dy", "dx", operation="add")
    _normalization(route, activation, "dx")


def _normalization(route: Route, activation: Activation, dy: str) -> None:
    norms.add_step(route, _gradients(route, activation, dy), 0.0, {"dy": dy}, "sums", "backward")


def _gradients(route: Route, activation: Activation, dy: str, *, plain: bool = False) -> Any:
    """A `plain` one has neither a mask nor a residual."""
    specs = {name: route.specs.get(name.removeprefix("saved.")) for name in BACKWARD.arrays}
    specs |= {"dy": route.specs[dy], "out": route.specs["dx"]} | ({"saved.mask": None} if plain else {})
    record = Record(None, False, activation=activation, residual="dresidual" in route.specs and not plain)
    record = replace(record, mask_strides=route.specs["x"].steps) if specs["saved.mask"] else record
    problem: Any = BACKWARD.problem(specs, (None, record, True, "auto"))
    # Batch norm would lay dresidual out like dy, which may come in any layout. The route has made it channels-last.
    made = {role: route.specs[role] for role in problem.result_roles}
    return replace(problem, operands={**problem.operands, **made})
