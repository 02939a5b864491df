"""Numbers that reach a kernel at run time, such as scales: one, or a short array of them from any library."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dnnkit.core import foreign
from dnnkit.core.arrays import addresses, is_tensor
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.errors import InvalidArgument

_PLAIN = (float, int, type(None))


def _on_host(value: Any) -> np.ndarray:
    """An array on a GPU is waited for and copied. What is no array of numbers becomes one of objects."""
    try:
        if is_tensor(value) and value.is_cpu and addresses([value]):
            return value.numpy()  # which serves most tensors, at a third of the cost
    except (TypeError, RuntimeError, InvalidArgument):
        pass
    try:
        return foreign.to_host("a parameter", value)
    except InvalidArgument:
        return np.empty((), object)


def snapshot(value: Any) -> Any:
    return value if type(value) in _PLAIN or isinstance(value, np.generic) else _on_host(value).copy()


def fingerprints(values: Sequence[Any]) -> Hashable:
    """Equal only for values that are equal now, whatever was done to their arrays since."""
    found: list[Any] = []
    for value in values:
        if (kind := type(value)) in _PLAIN:
            found += kind, (repr(value) if kind is float and not value else value)  # 0.0 equals -0.0
        else:
            array = value if kind is np.ndarray else _on_host(value)
            # The bytes of an object, such as a Fraction, are its address, where another may lie by the next call.
            found += kind, array.dtype, array.shape, (object() if array.dtype.hasobject else array.tobytes())
    return tuple(found)


def _numbers(name: str, value: Any, kinds: str, wanted: str, lengths: dict[int, str]) -> np.ndarray:
    array = foreign.to_host(name, value)
    if array.dtype.kind not in kinds and not ("f" in kinds and array.dtype.name == "bfloat16"):
        raise InvalidArgument(f"{name} must be {wanted}, got {value!r}")
    if array.size != 1 and (array.ndim != 1 or array.size not in lengths):
        choices = "".join(f", or one for each of {length} {what}" for length, what in lengths.items() if length != 1)
        raise InvalidArgument(f"{name} must be one value{choices}; got shape {array.shape}")
    return array.reshape(-1)


def scales(name: str, value: Any, lengths: dict[int, str] | None = None, dtype: DType = FLOAT32) -> np.ndarray:
    """As a vector of that type. `lengths` are those allowed beside 1, each with what it counts."""
    if type(value) is float and 1e-37 < value < 1e38:  # the usual scale, which may be new on every call
        return np.array([value], dtype.numpy)
    given = _numbers(name, value, "fiu", "a positive number", lengths or {})
    with np.errstate(over="ignore"):
        rounded = given.astype(dtype.numpy)
    if not (good := (rounded >= np.finfo(rounded.dtype).tiny) & (rounded < np.inf)).all():
        raise InvalidArgument(f"{name} must be positive and finite in {dtype}, got {given[~good][0]}")
    return rounded


def zero_points(name: str, value: Any, dtype: DType, lengths: dict[int, str] | None = None) -> np.ndarray:
    """As a vector of int32. That of a floating type is 0."""
    lowest, highest = dtype.limits if dtype.is_integer else (0, 0)
    if type(value) is int and lowest <= value <= highest:
        return np.array([value], np.int32)
    given = _numbers(name, value, "iu", "an integer", lengths or {})
    if not (good := (given >= lowest) & (given <= highest)).all():
        raise InvalidArgument(f"{name} must be from {lowest} to {highest} for {dtype}, got {given[~good][0]}")
    return given.astype(np.int32)


def element(name: str, value: Any, dtype: DType) -> np.ndarray:
    """One value of that type, as an array without dimensions. Floats are rounded, but never to an infinity."""
    given = _numbers(name, value, "fiu", "a number", {}).astype(np.float64).reshape(())
    if dtype.is_integer:
        lowest, highest = dtype.limits
        if not lowest <= given <= highest or given % 1:
            raise InvalidArgument(f"{name} must be an integer from {lowest} to {highest} for {dtype}, got {value!r}")
    with np.errstate(over="ignore"):
        rounded = given.astype(dtype.numpy)
    if np.isfinite(given) and not np.isfinite(rounded):
        raise InvalidArgument(f"{name} is too large for {dtype}, got {value!r}")
    return rounded
