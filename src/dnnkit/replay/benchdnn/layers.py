"""The drivers bnorm, pool, lrn and softmax."""

from typing import Any

from dnnkit.core.dtypes import INT32
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload, TrainingWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.benchdnn import attributes
from dnnkit.replay.benchdnn.problem import Problem, making
from dnnkit.replay.job import INTEGER_GRADIENTS

_NORMALIZATIONS: dict[str, tuple[type[BatchNormWorkload], str]] = {
    "FWD_D": (TrainingWorkload, ".training"),
    "FWD_I": (BatchNormWorkload, ""),
    "BWD_D": (BackwardWorkload, ".data"),
    "BWD_DW": (BackwardWorkload, ".backward"),
}


def batch_norm(problem: Problem) -> list[Layer]:
    kind, suffix = _NORMALIZATIONS[problem["dir"] or "FWD_D"]
    flags, chain = problem["flags"], problem["attr-post-ops"]
    with making(kind.primitive.function.__name__):
        (dtype,), layout = problem.dtypes(problem["dt"]), problem.layout(problem["tag"])
        if problem.is_backward and dtype.is_integer:
            raise Unsupported(INTEGER_GRADIENTS)
        if problem.is_backward and chain:
            raise attributes.inexpressible(chain, chain)
        fused = attributes.fuse(chain, activation=attributes.RELU if {*flags} & {*"RA"} else attributes.IDENTITY)
    gradients: dict[str, Any] = {"parameter_gradients": problem["dir"] == "BWD_DW" and bool({*flags} & {*"CH"})}
    workload = kind(
        input=problem.shape,
        dtype=dtype,
        layout=building.nearest_named(layout),
        activation=fused.activation,
        residual="A" in flags,
        affine="C" in flags,
        shift="H" in flags,
        given="G" in flags,
        eps=problem.descriptor.numbers.get("eps", 1 / 16),
        device=problem.overrides.device,
        **gradients if problem.is_backward else {},
    )
    changes = [(name, layout) for name in ("x", "residual", "dy", "out")]
    changes += [("dy" if problem.is_backward else "x", "out")] * problem.in_place
    return [building.arranged(problem.name + suffix, workload, changes)]


def pooling(problem: Problem) -> list[Layer]:
    is_maximum = problem["alg"] in ("", "max")
    with making(primitive := ("max_pool" if is_maximum else "avg_pool") + "_backward" * problem.is_backward):
        (dtype, result), layout = problem.dtypes(problem["dt"], 2), problem.layout(problem["tag"])
        reasons = {
            "pooling has one type, for its input and its result": dtype != result,
            INTEGER_GRADIENTS: dtype.is_integer and problem.is_backward,
            "average pooling takes no integer type": dtype.is_integer and not is_maximum,
            "pooling does not take s32": dtype == INT32,
            "pooling takes no post-ops": bool(problem["attr-post-ops"]),
        }
        _refuse_any(reasons)
    options = {"count_padding": problem["alg"] == "avg_p", "return_indices": problem["dir"] != "FWD_I"}
    return _layer(
        problem, primitive, dtype, (layout, layout), building.pooling_flags(problem.descriptor.axes) | options
    )


def lrn(problem: Problem) -> list[Layer]:
    with making(primitive := "lrn" + "_backward" * problem.is_backward):
        (dtype,), layout = problem.dtypes(problem["dt"]), problem.layout(problem["tag"])
        fused = attributes.fuse(problem["attr-post-ops"], blends=True, activation=None)
    options: dict[str, Any] = {"ls": 5, "alpha": 1 / 8192, "beta": 0.75, "k": 1.0, **problem.descriptor.numbers}
    size, region = options["ls"], problem["alg"] or "across"
    if size < 1:
        raise InvalidArgument("ls must be above 0")
    if size % 2 == 0:  # oneDNN leaves out the extra cell, but still divides by all of them.
        options["alpha"] *= (1 - 1 / size) ** (1 if region == "across" else len(problem.shape) - 2)
    options |= {"size": size - 1 + size % 2, "region": region, "blend": (fused.alpha, fused.beta)}
    return _layer(problem, primitive, dtype, (layout, layout), options)


def softmax(problem: Problem) -> list[Layer]:
    primitive = "log_" * (problem["alg"] == "logsoftmax") + "softmax" + "_backward" * problem.is_backward
    with making(primitive):
        (dtype,), (result,) = (problem.dtypes(problem[name] or problem["dt"]) for name in ("sdt", "ddt"))
        x = problem.layout(problem["stag"] or problem["tag"])
        y = x if problem.in_place else problem.layout(problem["dtag"] or problem["tag"], x, x)
        reasons = {
            "softmax takes no integer type": dtype.is_integer or result.is_integer,
            "softmax has one type, for its input and its result": dtype != result,
        }
        _refuse_any(reasons)
        fused = attributes.fuse(problem["attr-post-ops"], blends=True, activation=None)
    scales = attributes.scales(problem["attr-scales"])
    source, destination = (scales.get(name) or 1 for name in ("src", "dst"))
    blend = fused.alpha * source / destination, fused.beta / destination
    return _layer(problem, primitive, dtype, (x, y), {"axis": int(problem["axis"] or 1), "blend": blend})


def _refuse_any(reasons: dict[str, bool]) -> None:
    for reason in filter(reasons.get, reasons):
        raise Unsupported(reason)


def _layer(
    problem: Problem, primitive: str, dtype: Any, layouts: tuple[str, str], options: dict[str, Any]
) -> list[Layer]:
    arguments = problem.name, primitive, problem.shape, dtype, problem.overrides.device, layouts
    return [building.from_recipe(*arguments, in_place=problem.in_place, **options)]
