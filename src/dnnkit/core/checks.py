"""Checks of plain options, with errors in the caller's terms."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from dnnkit.core.errors import InvalidArgument

LARGEST_OPTION = 2**31 - 1


def is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(name: str, value: Any, least: int, most: int = LARGEST_OPTION) -> int:
    if not is_integer(value):
        raise InvalidArgument(f"{name} must be an integer, got {value!r}")
    if not least <= (number := int(value)) <= most:
        bound = f"least {least}" if number < least else f"most {most}"
        # Python refuses to print thousands of digits.
        got = number if number.bit_length() <= 128 else f"a number of {number.bit_length()} bits"
        raise InvalidArgument(f"{name} must be at {bound}, got {got}")
    return number


def shape(name: str, value: Any, most: int) -> tuple[int, ...]:
    if not is_sequence(value):
        raise InvalidArgument(f"{name} must be a sequence of integers, got {value!r}")
    return tuple(integer(f"each size in {name}", size, 0, most) for size in value)


def real(name: str, value: Any) -> float:
    """Any number but NaN."""
    # A tuple, since torch.compile cannot trace a union of NumPy's types, and an Activation may be built under it.
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or value != value:
        raise InvalidArgument(f"{name} must be a number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise InvalidArgument(f"{name} is too large for a float") from None


def between(name: str, value: Any, least: float, most: float) -> float:
    if not least <= (number := real(name, value)) <= most:
        raise InvalidArgument(f"{name} must be from {least:g} to {most:g}, got {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value
