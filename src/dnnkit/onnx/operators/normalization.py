"""Batch norm, LRN, softmax and dropout."""

from collections.abc import Callable
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import wide
from dnnkit.onnx.operators.pooling import reduce
from dnnkit.onnx.operators.registry import operator
from dnnkit.onnx.values import cast, combine

EPSILON = 1e-5


@operator("BatchNormalization")
def batch_norm(
    b: Builder,
    x: Value,
    *given: Value,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    activation: dk.Activation | None = None,
) -> list[Value]:
    """A `spatial` of 0 shows in the parameters' shapes."""
    scale, shift, *statistics = (cast(b, each, wide(x.dtype)) for each in given)
    image, running = x if x.ndim > 1 else values.reshape(b, x, (x.size, 1)), []
    if training_mode:
        old, statistics = statistics, _statistics(b, cast(b, image, wide(x.dtype)))
        for before, batch, like in zip(old, statistics, given[2:]):
            parts = combine(b, "multiply", before, momentum), combine(b, "multiply", batch, 1 - momentum)
            running.append(cast(b, combine(b, "add", *parts), like.dtype))
    options = {"mean": statistics[0], "variance": statistics[1], "eps": epsilon, "activation": activation}
    y = b.call(dk.batch_norm, image, scale, shift, **options, may_overwrite=[image])
    return [values.reshape(b, y, x.shape), *running, *(cast(b, each, x.dtype) for each in statistics if running)]


def _statistics(b: Builder, x: Value) -> list[Value]:
    axes = [0, *range(2, x.ndim)]
    deviations = combine(b, "subtract", x, mean := reduce(b, dk.adaptive_avg_pool, x, axes))
    variance = reduce(b, dk.adaptive_avg_pool, combine(b, "multiply", deviations, deviations), axes)
    return [values.reshape(b, each, [each.size]) for each in (mean, variance)]


@operator("LRN")
def lrn(b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return b.call(dk.lrn, x, size, alpha=alpha, beta=beta, k=bias, extra="after")


@operator("Softmax")
def softmax(b: Builder, x: Value, *, axis: int | None = None) -> Value:
    return _softmax(b, dk.softmax, x, axis)


@operator("LogSoftmax")
def log_softmax(b: Builder, x: Value, *, axis: int | None = None) -> Value:
    return _softmax(b, dk.log_softmax, x, axis)


def _softmax(b: Builder, function: Callable[..., Any], x: Value, axis: int | None) -> Value:
    """Before opset 13 it runs over all the dimensions from the axis on."""
    is_old = b.node.opset < 13
    axis = values.axis_of((1 if is_old else -1) if axis is None else axis, x.ndim)
    return b.call(function, x, tuple(range(axis, x.ndim if is_old else axis + 1)), may_overwrite=[x])


@operator("Dropout")
def dropout(b: Builder, x: Value, ratio: Value = None, training_mode: Value = None, *, seed: int | None = None) -> Any:
    if training_mode is None or not b.known(training_mode):
        kept = np.ones((), bool if b.node.opset >= 10 else x.dtype)
        return [x, values.broadcast(b, kept, x.shape) if b.wants(1) else None]
    p = 0.5 if ratio is None else float(b.known(ratio).item())
    return b.call_for_several(dk.dropout, x, p, seed=seed and seed % 2**64, others={1: (None, bool)})
