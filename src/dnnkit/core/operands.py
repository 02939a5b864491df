"""Checks of the arrays of a primitive that has no weights."""

from collections.abc import Collection

from dnnkit.core.dtypes import DTYPES, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, check_size, check_type, required

Given = ArraySpec | None  # an array that the caller may have left out


def operand(name: str, spec: Given, dtypes: Collection[DType] = DTYPES.values()) -> ArraySpec:
    spec = required(name, spec)
    if spec.packed:
        raise InvalidArgument(f"{name} comes from dk.pack, which is for the weights of a layer")
    check_type(name, spec, dtypes)
    return spec


def companion(name: str, spec: Given, first_name: str, first: ArraySpec, dtypes: Collection[DType] = ()) -> ArraySpec:
    """An array with the shape of `first`, and by default its type."""
    spec = operand(name, spec, dtypes or [first.dtype])
    if spec.shape != first.shape:
        raise InvalidArgument(f"{name} must have the shape of {first_name}, {first.shape}; got {spec.shape}")
    return spec


def result(out: Given, like: ArraySpec, shape: tuple[int, ...] | None = None) -> ArraySpec:
    """The caller's `out`, or an array to allocate with the type and layout of `like`, and by default its shape."""
    shape = like.shape if shape is None else shape
    check_size("the result", shape)
    if out is None:
        return ArraySpec.dense(shape, like.order, like.dtype, like.device)
    if out.dtype != like.dtype:
        raise InvalidArgument(f"out has type {out.dtype}, but the result has type {like.dtype}")
    if out.shape != shape:
        raise InvalidArgument(f"out must have shape {shape}, got {out.shape}")
    return out
