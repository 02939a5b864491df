"""Where the arrays of a profiled call depart from its workload: in layout, in type, in place, or in their values."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dnnkit.core import checks
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data

IN_PLACE = "out"
FILLED = ("x", "w", "dy", "columns", "scale", "shift")  # and not such arrays as indices, or a variance


@dataclass(frozen=True)
class Arrangement:
    changes: tuple[tuple[str, str], ...] = ()  # an array's name, and a layout, a type or IN_PLACE
    fill: tuple[int, int] | None = None  # the lowest and the highest integer to draw

    @property
    def in_place(self) -> str | None:
        """The input that is also `out`."""
        return next((name for name, change in self.changes if change == IN_PLACE), None)

    @property
    def flags(self) -> list[str]:
        arrays = [f"--arrays {','.join(map('='.join, self.changes))}"] if self.changes else []
        return arrays + (["--fill={}:{}".format(*self.fill)] if self.fill else [])

    def specs(self, usual: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
        specs = dict(usual)
        for name, change in self.changes:
            spec = specs[checks.one_of("each name in --arrays", name, specs)]
            specs[name] = spec if change == IN_PLACE else changed(spec, change)
        if alias := self.in_place:
            if alias == "out" or (specs[alias].shape, specs[alias].dtype) != (specs["out"].shape, specs["out"].dtype):
                raise InvalidArgument(f"to run in place, {alias} must be an input with the result's shape and type")
            specs["out"] = specs[alias]
        return specs

    def values(
        self, drawn: Mapping[str, np.ndarray], specs: Mapping[str, ArraySpec], random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        values = dict(drawn)
        for name in FILLED if self.fill else ():
            if name in values:
                values[name] = data.codes(specs[name], random, self._fill_of(specs[name]))
        for name in values.keys() & dict(self.changes).keys():
            values[name], old = data.empty(specs[name]), values[name]
            values[name][...] = old
        return values

    def _fill_of(self, spec: ArraySpec) -> tuple[int, int] | None:
        if self.fill and spec.dtype.is_integer and not all(np.clip(self.fill, *spec.dtype.limits) == self.fill):
            raise InvalidArgument("--fill {}:{} does not fit an array of type {}".format(*self.fill, spec.dtype))
        return self.fill


USUAL = Arrangement()


def changed(spec: ArraySpec, change: str) -> ArraySpec:
    """`change` is a type, a layout's name, the dimensions as letters from the outermost (acdb), or strides (48x1x6)."""
    shape, letters = spec.shape, string.ascii_lowercase[: len(spec.shape)]
    if change in DTYPES:
        found = ArraySpec.dense(shape, spec.order, DTYPES[change])
    elif change in data.LAYOUTS:
        found = data.laid_out(shape, change, spec.dtype, spec.device)
    elif sorted(change) == list(letters):
        found = ArraySpec.dense(shape, tuple(map(letters.index, change)), spec.dtype)
    elif re.fullmatch(r"\d{1,15}(x\d{1,15})*", change) and change.count("x") + 1 == len(shape):
        found = _strided(spec, [int(step) for step in change.split("x")])
    else:
        raise InvalidArgument(
            f"an array of shape {shape} takes a floating type, {', '.join(data.LAYOUTS)}, the letters {letters} in any"
            f" order, {len(shape)} strides joined by x, or {IN_PLACE}; got {change!r}"
        )
    return replace(spec, strides=found.strides, dtype=found.dtype)


def _strided(spec: ArraySpec, steps: list[int]) -> ArraySpec:
    reach = 1
    for step, size in sorted(zip(steps, spec.shape)):
        if size > 1 and step < reach:
            raise InvalidArgument(f"the strides {tuple(steps)} make elements of shape {spec.shape} overlap")
        reach += (size - 1) * step
    return replace(spec, strides=tuple(step * spec.dtype.size * (size > 1) for step, size in zip(steps, spec.shape)))
