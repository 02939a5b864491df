"""The function that takes elements along one axis, or weighted sums of them."""

from typing import Any

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.resample import reference
from dnnkit.ops.resample.problem import ResampleProblem


def resample(x: Any, indices: Any, weights: Any = None, *, axis: int, algorithm: str = "auto", out: Any = None) -> Any:
    """`numpy.take`, or with weights `y[..., o, ...] = sum(weights[o, t] * x[..., indices[o, t], ...] for t)`.

    indices: int64 or int32; [outputs], or with weights [outputs, taps]. A negative one counts from the end, and one
        that is still out of range is clamped.
    weights: for a floating `x`; float32, or float64 for float64.
    """
    return RESAMPLE.call((x, indices, weights, out), (axis, algorithm))


RESAMPLE = Primitive(
    function=resample,
    arrays=("x", "indices", "weights", "out"),
    options=("axis", "algorithm"),
    may_be_out=(),
    parse=ResampleProblem.parse,
    reference=reference.resample,
    expect=reference.expect,
    draws={"indices": reference.draw_indices},
    algorithms=tuple(Algorithm("direct", device, f"dnnkit.ops.resample.{device}") for device in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
