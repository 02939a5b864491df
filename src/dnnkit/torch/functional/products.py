"""The matrix product. Its gradients are products too, so it has derivatives of every order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core.arrays import unpacked
from dnnkit.torch.functional import shapes
from dnnkit.torch.functional.activations import Layer
from dnnkit.torch.functional.convolution import BIAS_GRADIENT
from dnnkit.torch.functional.layouts import Layout, arranged, layout_of
from dnnkit.torch.functional.options import ACTIVATION, NAME, Kind
from dnnkit.torch.functional.recording import save, saved


def matmul(
    a: Tensor,
    b: Tensor | dk.Packed,
    bias: Tensor | None = None,
    *,
    activation: str | dk.Activation | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`dk.matmul`, with gradients for `a`, `b` and `bias`."""
    return _MATMUL(a, b, bias, activation=activation, algorithm=algorithm)


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]


class _Matmul(Layer):
    name, tensors = "matmul", ("Tensor a", "Tensor b", "Tensor? bias")
    options: Mapping[str, Kind] = {"activation": ACTIVATION, "algorithm": NAME}

    def run(self, a: Tensor, b: Any, bias: Tensor | None, **options: Any) -> Tensor:
        return dk.matmul(a, b, bias, **options)

    def predict(self, a: Tensor, b: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        shapes.check(dk.matmul, a=a, b=b, bias=bias, **options)
        return a.new_empty(product_shape(a, b))

    def keep(self, ctx: Any, y: Tensor, a: Tensor, b: Any, bias: Any) -> None:
        needs = ctx.needs_input_grad
        save(ctx, a if needs[1] else None, b if needs[0] else None, self.needed_for_slope(ctx, y))
        ctx.layouts = needs[0] and layout_of(a), needs[1] and layout_of(b)
        ctx.ranks, ctx.wide_bias = (a.dim(), len(b.shape)), needs[2] and bias.dtype is not y.dtype

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        (a, b, y), (of_a, of_b), (a_rank, b_rank) = saved(ctx), ctx.layouts, ctx.ranks
        dy = self.before_activation(ctx, dy, y)
        # A vector is a matrix of one column on the right, and of one row on the left.
        dy = dy.unsqueeze(-1) if b_rank == 1 else dy
        dy = dy.unsqueeze(-2) if a_rank == 1 else dy
        da = db = None
        if of_a:
            b = _as_tensor(b)
            da = _gradient(of_a, dy, b.unsqueeze(0) if b_rank == 1 else b.mT)
        if of_b:
            left, right = (_rows(a), _rows(dy)) if b_rank <= 2 else (a.unsqueeze(0) if a_rank == 1 else a, dy)
            db = _gradient(of_b, right.mT, left) if b_rank == 1 else _gradient(of_b, left.mT, right)
        return da, db, BIAS_GRADIENT(_rows(dy), wide=ctx.wide_bias) if ctx.needs_input_grad[2] else None


def _gradient(layout: Layout, left: Tensor, right: Tensor) -> Tensor:
    """left @ right, summed over what was broadcast. A transposed one is computed as such, and not copied."""
    rank = len(layout.shape)
    is_transposed = rank > 1 and layout.order.index(rank - 1) < layout.order.index(rank - 2)
    product = matmul(right.mT, left.mT).mT if is_transposed else matmul(left, right)
    return arranged(product.sum_to_size(layout.shape), layout)


def _rows(matrices: Tensor) -> Tensor:
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _as_tensor(b: Any) -> Tensor:
    snapshot = unpacked(b)
    if isinstance(snapshot, Tensor):
        return snapshot
    return torch.tensor(snapshot.view(f"i{snapshot.itemsize}")).view(getattr(torch, snapshot.dtype.name))


_MATMUL = _Matmul()
