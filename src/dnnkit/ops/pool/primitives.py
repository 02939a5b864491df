"""What the eight functions of pooling share as primitives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.composite import Composite, Outcome
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.pool import reference, sampling
from dnnkit.ops.pool.problem import PoolProblem


class Maxima(NamedTuple):
    y: Any
    indices: Any


def assemble(outcome: Outcome, arguments: Any = None) -> Any:
    results = outcome.results
    return Maxima(results["out"], results["indices"]) if "indices" in results else results["out"]


def maximum(function: Callable[..., Any], *geometry: str) -> Composite:
    options = *geometry, "propagate_nan", "return_indices", "index_dtype"
    fields = _fields(function, ("x",), options, PoolProblem.parse, "max")
    return Composite(**fields, reference=reference.max_pool, assemble=assemble)


def average(function: Callable[..., Any], *geometry: str) -> Primitive:
    return Primitive(**_fields(function, ("x",), geometry, PoolProblem.parse, "avg"), reference=reference.avg_pool)


def maximum_backward(function: Callable[..., Any], *geometry: str) -> Primitive:
    fields = _fields(function, ("dy", "indices"), ("x_shape", *geometry), PoolProblem.parse_backward, "max")
    return Primitive(**fields, reference=reference.max_pool_backward, draws={"indices": sampling.indices})


def average_backward(function: Callable[..., Any], *geometry: str) -> Primitive:
    fields = _fields(function, ("dy",), ("x_shape", *geometry), PoolProblem.parse_backward, "avg")
    return Primitive(**fields, reference=reference.avg_pool_backward)


def _fields(
    function: Callable[..., Any], inputs: tuple[str, ...], options: tuple[str, ...], parse: Any, mode: str
) -> dict[str, Any]:
    return {
        "function": function,
        "arrays": (*inputs, "out"),
        "options": (*options, "blend", "algorithm"),
        "may_be_out": (),
        "parse": functools.partial(parse, mode=mode),
        "expect": sampling.expect,
        "algorithms": tuple(Algorithm("direct", each, f"dnnkit.ops.pool.{each}.direct") for each in ("cpu", "gpu")),
        "algorithm_names": ("direct",),
    }
