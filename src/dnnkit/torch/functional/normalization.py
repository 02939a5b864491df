"""Batch norm, with a fused residual and activation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import dnnkit as dk
from dnnkit.dispatch.primitive import hashable
from dnnkit.ops.batch_norm import parsing
from dnnkit.ops.batch_norm.api import TRAINING, Axes
from dnnkit.ops.batch_norm.problem import DEFAULT_EPS, DEFAULT_MOMENTUM, BatchNormProblem
from dnnkit.ops.batch_norm.saved import Record
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.layouts import arranged, layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import (
    ACTIVATION,
    AXES,
    FLAG,
    NAME,
    REAL,
    SIZES,
    Kind,
    Options,
    activation_of,
    optional,
)

_INPUTS = "x", "scale", "shift", "residual", "mean", "variance", "running_mean", "running_variance"
_KEPT = "mean", "variance", "inv_std", "mean_low", "mask"  # the results of training after y
_SAVED = tuple(f"saved.{role}" for role in (*_KEPT, "scale", "shift", "residual"))


class Statistics(NamedTuple):
    """Those that normalised a batch. They have no gradients, and the variance is biased."""

    mean: Tensor
    variance: Tensor
    inv_std: Tensor


def batch_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    axes: Axes = None,
    eps: float = DEFAULT_EPS,
    residual: Tensor | None = None,
    activation: str | dk.Activation | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`dk.batch_norm`, with gradients for `x`, `scale`, `shift` and `residual`."""
    tensors = x, scale, shift, residual, mean, variance
    return _INFERENCE(*tensors, axes=axes, eps=eps, activation=activation, algorithm=algorithm)


def batch_norm_training(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    axes: Axes = None,
    eps: float = DEFAULT_EPS,
    running_mean: Tensor | None = None,
    running_variance: Tensor | None = None,
    momentum: float = DEFAULT_MOMENTUM,
    unbiased: bool = True,
    residual: Tensor | None = None,
    activation: str | dk.Activation | None = None,
    statistics: Any = None,
    algorithm: str = "auto",
) -> tuple[Tensor, Statistics]:
    """`dk.batch_norm_training`, with gradients for `x`, `scale`, `shift` and `residual`.

    statistics: refused, because the gradient would need sums from the other processes.
    """
    if statistics is not None:
        raise dk.Unsupported(
            "statistics= needs sums from every process in backward; use dnnkit.torch.distributed.SyncBatchNorm"
        )
    tensors = x, scale, shift, residual, mean, variance, running_mean, running_variance
    results = _TRAINING(
        *tensors, axes=axes, eps=eps, activation=activation, algorithm=algorithm, momentum=momentum, unbiased=unbiased
    )
    return results[0], Statistics(results[1], results[2], results[3])


class _Inference(Operator):
    name = "batch_norm"
    tensors = ("Tensor x", *(f"Tensor? {name}" for name in _INPUTS[1:6]))
    options: Mapping[str, Kind] = {"axes": optional(AXES), "eps": REAL, "activation": ACTIVATION, "algorithm": NAME}

    def run(self, *tensors: Any, **options: Any) -> Any:
        return dk.batch_norm(**dict(zip(_INPUTS, tensors)), **options)

    def predict(self, *tensors: Any, **options: Any) -> Any:
        shapes.check(dk.batch_norm, **dict(zip(_INPUTS, tensors)), **options)
        return result_like(tensors[0])

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        if tensors[3] is None or not tensors[0].is_floating_point():
            return tensors
        return *tensors[:3], autocast.cast(tensors[3], tensors[0].dtype), *tensors[4:]

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> Any:
        return _TRAINING(*tensors, None, None, **options, momentum=DEFAULT_MOMENTUM, unbiased=False)[0]


class _Training(_Inference):
    name = "batch_norm_training"
    tensors = (*_Inference.tensors, "Tensor(a!)? running_mean", "Tensor(b!)? running_variance")
    options: Mapping[str, Kind] = {**_Inference.options, "momentum": REAL, "unbiased": FLAG}
    results = f"({', '.join(['Tensor'] * (1 + len(_KEPT)))})"

    def run(self, *tensors: Any, **options: Any) -> Any:
        # Past `dk.batch_norm_training`, whose `saved` would be built only to be taken apart.
        x, scale, shift, residual, *statistics = tensors
        outcome = TRAINING.call(
            (x, scale, shift, *statistics[:2], residual, *statistics[2:], None, None, None),
            (options["axes"], options["unbiased"], options["activation"], options["algorithm"]),
            (options["eps"], options["momentum"], None),
        )
        return outcome.results["out"], *map(outcome.results.get, _KEPT)

    def predict(self, *tensors: Any, **options: Any) -> Any:
        shapes.check(dk.batch_norm_training, **dict(zip(_INPUTS, tensors)), **options)
        x, specs = tensors[0], _training_problem(tensors, options["axes"], options["activation"]).results
        kept = [spec and x.new_empty(spec.shape, dtype=spec.dtype.torch) for spec in map(specs.get, _KEPT)]
        return result_like(x), *kept

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> None:
        for name, tensor in zip(_INPUTS[4:], tensors[4:]):
            if tensor is not None and tensor.requires_grad:
                raise dk.InvalidArgument(f"{name} requires a gradient, but batch norm takes it as a constant")

    def keep(self, ctx: Any, results: Any, *tensors: Any) -> None:
        x, scale, shift, residual, mean = tensors[:5]
        activation, axes = activation_of(ctx.options["activation"]), ctx.options["axes"]
        axes = axes if axes is None else hashable(axes)
        masks = activation.window is not None
        recomputed = (None, None) if masks or activation.name == "identity" else (shift, residual)
        ctx.save_for_backward(x, *results[1:5], results[5] if masks else None, scale, *recomputed)
        ctx.residual = ctx.needs_input_grad[3] and layout_of(residual)
        ctx.record = {
            "axes": axes,
            "eps": ctx.options["eps"],
            "activation": activation,
            "constant": mean is not None,
            "mask_strides": _mask_strides(tensors, axes) if masks else (),
        }

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        of_x, of_scale, of_shift, of_residual = ctx.needs_input_grad[:4]
        passes_on = ctx.record["activation"].name == "identity"
        wanted = {"of_x": of_x, "of_parameters": of_scale or of_shift, "of_residual": of_residual and not passes_on}
        dx = dscale = dshift = dresidual = None
        if any(wanted.values()):
            dx, dscale, dshift, dresidual = _BACKWARD(dy, *ctx.saved_tensors, **ctx.record, **wanted)
        return (
            dx if of_x else None,
            dscale if of_scale else None,
            dshift if of_shift else None,
            arranged(dy if passes_on else dresidual, ctx.residual) if of_residual else None,
            *[None] * 4,
        )


class _Backward(Operator):
    """Gives dx, dscale, dshift and dresidual. The kernel that writes dresidual writes dx too."""

    name = "batch_norm_backward"
    tensors = ("Tensor dy", "Tensor x", *(f"Tensor? {name.removeprefix('saved.')}" for name in _SAVED))
    options: Mapping[str, Kind] = {
        **{"axes": optional(AXES), "eps": REAL, "activation": ACTIVATION, "constant": FLAG, "mask_strides": SIZES},
        **dict.fromkeys(("of_x", "of_parameters", "of_residual"), FLAG),
    }
    results, differentiable = "(Tensor, Tensor, Tensor, Tensor)", 4

    def run(
        self, dy: Tensor, x: Tensor, *kept: Any, eps: float, of_x: bool, of_parameters: bool, **record: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(_SAVED, kept))
        saved = dk.BatchNormSaved._restored(arrays, _record(**record), eps)
        if of_x or record["of_residual"]:
            return tuple(dk.batch_norm_backward(dy, x, arrays["saved.scale"], saved, parameter_gradients=of_parameters))
        return None, *dk.batch_norm_backward_sums(dy, x, saved), None

    def predict(self, dy: Tensor, x: Tensor, mean: Tensor, *kept: Any, **options: Any) -> tuple[Any, ...]:
        order = layout_of(x if layout_of(dy).broadcast else dy).order
        of_x, of_residual = options["of_x"] or options["of_residual"], options["of_residual"]
        dx, dresidual = (result_like(dy, order=order) if wanted else None for wanted in (of_x, of_residual))
        sums = [mean.new_empty(mean.shape) if options["of_parameters"] or not of_x else None for _ in parsing.SUMS]
        return dx, *sums, dresidual


@functools.lru_cache(maxsize=1024)
def _record(*, of_residual: bool, **fields: Any) -> Record:
    return Record(residual=of_residual, **fields)


def _training_problem(tensors: Sequence[Any], axes: Any, activation: Any) -> BatchNormProblem:
    """With any symbolic sizes in it. The mask's size and order follow from the strides of all the tensors."""
    given = dict(zip(_INPUTS, tensors))
    specs = {name: shapes.spec_of(name, given.get(name)) for name in TRAINING.arrays}
    return parsing.training(axes=axes, unbiased=False, activation=activation, **specs)


_known_mask_strides: dict[Any, tuple[int, ...]] = {}


def _mask_strides(tensors: Sequence[Any], axes: Any) -> tuple[int, ...]:
    key = tensors[0].shape, axes, *[None if each is None else each.stride() for each in tensors]
    try:
        return _known_mask_strides[key]
    except TypeError:  # Symbolic sizes cannot be hashed.
        return _training_problem(tensors, axes, "relu").mask_strides
    except KeyError:
        if len(_known_mask_strides) >= 1024:
            _known_mask_strides.clear()
        return _known_mask_strides.setdefault(key, _training_problem(tensors, axes, "relu").mask_strides)


_INFERENCE, _TRAINING, _BACKWARD = _Inference(), _Training(), _Backward()
