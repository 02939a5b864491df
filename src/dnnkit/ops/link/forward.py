"""The route of a link's forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import import_module
from dnnkit.core.spec import ArraySpec, channels_last_order, required
from dnnkit.ops.batch_norm.api import TRAINING
from dnnkit.ops.conv.api import CONV
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.copy.api import COPY
from dnnkit.ops.link import norms
from dnnkit.ops.link.route import Route

ARRAYS = ("x", "statistics", "scale", "shift", "residual", "w", "bias", "running_mean", "running_variance")
RESULTS = ("y", "z", "measured", "mask", "weights")  # The last are those of `w` in the type of `x`, if that differs.
GEOMETRY = ("stride", "padding", "dilation", "groups")


def lay_out(specs: Mapping[str, ArraySpec | None], activation: Activation, eps: float, *geometry: Any) -> Route:
    """There is a head if there are `statistics`, and a tail if there is `w`. `eps` is the tail's."""
    route = Route(specs, RESULTS)
    required("x", specs["x"])
    if specs["statistics"]:
        _normalize(route, activation)
    if specs["w"]:
        _convolve(route, "y" if specs["statistics"] else "x", eps, dict(zip(GEOMETRY, geometry), padding_mode="zeros"))
    return route


def take_statistics(route: Route) -> None:
    x, given = route.specs["x"], route.specs["statistics"]
    _check_image(x)
    if given != _statistics_of(x):
        raise InvalidArgument(f"statistics must be those that a link measured of an x of shape {x.shape}")
    route.name_rows("statistics", norms.ROWS)


def _check_image(x: ArraySpec) -> None:
    if len(x.shape) < 3 or not x.size or x.shape[1] % 8 or not x.is_channels_last:
        raise InvalidArgument(f"a link normalises channels-last images of a multiple of 8 channels, got {x}")


def _statistics_of(x: ArraySpec) -> ArraySpec:
    return ArraySpec.dense((len(norms.ROWS), x.shape[1]), (0, 1), x.dtype.accumulator, x.device)


def _training(route: Route, activation: Activation | None, **names: str) -> Any:
    specs = {role: route.specs.get(names.get(role, "")) for role in TRAINING.arrays}
    return TRAINING.problem(specs, (None, True, activation, "auto"))


def _normalize(route: Route, activation: Activation) -> None:
    take_statistics(route)
    problem = _training(route, activation, x="x", scale="scale", shift="shift", residual="residual")
    for role in ("y", "mask"):
        if role in problem.operands:
            route.make(role, problem.operands[role])
    norms.add_step(route, problem, 0.0, {}, "forward")


def _convolve(route: Route, source: str, eps: float, geometry: dict[str, Any]) -> None:
    x, w, weights = route.specs[source], route.specs["w"], "w"
    order = channels_last_order(len(x.shape))
    if w.dtype != x.dtype:
        route.make(weights := "weights", ArraySpec.dense(w.shape, channels_last_order(len(w.shape)), x.dtype, w.device))
        route.call(COPY, "w", "weights")
    shape = ConvProblem.parse(x=x, w=route.specs[weights], **geometry).out.shape
    _check_image(z := route.make("z", ArraySpec.dense(shape, order, x.dtype, x.device)))
    route.make("measured", _statistics_of(z))
    renamed = {"x": "z", **{role: f"measured.{role}" for role in norms.ROWS}}
    route.name_rows("measured", [renamed[role] for role in norms.ROWS])

    norm = _training(route, None, x="z", running_mean="running_mean", running_variance="running_variance")
    norm = replace(norm, operands={role: spec for role, spec in norm.operands.items() if role != "y"}, out_role="mean")
    names = source, weights, "bias", "", "z"
    problem, candidate = route.offer(CONV, *names, **geometry)
    if not (
        candidate.variant.startswith("hopper")
        and import_module("dnnkit.ops.link.hopper").measure(route, problem, names, norm, eps, renamed)
    ):
        route.add_offer(candidate, *names)
        norms.add_step(route, norm, eps, renamed, "statistics")
