"""What the primitives share that take arrays of every type, integers and booleans among them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dnnkit.core.command_lines import array_line
from dnnkit.core.dtypes import ARRAY_DTYPES, FLOAT16, FLOAT32, INT32, INT64, UINT8, DType, as_dtype
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.recipe import Flag

EVERY_TYPE = tuple(ARRAY_DTYPES.values())

X_DTYPE = Flag("x_dtype", "name", None, "An integer type, in place of --dtype.")


def carrier(dtype: DType) -> DType:
    """One type for each size, so that kernels which only move elements are compiled once for it."""
    return {1: UINT8, 2: FLOAT16, 4: INT32, 8: INT64}[dtype.size]


def with_type(x: ArraySpec, dtype: DType) -> ArraySpec:
    """The same layout, in elements of another type."""
    return replace(x, strides=tuple(step * dtype.size for step in x.steps), dtype=dtype)


def typed_by_flag(x: ArraySpec, flag: str, name: Any) -> ArraySpec:
    return x if name is None else with_type(x, as_dtype(flag, name, EVERY_TYPE))


def typed_line(name: str, x: ArraySpec, words: Iterable[str]) -> str:
    """`array_line`, with X_DTYPE where that is needed."""
    if x.dtype.is_integer:
        return array_line(name, with_type(x, FLOAT32), [*words, f"--x-dtype {x.dtype}"])
    return array_line(name, x, words)
