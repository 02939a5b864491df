"""A primitive whose number of arrays grows with the layers of the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.dispatch.composite import Composite
from dnnkit.ops.rnn import sampling
from dnnkit.ops.rnn.parsing import Network, weight_keys
from dnnkit.ops.rnn.problem import Weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Stacked(Composite):
    """`flatten` also gives "stack": the `Weights` of one pass after another, which a kernel finds just before `out`."""

    forward: "Stacked | None" = None  # for the backward primitive

    def sort(self, flat: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        (*fixed, out), options, values = super().sort(flat)
        return (*fixed, *flat["stack"], out), options, values

    def names(self, arrays: Sequence[Any]) -> list[str]:
        return self.names_for((len(arrays) - len(self.arrays)) // len(Weights._fields))

    def names_for(self, passes: int) -> list[str]:
        return [*self.arrays[:-1], *(key for number in range(passes) for key in weight_keys(number)), "out"]

    def temper(self, problem: Any, name: str, values: np.ndarray, random: np.random.Generator) -> None:
        sampling.temper(problem, name, values)

    def complete(self, problem: Any, arrays: list[Any], values: tuple[Any, ...]) -> None:
        """The reserve must be what the forward kernels make of the other arrays."""
        if self.forward:
            earlier = problem.forward
            options = (getattr(earlier, name) for name in Network._fields)
            network = Network._make(options)._replace(passes=len(earlier.passes))
            outcome = self.forward.call((*arrays[earlier.x.slot : problem.dx.slot], None), (network, "auto"), values)
            arrays[self.arrays.index("reserve")] = outcome.results["reserve"]
