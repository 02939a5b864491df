"""Odd things to pass. Each function takes a NumPy array, and gives something to stand in its place."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

import dnnkit as dk
from dnnkit.core.spec import dense_strides
from tests.arguments.libraries import Foreign
from tests.guarded import guarded_bytes


class ArraySubclass(np.ndarray):
    pass


class TensorSubclass(torch.Tensor):
    pass


def tensor(array):
    return torch.from_numpy(array.copy("K").view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def guarded(array, *, pitch, start=0, backwards=False):
    """`pitch` is the bytes from one element to the next. The order of the dimensions stays."""
    order = tuple(np.argsort([-abs(stride) for stride in array.strides], kind="stable").tolist())
    memory = guarded_bytes(start + max(array.size - 1, 0) * pitch + array.itemsize, at_end=not start and not backwards)
    view = np.ndarray(array.shape, array.dtype, memory, start, dense_strides(array.shape, order, pitch))
    view = view[(..., *[slice(None, None, -1)] * array.ndim)] if backwards else view
    view[...] = array
    return view


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def with_strides(array, strides):
    return np.lib.stride_tricks.as_strided(array.copy(), strides=strides)


def inference_tensor(array):
    with torch.inference_mode():
        return tensor(array).clone()


def freed(array):
    """As FSDP leaves a parameter: far into a storage that has been given back."""
    like = tensor(array)
    view = like.new_empty(100_000 + array.size).as_strided(like.shape, like.stride(), 100_000)
    view.untyped_storage().resize_(0)
    return view


# The same values.
VIEWS = {
    "negative_strides": lambda a: guarded(a, pitch=a.itemsize, backwards=True),
    "unaligned_address": lambda a: guarded(a, pitch=a.itemsize, start=1),
    "unaligned_strides": lambda a: guarded(a, pitch=a.itemsize + 1),
    "fortran_order": lambda a: a.copy("F"),
    "array_subclass": lambda a: a.view(ArraySubclass),
    "tensor": tensor,
    "tensor_subclass": lambda a: tensor(a).as_subclass(TensorSubclass),
    "inference_tensor": inference_tensor,
    "dlpack": lambda a: a if a.dtype.name == "bfloat16" else Foreign(a.copy("K")),
}

# Good to read, and not to write.
UNWRITABLE = {
    "read_only": read_only,
    "broadcast": lambda a: with_strides(a, (0,) * a.ndim),
    "broadcast_along_one_axis": lambda a: with_strides(a, (*a.copy().strides[:-1], 0)[: a.ndim]),
    "overlapping_itself": lambda a: with_strides(a, (a.itemsize,) * a.ndim) if a.ndim > 1 else read_only(a),
}

# Never an array that a kernel can read, with the cause that the error gives.
REFUSED = {
    "list": (np.ndarray.tolist, "must be a NumPy array"),
    "text": (lambda a: "x", "must be a NumPy array"),
    "buffer": (lambda a: memoryview(a.tobytes()), "must be a NumPy array"),
    "array_class": (lambda a: np.ndarray, "must be a NumPy array"),
    "foreign_byte_order": (lambda a: np.zeros(a.shape, f">f{max(a.itemsize, 2)}"), "byte order"),
    "complex": (lambda a: a.astype(np.complex64), "complex64"),
    "objects": (lambda a: a.astype(object), "object"),
    "records": (lambda a: a.view([("field", a.dtype)]), "field"),
    "masked": (np.ma.array, "masked"),
    "too_large": (lambda a: np.broadcast_to(a.flat[0], (2**45, *[1] * (a.ndim - 1))), r"2\*\*44"),
    "meta": (lambda a: tensor(a).to("meta"), "meta"),
    "fake": (lambda a: FakeTensorMode().from_tensor(tensor(a)), "memory of its own"),
    "sparse": (lambda a: tensor(a).to_sparse(), "dense|memory of its own"),
    "nested": (lambda a: torch.nested.nested_tensor([tensor(a).reshape(-1)] * 2), "dense"),
    "conjugate_bit": (lambda a: tensor(a).to(torch.complex64).conj(), "complex64"),
    "negative_bit": (lambda a: tensor(a)._neg_view(), "negated"),
    "needs_a_gradient": (lambda a: tensor(a).float().requires_grad_(), "gradient"),
    "zeros_without_memory": (lambda a: torch._efficientzerotensor(a.shape, dtype=tensor(a).dtype), "memory of its own"),
    "freed_storage": (freed, "memory of its own"),
}

# Another call, which may be a valid one.
OTHERS = {
    "none": lambda a: None,
    "no_dimensions": lambda a: np.array(a.flat[0] if a.size else 0, a.dtype),
    "one_more_dimension": lambda a: a[None],
    "one_less_dimension": lambda a: a[..., 0] if a.ndim else a,
    "64_dimensions": lambda a: a.reshape(a.shape + (1,) * (64 - a.ndim)),
    "70_dimensions": lambda a: tensor(a)[(None,) * (70 - a.ndim)],
    "empty": lambda a: a[:0] if a.ndim else a,
    "shorter": lambda a: a[..., 1:] if a.ndim else a,
    "packed": lambda a: dk.pack(a if a.dtype.name not in ("bool", "int64") else a.astype(np.int32)),
    **{name: lambda a, name=name: a.astype(name) for name in ("float64", "float16", "int8", "int64", "bool")},
}

# For whatever is not an array.
VALUES = [
    *(None, True, 0, -1, 2, 1.5, 1j, Fraction(1, 2), Decimal(1), np.uint8(2), np.array(2), torch.tensor(2)),
    *(2**31 - 1, 2**31, 2**63 - 1, 2**64, -(2**31) + 1, 10**400, 1e300, 1e-300, np.inf, np.nan),
    *("", "text", b"auto", object(), int, {}, {1}, range(1, 3), [], [None], [[[1]]], [1, [2, 3, 4]], ("1", "1")),
    *((2, 2**31), (1e300, 0), np.ones((2, 2), int), np.array(["auto", "auto"]), torch.ones(2)),
]

_MOST = 2**31 - 1

# Options at their limits, which together leave a small result.
EXTREMES = [
    {"stride": _MOST, "padding": _MOST},
    {"stride": _MOST, "padding": "same"},
    {"stride": _MOST, "padding": _MOST, "dilation": _MOST},
    {"stride": _MOST, "padding": _MOST, "padding_mode": "replicate"},
    {"dilation": 2**30, "padding": 2**30},
    {"dilation": _MOST, "padding": "same", "stride": 1},
    {"window": _MOST, "padding": "same", "stride": 1},
    {"size": _MOST},
]


def lookalikes(value):
    """Values that equal it and hash alike, in other types."""
    if isinstance(value, tuple | list):
        return [tuple(each) for each in zip(*map(lookalikes, value))]
    if isinstance(value, int | float):
        flag = value if value not in (0, 1) else int(value) if isinstance(value, bool) else bool(value)
        return [float(value), complex(value), Fraction(value), flag]
    return [value] * 4
