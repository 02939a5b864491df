"""A primitive whose number of arrays grows with the layers of the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dnnkit.core import foreign
from dnnkit.core.arrays import describe
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.composite import Composite
from dnnkit.ops.rnn.parsing import weight_keys
from dnnkit.ops.rnn.problem import Weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Stacked(Composite):
    """`flatten` also gives "stack": the `Weights` of one pass after another, which a kernel finds just before `out`."""

    def sort(self, flat: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        (*fixed, out), options, values = super().sort(flat)
        return (*fixed, *flat["stack"], out), options, values

    def adopt(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(foreign.adopt, self._names(arrays), arrays))

    def describe(self, arrays: Sequence[Any]) -> dict[str, ArraySpec | None]:
        return {name: None if a is None else describe(name, a) for name, a in zip(self._names(arrays), arrays)}

    def _names(self, arrays: Sequence[Any]) -> list[str]:
        passes = (len(arrays) - len(self.arrays)) // len(Weights._fields)
        return [*self.arrays[:-1], *(key for number in range(passes) for key in weight_keys(number)), "out"]
