"""Where a model's arrays lie."""

import re
import sys
import weakref
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core import extras
from dnnkit.core.arrays import aligned_bytes, assign, to_numpy
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.elements import check_runs
from dnnkit.onnx.tensors import Tensor


class Host:
    def arena(self, size: int) -> Any:
        return aligned_bytes(size)

    def view(self, arena: Any, start: int, tensor: Tensor) -> Any:
        """`start` is that of its owner, in bytes."""
        (offset, strides), size = tensor.layout, tensor.dtype.itemsize
        start = start + offset * size if tensor.size else 0
        return np.ndarray(tensor.shape, tensor.dtype, arena, start, tuple(stride * size for stride in strides))

    def place(self, constant: np.ndarray) -> Any:
        return constant

    def pack(self, weights: np.ndarray) -> dk.Packed:
        return dk.pack(self.place(weights))

    def fetch(self, view: Any) -> np.ndarray:
        return np.array(view, order="C")


class Card(Host):
    def __init__(self, name: str) -> None:
        self._name = name
        self._placed: dict[int, Any] = {}  # so that the programs for all shapes share a constant

    def arena(self, size: int) -> Any:
        try:
            return self._empty([size], np.dtype(np.uint8))
        except sys.modules["torch"].OutOfMemoryError:
            raise MemoryError from None

    def view(self, arena: Any, start: int, tensor: Tensor) -> Any:
        offset, strides = tensor.layout
        first = start // tensor.dtype.itemsize + offset if tensor.size else 0
        return arena.view(ARRAY_DTYPES[tensor.dtype.name].torch).as_strided(tensor.shape, strides, first)

    def place(self, constant: np.ndarray) -> Any:
        if id(constant) not in self._placed:
            distinct = constant[(..., *(slice(None if stride else 1) for stride in constant.strides))]
            assign(placed := self._empty(distinct.shape, constant.dtype), distinct)
            self._placed[id(constant)] = placed.expand(constant.shape)
            weakref.finalize(constant, self._placed.pop, id(constant), None)
        return self._placed[id(constant)]

    def fetch(self, view: Any) -> np.ndarray:
        return super().fetch(to_numpy(view))

    def _empty(self, shape: Any, dtype: np.dtype[Any]) -> Any:
        import torch

        check_runs(dtype)
        with torch.inference_mode(False):  # or no later run outside that mode could write to it
            return torch.empty(shape, dtype=ARRAY_DTYPES[dtype.name].torch, device=self._name)


def open_device(name: Any) -> Host:
    """As ONNX spells it, in any letter case: CPU, CUDA or CUDA:1."""
    if not (match := re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d{1,4}))?", str(name).lower())):
        raise InvalidArgument(f"device must be CPU, CUDA or CUDA:N, got {name!r}")
    if not match[1]:
        return Host()
    if absence := extras.why_missing("gpu"):
        raise InvalidArgument(absence)
    import torch

    if (index := int(match[2] or 0)) >= torch.cuda.device_count():
        raise InvalidArgument(f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return Card(f"cuda:{index}")
