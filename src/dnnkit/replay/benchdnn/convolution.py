"""The drivers conv and deconv."""

from dataclasses import replace
from typing import Any

from dnnkit.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.profiler.primitives.codes import UNSATURATING_WEIGHTS
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.conv_transpose import TransposedWorkload
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.benchdnn import attributes, tags
from dnnkit.replay.benchdnn.problem import Problem, making
from dnnkit.replay.job import INTEGER_GRADIENTS

_DIRECTIONS = {"BWD_D": "data", "BWD_W": "weights", "BWD_WB": "weights"}
_HOMOGENEOUS = ("identity", "relu", "leaky_relu", "abs")  # f(s * x) is s * f(x) for a positive s


def build(problem: Problem) -> list[Layer]:
    direction, transposed = _DIRECTIONS.get(problem["dir"], "forward"), problem.driver == "deconv"
    fields = _fields(problem, transposed=transposed)
    with making(building.primitive_of(direction, transposed=transposed)):
        dtypes, layouts = problem.dtypes(problem["dt"], 3), _layouts(problem, fields, transposed=transposed)
        has_bias = problem["dir"] in ("", "FWD_B", "BWD_WB") or problem["bia-dt"] not in ("", "undef")
        bias = problem.dtypes(problem["bia-dt"].replace("undef", ""))[0] if has_bias else None
        if not any(dtype.is_integer for dtype in dtypes):
            return _real(problem, fields, direction, layouts, dtypes, bias)
        if transposed or direction != "forward":
            raise Unsupported(INTEGER_GRADIENTS)
        return [_quantized(problem, fields, layouts, dtypes, bias)]


def _fields(problem: Problem, *, transposed: bool) -> dict[str, Any]:
    axes, numbers = problem.descriptor.axes, problem.descriptor.numbers
    inputs, outputs, groups = problem.shape[1], int(numbers["oc"]), int(numbers.get("g", 1)) or 1
    if inputs % groups or outputs % groups:
        raise InvalidArgument(f"g{groups} must divide ic{inputs} and oc{outputs}")
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    return building.geometry(axes) | {
        "input": problem.shape,
        "weight": (*channels, *(axis.window for axis in axes)),
        "groups": groups,
        "pack": problem["wtag"] in ("", "any"),  # which lets oneDNN, too, reorder them ahead of the timing
        "device": problem.overrides.device,
    }


def _layouts(problem: Problem, fields: dict[str, Any], *, transposed: bool) -> dict[str, str]:
    y = problem.layout(problem["dtag"], "channels_last")
    x = problem.layout(problem["stag"] or "any", preferred=building.nearest_named(y))
    y = problem.layout(problem["dtag"] or "any", preferred=building.nearest_named(x))
    if fields["pack"]:
        return {"x": x, "w": "contiguous", "y": y}
    order = tags.weights_order(problem["wtag"], len(problem.shape), grouped=fields["groups"] > 1, transposed=transposed)
    return {"x": x, "w": building.layout_of(order), "y": y}


def _real(
    problem: Problem,
    fields: dict[str, Any],
    direction: str,
    layouts: dict[str, str],
    dtypes: list[DType],
    bias: DType | None,
) -> list[Layer]:
    (x, w, y), chain = dtypes, problem["attr-post-ops"]
    if problem["attr-zero-points"]:
        raise InvalidArgument("--attr-zero-points needs integer types")
    wide_weights = direction == "weights" and x == y and w == x.accumulator
    dtype = x if wide_weights or x == w == y else FLOAT64 if FLOAT64 in dtypes else FLOAT32
    if not (wide_weights or x == w == y):
        problem.notes.append(f"a convolution has one type, so all of {problem['dt']} is held in {dtype}")
    wide_bias = problem["bia-dt"] == "f32" and dtype.accumulator == FLOAT32
    kind = TransposedWorkload if problem.driver == "deconv" else ConvWorkload

    if direction != "forward":
        if chain:
            raise attributes.inexpressible(chain, chain)
        forward = kind(**fields, dtype=dtype, blend=_blend(problem, attributes.Fused()))
        layers = [building.convolution(problem.name, forward, direction, layouts, [("out", w.name)] * wide_weights)]
        if bias and direction == "weights":
            layers.append(
                building.convolution(problem.name, forward, "bias", layouts, [("out", "float32")] * wide_bias)
            )
        return layers

    fused = attributes.fuse(chain, adds=True, blends=True)
    changes = [("bias", "float32")] * wide_bias
    if residual := fused.residual:
        scalable = residual.scale == 1 or (residual.scale > 0 and fused.activation.name in _HOMOGENEOUS)
        if kind is TransposedWorkload or residual.zero_point or residual.dtype not in (None, y) or not scalable:
            raise attributes.inexpressible(chain, chain)
        if residual.scale != 1:
            fused.alpha *= residual.scale
            problem.notes.append("the sum's scale is divided out of the weights, and applied after the activation")
        fields = fields | {"residual": True}
        changes += [("residual", "out")] * (residual.is_out and not fused.beta)
    forward = kind(
        **fields, dtype=dtype, bias=bool(bias) or fused.bias, activation=fused.activation, blend=_blend(problem, fused)
    )
    return [building.convolution(problem.name, forward, direction, layouts, changes)]


def _blend(problem: Problem, fused: attributes.Fused) -> tuple[float, float]:
    scales = attributes.scales(problem["attr-scales"])
    if scales.keys() - {"dst"}:
        problem.notes.append("the scales of src and wei count as part of the weights")
    return fused.alpha / (scales.get("dst") or 1), fused.beta / (scales.get("dst") or 1)


def _quantized(
    problem: Problem, fields: dict[str, Any], layouts: dict[str, str], dtypes: list[DType], bias: DType | None
) -> Layer:
    (x, w, y), fused = dtypes, attributes.fuse(problem["attr-post-ops"], adds=True)
    if x.size > 1 or w.size > 1:
        raise InvalidArgument(f"with an integer type, src and wei must be s8 or u8; got {problem['dt']}")
    scales, zero_points = attributes.scales(problem["attr-scales"]), attributes.zero_points(problem["attr-zero-points"])
    numbers = {
        "x_scale": scales.get("src", 1.0),
        "w_scale": scales.get("wei", 1.0),
        "y_scale": scales.get("dst", 1.0),
        "y_zero_point": zero_points.get("dst", 0),
    }
    workload = QuantizedConvWorkload(
        **fields,
        x_dtype=x,
        w_dtype=w,
        y_dtype=y,
        x_zero_point=zero_points.get("src", 0),
        w_zero_point=zero_points.get("wei", 0),
        w_codes=UNSATURATING_WEIGHTS if problem.overrides.has_peers and w.name == "int8" else None,
        bias=INT32 if bias == INT32 else FLOAT32 if bias or fused.bias else None,
        activation=fused.activation,
    )
    changes = []
    if residual := fused.residual:
        numbers |= {"residual_scale": residual.scale, "residual_zero_point": residual.zero_point}
        workload = replace(workload, residual=residual.dtype or y)
        changes = [("residual", "out")] * (residual.is_out and workload.residual == y)
    given = tuple((name, number) for name, number in numbers.items() if number is not None)
    return building.convolution(problem.name, replace(workload, scales=given), "forward", layouts, changes)
