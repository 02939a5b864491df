"""The public functions of softmax and log-softmax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.softmax import reference
from dnnkit.ops.softmax.problem import SoftmaxProblem

Axes = int | Sequence[int]
Blend = tuple[float, float] | None


def softmax(x: Any, axis: Axes = 1, *, algorithm: str = "auto", out: Any = None, blend: Blend = None) -> Any:
    """exp(x) over its sum along `axis`. A masked entry, -inf, gives 0, even if all of its row is masked.

    axis: one dimension or several. 1 is the channel mode of cuDNN and MIOpen, and (1, 2, 3) their instance mode.
    algorithm: "accurate" subtracts the maximum first, and is what "auto" takes. "fast" does not, and may overflow.
    out: may be `x`.
    """
    return SOFTMAX.call((x, out), (axis, blend, algorithm))


def log_softmax(x: Any, axis: Axes = 1, *, algorithm: str = "auto", out: Any = None, blend: Blend = None) -> Any:
    """The logarithm of `dk.softmax`, accurate also where that rounds to 0 or to 1."""
    return LOG_SOFTMAX.call((x, out), (axis, blend, algorithm))


def softmax_backward(
    dy: Any, y: Any, axis: Axes = 1, *, algorithm: str = "auto", out: Any = None, blend: Blend = None
) -> Any:
    """y * (dy - sum(dy * y)), where `y` is the result of `dk.softmax`. `out` may be `dy`."""
    return SOFTMAX_BACKWARD.call((dy, y, out), (axis, blend, algorithm))


def log_softmax_backward(
    dy: Any, y: Any, axis: Axes = 1, *, algorithm: str = "auto", out: Any = None, blend: Blend = None
) -> Any:
    """dy - exp(y) * sum(dy), where `y` is the result of `dk.log_softmax`. `out` may be `dy`."""
    return LOG_SOFTMAX_BACKWARD.call((dy, y, out), (axis, blend, algorithm))


def _primitive(function: Callable[..., Any], names: tuple[str, ...], **fields: Any) -> Primitive:
    return Primitive(
        function=function,
        options=("axis", "blend", "algorithm"),
        may_be_out=fields["arrays"][:1],
        expect=reference.expect,
        algorithms=tuple(
            Algorithm(name, device, f"dnnkit.ops.softmax.{device}.{name}", only_by_name=name == "fast")
            for device in ("cpu", "gpu")
            for name in names
        ),
        algorithm_names=names,
        **fields,
    )


def _forward(function: Callable[..., Any], *, log: bool) -> Primitive:
    parse = functools.partial(SoftmaxProblem.parse, log=log)
    return _primitive(function, ("accurate", "fast"), arrays=("x", "out"), parse=parse, reference=reference.softmax)


def _backward(function: Callable[..., Any], *, log: bool) -> Primitive:
    """Both forward algorithms have the same gradient, so it takes either name."""
    return _primitive(
        function,
        ("accurate",),
        arrays=("dy", "y", "out"),
        parse=functools.partial(SoftmaxProblem.parse_backward, log=log),
        reference=reference.softmax_backward,
        other_names={"fast": "accurate"},
        draws={"y": reference.draw_y},
    )


SOFTMAX, LOG_SOFTMAX = _forward(softmax, log=False), _forward(log_softmax, log=True)
SOFTMAX_BACKWARD = _backward(softmax_backward, log=False)
LOG_SOFTMAX_BACKWARD = _backward(log_softmax_backward, log=True)
