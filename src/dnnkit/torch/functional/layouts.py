"""How tensors lie in memory, for real sizes and symbolic ones."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnkit.core.dtypes import UINT8
from dnnkit.core.spec import ArraySpec


class Layout(NamedTuple):
    """What a gradient needs to know of its tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # the tensor's own if it has no gaps, so that optimizers see an exact match
    order: tuple[int, ...]  # outermost first, as the primitives read it
    broadcast: bool


def holds(condition: Any) -> bool:
    """A size that depends on data cannot be asked about, and is taken to be large."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # which takes a second to import

    return guard_or_true(condition)


def layout_of(tensor: Tensor) -> Layout:
    try:
        return _layout(tensor.shape, tensor.stride())
    except TypeError:  # Symbolic sizes cannot be hashed.
        return _layout.__wrapped__(tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    long = [holds(size > 1) for size in shape]
    order = ArraySpec(shape, tuple(stride if moves else 0 for stride, moves in zip(strides, long)), UINT8).order
    dense = _dense_strides(shape, order)
    kept = tuple(new if moves or not old else old for old, new, moves in zip(strides, dense, long))
    return Layout(tuple(shape), kept, order, any(moves and not stride for stride, moves in zip(strides, long)))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for inner, outer in zip(order[::-1], order[-2::-1]):
        strides[outer] = strides[inner] * (shape[inner] if holds(shape[inner] > 0) else 1)
    return strides


def result_like(
    tensor: Tensor, shape: Sequence[int] | None = None, *, order: Sequence[int] | None = None, dtype: Any = None
) -> Tensor:
    """An uninitialised tensor with the strides that a primitive gives its result."""
    shape = tensor.shape if shape is None else shape
    strides = _dense_strides(shape, layout_of(tensor).order if order is None else order)
    return torch.empty_strided(shape, strides, dtype=dtype or tensor.dtype, device=tensor.device)


def in_memory(gradient: Tensor) -> Tensor:
    """Autograd may pass zeros without memory, or a lazily negated view, which only the dispatcher resolves."""
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() else gradient


def arranged(gradient: Tensor, layout: Layout) -> Tensor:
    """The same values in that layout's order. It copies only a gradient that is broadcast or in another order."""
    own, order = layout_of(gradient), layout.order
    if own.order == order and not own.broadcast:
        return gradient
    return gradient.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
