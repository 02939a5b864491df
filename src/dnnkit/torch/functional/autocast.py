"""The casts of autocast, which leave float64 and integers alone."""

from typing import Any

import torch

from dnnkit.core.arrays import Packed
from dnnkit.ops.layout import pack

_CAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    if tensor is None or tensor.dtype is dtype or tensor.dtype not in _CAST_TYPES:
        return tensor
    if isinstance(tensor, Packed):
        return tensor.form(("autocast", dtype), lambda snapshot: pack(snapshot.to(dtype)))
    return tensor.to(dtype)


def cast_layer(device: str, x: Any, w: Any, bias: Any, *others: Any) -> tuple[Any, ...]:
    """To the lower precision. The kernels take a float32 bias as it is, which saves a cast in each direction."""
    dtype = torch.get_autocast_dtype(device)
    if bias is not None and bias.dtype is not torch.float32:
        bias = cast(bias, dtype)
    return cast(x, dtype), cast(w, dtype), bias, *[cast(each, dtype) for each in others]
