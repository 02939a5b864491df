"""Merging the statistics of a batch that is spread over processes."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from dnnkit.core import checks, foreign
from dnnkit.core.arrays import describe, is_tensor
from dnnkit.core.dtypes import DTYPES, FLOAT64, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import check_type
from dnnkit.ops.batch_norm.results import Statistics


def merge_statistics(parts: Iterable[tuple[Any, Any, int]]) -> Statistics:
    """The (mean, variance, count) of a whole batch, from those that `dk.batch_norm_statistics` gave for its parts.

    The parts are merged in their order, in float64, so processes that list them alike get the same bits.
    """
    given = list(parts) if isinstance(parts, Iterable) and not hasattr(parts, "shape") else []
    if not given or not all(isinstance(part, tuple | list) and len(part) == 3 for part in given):
        raise InvalidArgument("parts must be one or more tuples (mean, variance, count)")
    like = foreign.adopt("the mean of parts[0]", given[0][0])
    first = describe("the mean of parts[0]", like)

    def checked(name: str, array: Any) -> Any:
        array = foreign.adopt(name, array)
        spec = describe(name, array)
        check_type(name, spec, DTYPES.values())
        if (spec.shape, spec.device, is_tensor(array), spec.packed) != (
            first.shape,
            first.device,
            is_tensor(like),
            False,
        ):
            raise InvalidArgument(
                f"{name} is a {type(array).__name__} of shape {spec.shape} on {spec.device},"
                f" but the first mean is a {type(like).__name__} of shape {first.shape} on {first.device}"
            )
        return _as(array, FLOAT64)

    every = [
        (
            checked(f"the mean of parts[{index}]", mean),
            checked(f"the variance of parts[{index}]", variance),
            checks.integer(f"the count of parts[{index}]", count, 0, 2**62),
        )
        for index, (mean, variance, count) in enumerate(given)
    ]
    total, filled = sum(count for *_, count in every), [part for part in every if part[2]]
    mean = variance = (sys.modules["torch"] if is_tensor(like) else np).zeros_like(every[0][0])
    if filled:
        with np.errstate(all="ignore"):
            mean = filled[0][0] + sum((own - filled[0][0]) * (count / total) for own, _, count in filled)
            variance = sum((spread + (own - mean) ** 2) * (count / total) for own, spread, count in filled)
    mean, variance = (_as(each, first.dtype.accumulator) for each in (mean, variance))
    foreign.finish_with([array for part in given for array in part[:2]], mean)
    return Statistics(foreign.hand_back(mean, given[0][0]), foreign.hand_back(variance, given[0][0]), total)


def _as(array: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return array.to(dtype.torch, copy=True) if is_tensor(array) else np.array(array, dtype.numpy)
