"""What a call of a recurrent network computes, without its data. `reference.py` has the formulas.

T is the steps, N the batch, H the hidden size, D the directions, and G the gates, in PyTorch's order: i f g o, or r z
n. A *pass* is one direction of one layer. Its number, D * layer + direction, indexes the states and the weights.

An algorithm's `candidates` gets an `RnnProblem` or an `RnnBackwardProblem`, and builds an `OpenKernel`. That is bound
to `Numbers`, on every call if the seed or the lengths are new, and then gets the call's arrays and their addresses.
Each array is an `Operand` here: its `slot` in those two lists, and its `spec`, with any strides. Sequences are
described as T, N, features even under `batch_first`. Only `w_ih` and `w_hh` may be packed: their address is then 0, and
the array in their slot is a `Packed`. An operand that is None counts as zeros, or is not wanted. T and N may be 0; H
and C may not.

Forward reads x, h0, c0 and the weights, and writes all of:

    y        T, N, D * H, forward direction first; 0 from a sequence's length on, where x may hold anything
    h, c     passes, N, H: the states after the last real step, which for a length of 0 are h0 and c0
    reserve  in training: bytes for the backward kernels of the same device

Backward reads dy, dh, dc, the reserve, and any input of `forward`, whose slots are then those of the backward call. It
does not get y, and it leaves the reserve as it is, so it can run again. It writes all of:

    dx        like x; 0 from a sequence's length on, where dy may hold anything
    dh0, dc0  like h and c, even if there was no h0 or c0
    dweights  for each pass, a contiguous gradient for each weight that it has

The layout of the reserve is the device's own: `ops/rnn/<device>/reserve.py` has `reserve_bytes(problem)`. It may not
depend on the algorithm or on the settings, which can differ between the two calls.

Everything has the type of x, but the states and their gradients: these have `state_dtype`, which may be float32 beside
a 16-bit x. Within a call c, and a GRU's h, stay in the accumulator's type. The factors of a product may be rounded to
x's.

If `drops`, the output of each layer but the last goes through `dk.dropout` as an array T, N, D * H, with the call's
seed and `offset=dropout_offset(layer)`. The states h are from before it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core import checks
from dnnkit.core.command_lines import changed, listed
from dnnkit.core.dtypes import FLOAT32, UINT8, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import cached_property, import_module
from dnnkit.core.parameters import snapshot
from dnnkit.core.spec import ArraySpec

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}


class Operand(NamedTuple):
    name: str  # for errors, and among the results
    slot: int
    spec: ArraySpec


class Weights(NamedTuple):
    """Those of one pass, or their gradients."""

    w_ih: Operand | None  # G * H, inputs; None in the first layer under skip_input, where x is added to every gate
    w_hh: Operand  # G * H, H
    b_ih: Operand | None  # G * H
    b_hh: Operand | None
    peepholes: Operand | None  # described as 3, H, for the gates i f o


class Numbers(NamedTuple):
    """The checked parameters of a call."""

    lengths: np.ndarray | None  # N of int64 on the host, in any order; None unless the problem is `ragged`
    dropout: float
    seed: int


@dataclass(frozen=True, kw_only=True, eq=False)
class RnnProblem:
    cell: str
    directions: int
    batch_first: bool
    skip_input: bool
    linear_before_reset: bool  # True for every cell but ONNX's default GRU
    ragged: bool  # whether there are lengths
    drops: bool
    training: bool
    state_dtype: DType
    x: Operand
    h0: Operand | None
    c0: Operand | None
    passes: tuple[Weights, ...]
    y: Operand  # its slot, and those of the other results, mean nothing in a backward call

    @property
    def dtype(self) -> DType:
        return self.x.spec.dtype

    @property
    def steps(self) -> int:
        return self.x.spec.shape[0]

    @property
    def batch(self) -> int:
        return self.x.spec.shape[1]

    @property
    def hidden(self) -> int:
        return self.passes[0].w_hh.spec.shape[1]

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def layers(self) -> int:
        return len(self.passes) // self.directions

    def inputs(self, layer: int) -> int:
        """The features that the layer reads."""
        return self.directions * self.hidden if layer else self.x.spec.shape[2]

    def dropout_offset(self, layer: int) -> int:
        return layer * self.y.spec.size

    @cached_property
    def state(self) -> ArraySpec:
        """Of the states and of their gradients, as results."""
        shape = len(self.passes), self.batch, self.hidden
        return ArraySpec.dense(shape, (0, 1, 2), self.state_dtype, self.x.spec.device)

    @property
    def h(self) -> Operand:
        return Operand("h", self.y.slot + 1, self.state)

    @property
    def c(self) -> Operand | None:
        return Operand("c", self.y.slot + 2, self.state) if self.cell == "lstm" else None

    @cached_property
    def reserve(self) -> Operand | None:
        if not self.training:
            return None
        device = self.x.spec.device
        size = import_module(f"dnnkit.ops.rnn.{device.kind}.reserve").reserve_bytes(self)
        return Operand("reserve", (self.c or self.h).slot + 1, ArraySpec.dense((size,), (0,), UINT8, device))

    @property
    def out(self) -> ArraySpec:
        return time_first(self.y.spec, self.batch_first)

    @property
    def results(self) -> dict[str, ArraySpec]:
        return {each.name: each.spec for each in (self.h, self.c, self.reserve) if each}

    @property
    def operations(self) -> int:
        """Of the matrix products, were every sequence of full length."""
        matrices = sum(each.spec.size for weights in self.passes for each in weights[:2] if each)
        return 2 * self.steps * self.batch * matrices

    @property
    def bytes_moved(self) -> int:
        weights = (each for weights in self.passes for each in weights)
        return sum(each.spec.nbytes for each in (self.x, self.h0, self.c0, *weights, self.y, self.h, self.c) if each)

    def parameters(self, *, lengths: Any, dropout: Any, seed: Any) -> Numbers:
        dropout = checks.between("dropout", dropout, 0, 1)
        seed = 0 if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
        return Numbers(None if lengths is None else self._checked_lengths(lengths), dropout, seed)

    def _checked_lengths(self, given: Any) -> np.ndarray:
        lengths = np.asarray(snapshot(given))
        if lengths.dtype.kind not in "iu" and lengths.size:
            raise InvalidArgument(f"lengths must be integers, got {given!r}")
        if lengths.shape != (self.batch,):
            raise InvalidArgument(f"lengths must be one for each of {self.batch} sequences, got shape {lengths.shape}")
        if (wrong := np.flatnonzero((lengths < 0) | (lengths > self.steps))).size:
            raise InvalidArgument(
                f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, and must be from 0 to the {self.steps} steps of x"
            )
        return lengths.astype(np.int64)

    def command_line(self) -> str:
        return " ".join(["rnn", *self.flags(), *["--training"] * self.training])

    def flags(self) -> list[str]:
        """The lengths, and the share that drops out, are not part of a problem."""
        first = self.passes[0]
        flags = [
            ("cell", self.cell, None),
            ("input", listed(self.x.spec.shape), None),
            ("hidden", self.hidden, None),
            ("layers", self.layers, 1),
            ("biases", sum(each is not None for each in (first.b_ih, first.b_hh)), 2),
            ("dtype", self.dtype, FLOAT32),
            ("device", str(self.x.spec.device), "cpu"),
        ]
        switches = {
            "bidirectional": self.directions == 2,
            "batch-first": self.batch_first,
            "skip-input": self.skip_input,
            "peepholes": first.peepholes is not None,
            "reset-first": not self.linear_before_reset,
            "states": bool(self.h0 or self.c0),
            "ragged": self.ragged,
            "drops": self.drops,
        }
        return [*changed(flags), *(f"--{switch}" for switch, is_on in switches.items() if is_on)]


@dataclass(frozen=True, kw_only=True, eq=False)
class RnnBackwardProblem:
    forward: RnnProblem
    dy: Operand
    dh: Operand | None
    dc: Operand | None
    reserve: Operand | None  # None only for algorithm="reference", which computes the forward pass again
    dx: Operand
    dh0: Operand
    dc0: Operand | None
    dweights: tuple[Weights, ...]

    @property
    def out(self) -> ArraySpec:
        return time_first(self.dx.spec, self.forward.batch_first)

    @property
    def results(self) -> dict[str, ArraySpec]:
        gradients = (each for weights in self.dweights for each in weights)
        return {each.name: each.spec for each in (self.dh0, self.dc0, *gradients) if each}

    @property
    def operations(self) -> int:
        return 2 * self.forward.operations

    @property
    def bytes_moved(self) -> int:
        return 2 * self.forward.bytes_moved

    def parameters(self, **values: Any) -> Numbers:
        return self.forward.parameters(**values)

    def command_line(self) -> str:
        return " ".join(["rnn_backward", *self.forward.flags()])


def time_first(spec: ArraySpec, batch_first: bool) -> ArraySpec:
    """From the caller's order of a sequence's dimensions to T, N, features, or back."""
    if not batch_first:
        return spec
    (a, b, features), (along_a, along_b, along_features) = spec.shape, spec.strides
    return ArraySpec((b, a, features), (along_b, along_a, along_features), spec.dtype, spec.device, spec.aligned)
