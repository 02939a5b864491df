"""Matrix products. The attribute `activation` comes from fusing."""

import dnnkit as dk
from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.operators.registry import operator
from dnnkit.onnx.values import combine


def multiply(b: Builder, x: Value, w: Value, bias: Value = None, activation: dk.Activation | None = None) -> Value:
    return b.call(dk.matmul, x, w, bias, activation=activation, order=())


def factors(x: Value, w: Value, transA: int, transB: int) -> tuple[Value, Value]:
    """Packed weights have been transposed already."""
    if len(w.shape) != 2:
        raise InvalidArgument(f"B must be a matrix, got shape {w.shape}")
    return values.moved(x, -1, -2) if transA and x.ndim > 1 else x, w.transpose((1, 0)) if transB else w


def as_bias(b: Builder, c: Value, columns: int) -> Value:
    """None unless it is the same for every row."""
    if c is None or c.size != (c.shape or (1,))[-1]:
        return None
    return values.broadcast(b, values.reshape(b, c, [c.size]), [columns])


@operator("MatMul")
def matmul(b: Builder, x: Value, w: Value, *, activation: dk.Activation | None = None) -> Value:
    return multiply(b, x, w, None, activation)


@operator("Gemm")
def gemm(
    b: Builder,
    x: Value,
    w: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: dk.Activation | None = None,
) -> Value:
    x, w = factors(x, w, transA, transB)
    c = None if c is None or not beta else c if beta == 1 else combine(b, "multiply", c, beta)
    bias = as_bias(b, c, w.shape[1])
    if alpha == 1 and (c is None or bias is not None):
        return multiply(b, x, w, bias, activation)
    y = multiply(b, x, w, None, None if alpha == 1 else dk.Activation("linear", alpha))
    if c is None:
        return values.activate(b, y, activation)
    return combine(b, "add", y, values.broadcast(b, c, y.shape), activation)
