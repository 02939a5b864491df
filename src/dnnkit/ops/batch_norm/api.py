"""The public functions of batch norm."""

import functools
from collections.abc import Sequence
from typing import Any

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.core.errors import InvalidArgument
from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.composite import Composite, Outcome
from dnnkit.ops.batch_norm import parsing, reference, sampling
from dnnkit.ops.batch_norm.problem import DEFAULT_EPS, DEFAULT_MOMENTUM
from dnnkit.ops.batch_norm.results import Gradients, Normalized, Statistics, Sums
from dnnkit.ops.batch_norm.saved import BatchNormSaved, flattened

Axes = int | Sequence[int] | None


def batch_norm(
    x: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    axes: Axes = None,
    eps: float = DEFAULT_EPS,
    residual: Any = None,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """activation((x - mean) / sqrt(variance + eps) * scale + shift + residual), laid out like `x`.

    x: 2 to 5 dimensions, of a floating type or, given `mean` and `variance`, int8.
    scale, shift, mean, variance: shaped like the dimensions that are not reduced, and of any floating type.
        Without `mean` and `variance`, the batch's own are used.
    axes: those reduced; by default all but 1.
    algorithm: "auto", "single_pass", "two_stage" or "reference".
    out: may be exactly `x` or `residual`.
    """
    return BATCH_NORM.invoke(locals())


def batch_norm_training(
    x: Any,
    scale: Any = None,
    shift: Any = None,
    *,
    mean: Any = None,
    variance: Any = None,
    axes: Axes = None,
    eps: float = DEFAULT_EPS,
    running_mean: Any = None,
    running_variance: Any = None,
    momentum: float = DEFAULT_MOMENTUM,
    unbiased: bool = True,
    residual: Any = None,
    activation: str | Activation | None = None,
    statistics: Any = None,
    algorithm: str = "auto",
    out: Any = None,
) -> Normalized:
    """Gives (y, saved): the result of `dk.batch_norm`, and what `dk.batch_norm_backward` needs.

    mean, variance: if given, they are constants in backward.
    running_mean, running_variance: each becomes (1 - momentum) * itself + momentum * the batch's, in place.
    unbiased: whether the running variance takes the batch's times count / (count - 1).
    statistics: from `dk.merge_statistics`, for a batch that is spread over processes.
    """
    return TRAINING.invoke(locals())


def batch_norm_backward(
    dy: Any,
    x: Any,
    scale: Any = None,
    saved: BatchNormSaved | None = None,
    *,
    axes: Axes = None,
    eps: float = DEFAULT_EPS,
    sums: Any = None,
    parameter_gradients: bool = True,
    algorithm: str = "auto",
    out: Any = None,
) -> Gradients:
    """The gradients (dx, dscale, dshift, dresidual). The last is None unless the forward call had a residual.

    dy: of the type of `x`, or float32 beside a 16-bit `x`. dx and dresidual have its type and layout.
    saved: without it, the statistics are recomputed from `x`, with `axes` and `eps`, and there is no activation.
    sums: those of `dk.batch_norm_backward_sums`, added up over the processes. They come back as dscale and dshift.
    parameter_gradients: False gives None for dscale and dshift, and with constant statistics saves a pass.
    out: receives dx, and may be exactly `dy` or `x`.
    """
    return BACKWARD.invoke(locals())


def batch_norm_statistics(x: Any, *, axes: Axes = None, algorithm: str = "auto", out: Any = None) -> Statistics:
    """The (mean, variance, count) over the reduced axes. The variance is biased, and `out` receives the mean."""
    return STATISTICS.invoke(locals())


def batch_norm_backward_sums(
    dy: Any, x: Any, saved: BatchNormSaved, *, algorithm: str = "auto", out: Any = None
) -> Sums:
    """This process's part of (dscale, dshift). `out` receives dscale."""
    return SUMS.invoke(locals())


def _parts(name: str, bundle: Any, *parts: str) -> dict[str, Any]:
    if not isinstance(bundle, tuple | list) or len(bundle) != len(parts) or any(part is None for part in bundle):
        got = f"a {type(bundle).__name__}" + (f" of {len(bundle)}" if checks.is_sequence(bundle) else "")
        raise InvalidArgument(f"{name} must be a tuple ({', '.join(parts)}), with no None in it; got {got}")
    return {f"{name}[{index}]": part for index, part in enumerate(bundle)}


def _flatten_training(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["statistics"] is None:
        return arguments
    parts = _parts("statistics", arguments["statistics"], "mean", "variance", "count")
    return arguments | parts | {"count": parts["statistics[2]"]}


def _flatten_backward(arguments: dict[str, Any]) -> dict[str, Any]:
    flat = arguments if arguments["sums"] is None else arguments | _parts("sums", arguments["sums"], "dscale", "dshift")
    if (saved := arguments["saved"]) is None:
        return flat
    flat = flat | flattened(saved)
    if checks.real("eps", arguments["eps"]) not in (DEFAULT_EPS, saved.eps):
        raise InvalidArgument(f"eps is {arguments['eps']}, but saved has eps {saved.eps}")
    return flat


def _gradients(outcome: Outcome, flat: dict[str, Any]) -> Gradients:
    results = outcome.results
    dscale, dshift = flat["sums"] if flat["sums"] and flat["parameter_gradients"] else map(results.get, parsing.SUMS)
    return Gradients(results["out"], dscale, dshift, results.get("dresidual"))


_SAVED = tuple(f"saved.{name}" for name in (*parsing.STATISTICS, "mask", "shift", "residual"))
_NAMES = ("single_pass", "two_stage")

_primitive = functools.partial(
    Composite,
    reference=reference.run,
    expect=sampling.expect,
    positive=("variance", "running_variance", "statistics[1]", "saved.variance", "saved.inv_std"),
    algorithms=tuple(
        Algorithm(name, device, f"dnnkit.ops.batch_norm.{device}.{name}")
        for device in ("cpu", "gpu")
        for name in _NAMES
    ),
    algorithm_names=_NAMES,
)
BATCH_NORM = _primitive(
    function=batch_norm,
    arrays=("x", "scale", "shift", "mean", "variance", "residual", "out"),
    options=("axes", "activation", "algorithm"),
    parameters=("eps",),
    may_be_out=("x", "residual"),
    parse=parsing.inference,
    assemble=lambda outcome, flat: outcome.results["out"],
)
TRAINING = _primitive(
    function=batch_norm_training,
    arrays=(*BATCH_NORM.arrays[:-1], "running_mean", "running_variance", "statistics[0]", "statistics[1]", "out"),
    options=("axes", "unbiased", "activation", "algorithm"),
    parameters=("eps", "momentum", "count"),
    may_be_out=("x", "residual"),
    updated=("running_mean", "running_variance"),
    bundles=("statistics",),
    flatten=_flatten_training,
    parse=parsing.training,
    assemble=lambda outcome, flat: Normalized(outcome.results["out"], BatchNormSaved._after(outcome, flat)),
)
BACKWARD = _primitive(
    function=batch_norm_backward,
    arrays=("dy", "x", "scale", *_SAVED, "sums[0]", "sums[1]", "out"),
    options=("axes", "record", "parameter_gradients", "algorithm"),
    parameters=("eps", "count"),
    may_be_out=("dy", "x"),
    bundles=("saved", "sums"),
    flatten=_flatten_backward,
    parse=parsing.backward,
    assemble=_gradients,
)
STATISTICS = _primitive(
    function=batch_norm_statistics,
    arrays=("x", "out"),
    options=("axes", "algorithm"),
    parameters=("count",),
    may_be_out=(),
    parse=parsing.statistics,
    assemble=lambda outcome, flat: Statistics(
        outcome.results["out"], outcome.results["variance"], outcome.problem.count
    ),
)
SUMS = _primitive(
    function=batch_norm_backward_sums,
    arrays=("dy", "x", "saved.scale", *_SAVED, "out"),
    options=("record", "algorithm"),
    parameters=("eps",),
    may_be_out=(),
    bundles=("saved",),
    flatten=lambda arguments: arguments | flattened(arguments["saved"]),
    parse=parsing.backward_sums,
    assemble=lambda outcome, flat: Sums(outcome.results["out"], outcome.results["dshift"]),
)
