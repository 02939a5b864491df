"""A recurrent network, forward or backward, as a workload. Its arrays have the names that the dispatcher gives them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.command_lines import changed, listed, switched
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.dispatch.verify import Expectation
from dnnkit.ops.rnn import arguments, sampling
from dnnkit.ops.rnn.api import BACKWARD, RNN, rnn
from dnnkit.ops.rnn.parsing import weight_keys
from dnnkit.ops.rnn.problem import GATES, RnnProblem
from dnnkit.profiler.workload import Arrays, Workload, sketched

DROPOUT = 0.25  # of a network that drops
MOST_LAYERS = 1024
MOST_LENGTHS = 2**20  # since even a listed problem has them all


@dataclass(frozen=True)
class RnnWorkload(Workload):
    primitive = RNN

    cell: str
    input: tuple[int, ...]  # T, N, C, even if the arrays are batch first
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    biases: int = 2
    batch_first: bool = False
    skip_input: bool = False
    peepholes: bool = False
    reset_first: bool = False
    states: bool = False
    ragged: bool = False
    drops: bool = False
    dropout: float = DROPOUT  # if it drops
    batches: tuple[int, ...] = ()  # the sequences that reach each step, where the last figure repeats
    training: bool = False
    pack: bool = True
    dtype: DType = FLOAT32
    device: Device = CPU

    @cached_property
    def problem(self) -> Any:
        return self.network

    @cached_property
    def network(self) -> RnnProblem:
        """The forward problem."""
        specs, options = self._operands(RNN, self._inputs)
        problem: Any = RNN.problem(specs, options)
        return problem

    @property
    def batch(self) -> int:
        return self.input[1]

    @property
    def passes(self) -> range:
        return range(checks.integer("--layers", self.layers, 1, MOST_LAYERS) * (1 + self.bidirectional))

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return self._inputs | {"out": self.problem.out}

    @property
    def options(self) -> dict[str, Any]:
        return self._settings

    @property
    def lengths(self) -> np.ndarray | None:
        """Those that `batches` gives, or else from all of the steps down to about half, in no order."""
        steps, batch, _ = self.input
        if not self.ragged and not self.batches:
            return None
        checks.integer("a batch with lengths", batch, 0, MOST_LENGTHS)
        if not self.batches:
            spread = np.linspace(steps, (steps + 1) // 2, batch).round().astype(np.int64)
            return np.random.default_rng(0).permutation(spread)
        if list(self.batches) != sorted(self.batches, reverse=True) or self.batches[-1] < 0:
            raise InvalidArgument(
                f"the batch sizes of the steps must not grow or be negative, got {listed(self.batches)}"
            )
        reached = np.searchsorted(-np.array(self.batches), -np.arange(batch))
        return np.where(reached == len(self.batches), steps, np.minimum(reached, steps))

    @property
    def flags(self) -> list[str]:
        self.network.parameters(**self._numbers)
        numbers = changed([("dropout", self.dropout, DROPOUT), ("batches", listed(self.batches), "")])
        return numbers + switched([("pack", self.pack, not self.training)])

    @property
    def sketch(self) -> str:
        return f"{sketched(self.input)} to {self.hidden}" + f" x{len(self.passes)}" * (len(self.passes) > 1)

    def weights(self, arrays: Arrays) -> list[list[Any]]:
        """The five of each pass."""
        return [[arrays.get(key) for key in weight_keys(number)] for number in self.passes]

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        return self._nested(super().arguments(arrays)) | {"out": arrays["out"]}

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        return {name: each for name, each in zip("hc", returned[1:]) if each is not None}

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        values = {name: data.normal(spec, random) for name, spec in self.specs.items() if name != "out"}
        for name, each in values.items():
            sampling.temper(self.problem, name, each)
        return values

    def expect(self, values: Arrays) -> Expectation:
        arrays = [values.get(name) for name in self._operands(self.primitive, self._inputs)[0]]
        return self.primitive.expect(self.problem, arrays, self.network.parameters(**self._numbers), 1)

    @property
    def _numbers(self) -> dict[str, Any]:
        return {"lengths": self.lengths, "dropout": self.dropout * self.drops, "seed": 0}

    @property
    def _settings(self) -> dict[str, Any]:
        """All that `dk.rnn` takes beside its arrays."""
        names = "cell", "bidirectional", "batch_first", "skip_input", "training"
        return {name: getattr(self, name) for name in names} | {
            "linear_before_reset": not self.reset_first,
            **self._numbers,
        }

    @cached_property
    def _inputs(self) -> dict[str, ArraySpec]:
        (steps, batch, features), hidden = self.input, checks.integer("--hidden", self.hidden, 1)
        rows = GATES[checks.one_of("--cell", self.cell, GATES)] * hidden
        shapes: dict[str, Any] = {"x": (batch, steps, features) if self.batch_first else self.input}
        if self.states:
            shapes |= dict.fromkeys(("h0", "c0")[: 1 + (self.cell == "lstm")], (len(self.passes), batch, hidden))
        for number in self.passes:
            is_first = number <= self.bidirectional
            w_ih = (
                None if is_first and self.skip_input else (rows, features if is_first else hidden << self.bidirectional)
            )
            biases = [(rows,) if n < checks.integer("--biases", self.biases, 0, 2) else None for n in range(2)]
            shapes |= zip(weight_keys(number), [w_ih, (rows, hidden), *biases, (3, hidden) if self.peepholes else None])
        dense = {
            name: data.laid_out(shape, "contiguous", self.dtype, self.device) for name, shape in shapes.items() if shape
        }
        return {name: replace(spec, packed=self.pack and name.startswith("w_")) for name, spec in dense.items()}

    def _nested(self, arrays: Arrays) -> dict[str, Any]:
        """As `dk.rnn` takes them."""
        weights = self.weights(arrays)
        return {name: arrays.get(name) for name in ("x", "h0", "c0")} | {
            "weights": [own[:-1] for own in weights],
            "peepholes": [own[-1] for own in weights] if self.peepholes else None,
        }

    def _operands(self, primitive: Any, specs: dict[str, ArraySpec]) -> tuple[dict[str, ArraySpec | None], list[Any]]:
        """Every array that the primitive has, in order, and its options."""
        flat = arguments.flatten(self._nested(specs) | self._settings)
        return {name: specs.get(name) for name in primitive.names_for(len(self.passes))}, [flat["network"], "auto"]


@dataclass(frozen=True)
class RnnBackwardWorkload(RnnWorkload):
    primitive = BACKWARD

    training: bool = True
    pack: bool = False

    @cached_property
    def problem(self) -> Any:
        assert self.network.reserve
        specs = self._inputs | {"dy": self.network.out, "reserve": self.network.reserve.spec}
        return BACKWARD.problem(*self._operands(BACKWARD, specs))

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return super().specs | {"dy": self.network.out}

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        forward: dict[str, Any] = super().arguments(arrays) | self._settings | {"out": None}
        return {"dy": arrays["dy"], "saved": rnn(**forward).saved, "out": arrays["out"]}

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        peepholes = getattr(returned, "dpeepholes", None) or [None] * len(self.passes)
        found = [*returned[1:3], *(each for own, last in zip(returned[3], peepholes) for each in (*own, last))]
        wanted = [self.problem.dh0, self.problem.dc0, *(each for own in self.problem.dweights for each in own)]
        return {operand.name: each for operand, each in zip(wanted, found) if operand and each is not None}
