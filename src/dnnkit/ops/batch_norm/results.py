"""The results of batch norm that have several parts."""

from typing import Any, NamedTuple

from dnnkit.ops.batch_norm.saved import BatchNormSaved


class Normalized(NamedTuple):
    y: Any
    saved: BatchNormSaved


class Gradients(NamedTuple):
    dx: Any
    dscale: Any
    dshift: Any
    dresidual: Any


class Statistics(NamedTuple):
    mean: Any
    variance: Any
    count: int  # type: ignore[assignment]  # which hides tuple.count


class Sums(NamedTuple):
    dscale: Any
    dshift: Any
