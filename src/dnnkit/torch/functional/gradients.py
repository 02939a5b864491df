"""Operators that give one gradient, in the layout of the tensor that it belongs to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dnnkit.core.pages import on_huge_pages
from dnnkit.torch.functional.layouts import result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import SIZES, Options

LAYOUT = {"shape": SIZES, "strides": SIZES}


class Gradient(Operator):
    """Its options begin with `LAYOUT`, so that the tensor itself need not be saved."""

    def write(self, out: Tensor, *tensors: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def run(self, *tensors: Any, shape: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
        return self.write(on_huge_pages(self.predict(tensors[0], shape=shape, strides=strides)), *tensors, **options)

    def predict(self, dy: Tensor, *others: Any, shape: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dy.dtype, device=dy.device)


class LikeFirst(Operator):
    """A gradient from dy and one saved tensor, laid out like dy."""

    def __init__(self, kernel: Callable[..., Any], saved: str, options: Options) -> None:
        self.name, self.tensors = kernel.__name__, ("Tensor dy", f"Tensor {saved}")
        self.options, self._kernel = options, kernel
        super().__init__()

    def run(self, dy: Tensor, saved: Tensor, **options: Any) -> Tensor:
        return self._kernel(dy, saved, **options)

    def predict(self, dy: Tensor, saved: Tensor, **options: Any) -> Tensor:
        return result_like(dy)
