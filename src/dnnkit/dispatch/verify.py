"""Comparing a result with the reference, at every position or at samples of them."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dnnkit.core.arrays import to_numpy
from dnnkit.core.dtypes import FLOAT16, FLOAT32
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec

FEWEST_SAMPLES, MOST_SAMPLES = 512, 65_536

# At an effort of 1 the reference may spend this many operations, about a tenth of a second. A move counts as 100.
REFERENCE_BUDGET = 10**9
COST_OF_A_MOVE = 100


@dataclass(frozen=True)
class Verdict:
    error: float | None  # relative L2; None if that is not a number
    fault: str | None  # None for a right result


@dataclass(frozen=True)
class Expectation:
    index: tuple[Any, ...]  # into the result
    values: np.ndarray  # what `result[index]` should hold
    others: Mapping[str, "Expectation"] = field(default_factory=dict)  # for the call's other results
    tolerance: float | None = None  # of a float's relative error or an integer's steps, if not that of the type
    least_norm: float = 0  # what the error is relative to, if the values cancel to less

    def judge(self, result: Any, tolerance: float) -> Verdict:
        """Floats start as NaN, and all of `result` is searched for one, so a missed store shows wherever it is."""
        if not (result == result).all():
            return Verdict(None, "the result holds NaN, so some of it is wrong or was never written")
        found, expected = to_numpy(result[self.index]), self.values.astype(np.float64)
        difference = found.astype(np.float64) - expected
        # Below its normal range float16 has a fixed step, so even a correctly rounded result has no relative accuracy.
        underflow = float(np.finfo(np.float16).tiny) * math.sqrt(found.size) if found.dtype == np.float16 else 0
        scale = max(float(np.linalg.norm(expected)), self.least_norm, underflow)
        error = float(np.linalg.norm(difference) / (scale or 1))
        if not math.isfinite(error):
            return Verdict(None, "the result holds an infinity")
        if found.dtype.kind in "iub":
            steps = np.abs(difference)
            wrong = np.count_nonzero(steps > tolerance)
            return Verdict(
                error, f"{wrong} of {steps.size} values are off, by up to {steps.max():.0f}" if wrong else None
            )
        return Verdict(
            error, f"the error of {error:.1e} is over the limit of {tolerance:.1e}" if error > tolerance else None
        )


def tolerance_of(expectation: Expectation, result: ArraySpec, settings: Settings) -> float:
    if expectation.tolerance is not None:
        return expectation.tolerance
    rounds_to_tf32 = result.device.kind == "gpu" and result.dtype == FLOAT32 and settings.tf32
    return (FLOAT16 if rounds_to_tf32 else result.dtype).tolerance  # whose mantissas are the same


def affordable(cost: int, effort: float) -> int:
    """How many samples of that cost each."""
    return int(REFERENCE_BUDGET * effort) // max(cost, 1)


def sample_positions(extents: tuple[int, ...], affordable: int, effort: float = 1) -> np.ndarray:
    """Positions in a box, as [axis, position]: all of them if that is affordable, and otherwise about so many.

    Padding and partial tiles go wrong at the borders. So the samples hold every corner with its neighbours, and half
    of the rest lie on a face or an edge.
    """
    count = int(min(max(affordable, FEWEST_SAMPLES * effort), MOST_SAMPLES * effort))
    if math.prod(extents) <= count:
        return np.indices(extents).reshape(len(extents), -1)
    borders = [sorted({0, min(1, size - 1), max(size - 2, 0), size - 1}) for size in extents]
    corners = np.array(list(itertools.product(*borders))).T

    random, sizes = np.random.default_rng(0), np.array(extents)[:, None]
    scattered = random.integers(sizes, size=(len(extents), count))
    on_border = scattered[:, : count // 2]
    pinned = random.random(on_border.shape) < 1 / 2
    np.copyto(on_border, random.integers(2, size=on_border.shape) * (sizes - 1), where=pinned)
    return np.unique(np.hstack([corners, scattered]), axis=1)


def sample_indices(size: int, count: int) -> np.ndarray:
    """So many indices along one axis, or all of them: the first, the last, and random ones between."""
    if size <= max(count, 2):
        return np.arange(size)
    between = 1 + np.random.default_rng(0).choice(size - 2, max(count - 2, 0), replace=False)
    return np.array([0, *np.sort(between), size - 1])


def sample_slices(shape: tuple[int, ...], independent: Iterable[int], count: int) -> tuple[Any, ...]:
    """An index that leaves about so many elements of an array, by thinning only its `independent` dimensions."""
    kept, left = {}, math.prod(shape)
    for dimension in sorted(independent, key=lambda d: -shape[d]):
        if left > count:
            kept[dimension] = sample_indices(shape[dimension], max(shape[dimension] * count // left, 3))
            left = left // shape[dimension] * len(kept[dimension])
    if not kept:
        return (...,)
    return np.ix_(*(kept[d] if d in kept else np.arange(shape[d]) for d in range(max(kept) + 1)))


def expect_on_slices(
    reference: Callable[..., np.ndarray],
    problem: Any,
    arrays: Sequence[Any],
    independent: Iterable[int],
    cost: int,
    effort: float,
) -> Expectation:
    """For a reference that takes slices of all its arrays as it takes the whole. `cost` is that of one element."""
    largest = max((array.shape for array in arrays if array is not None), key=math.prod)
    index = sample_slices(largest, independent, affordable(cost, effort))
    return Expectation(index, reference(problem, *(None if array is None else array[index] for array in arrays)))
