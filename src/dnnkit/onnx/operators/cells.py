"""Recurrent cells with a clip, coupled gates or activations of their own, as a few kernels for each step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.core.forking import cached_property
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import wide
from dnnkit.onnx.operators.products import multiply
from dnnkit.onnx.values import activate, combine

USUAL_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}

# Our name for each, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    **{name: (name, ()) for name in ("relu", "tanh", "sigmoid", "softplus", "softsign")},
    **{"affine": ("linear", (1, 0)), "scaledtanh": ("scaledtanh", (1, 1)), "hardsigmoid": ("hardsigmoid", (0.2, 0.5))},
    **{"leakyrelu": ("leaky_relu", (0.01,)), "elu": ("elu", (1,)), "thresholdedrelu": ("thresholdedrelu", (1,))},
}

Function = Callable[[Value], Value]


@dataclass
class Weights:
    """Of one direction, with the gates in the order of `dk.rnn`."""

    pack: Callable[[np.ndarray], Any]
    w_ih: Value
    w_hh: Value
    b_ih: Value
    b_hh: Value
    peepholes: Value

    @cached_property
    def packed(self) -> list[Value]:
        return [self.pack(each) if isinstance(each, np.ndarray) else each for each in (self.w_ih, self.w_hh)]


def activations_of(b: Builder, names: list[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Function]:
    """Each takes the next alpha and beta only if it has one."""
    supplies, found = (iter(alphas), iter(betas)), list[Function]()
    for name in names:
        ours, defaults = _ACTIVATIONS[checks.one_of("each of activations", name, _ACTIVATIONS)]
        found.append(functools.partial(_activated, b, ours, [next(*each) for each in zip(supplies, defaults)]))
    return found


def _activated(b: Builder, name: str, parameters: list[float], x: Value) -> Value:
    if name == "softsign":
        return combine(b, "divide", x, combine(b, "add", activate(b, x, Activation("abs")), 1))
    if name == "thresholdedrelu":  # Two huge factors take the least excess to 1.
        excess = combine(b, "subtract", x, parameters[0], Activation("relu"))
        for _ in range(2):
            excess = activate(b, excess, Activation("hardsigmoid", float(np.finfo(wide(x.dtype)).max), 0))
        return combine(b, "multiply", x, excess)
    return activate(
        b, x, Activation("tanh", *parameters[::-1]) if name == "scaledtanh" else Activation(name, *parameters)
    )


@dataclass
class Cell:
    b: Builder
    kind: str
    weights: Weights
    functions: Sequence[Function]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def run(self, x: Value, states: list[Value], lengths: np.ndarray | None, *, reverse: bool) -> list[Value]:
        """The sequence, and the last states."""
        b, (steps, batch, _), hidden = self.b, x.shape, states[0].shape[1]
        projected = multiply(b, x, self.weights.w_ih.transpose((1, 0)), self.weights.b_ih)
        zeros, outputs = values.broadcast(b, np.zeros((), x.dtype), (batch, hidden)), {}
        advance = getattr(self, f"_{self.kind.lower()}")
        for step in range(steps)[:: -1 if reverse else 1]:
            new = advance(values.take(b, projected, np.array(step), 0), *states)
            exists = np.full(batch, True) if lengths is None else lengths > step
            outputs[step] = values.reshape(b, self._chosen(exists, new[0], zeros), (1, batch, hidden))
            states = [self._chosen(exists, *pair) for pair in zip(new, states)]
        empty = np.zeros((0, batch, hidden), x.dtype)
        return [values.concatenate(b, [empty, *(outputs[step] for step in range(steps))], 0), *states]

    def _chosen(self, rows: np.ndarray, new: Value, old: Value) -> Value:
        if rows.all():
            return new
        return values.take(
            self.b, values.concatenate(self.b, [old, new], 0), np.arange(len(rows)) + len(rows) * rows, 0
        )

    def _rnn(self, projected: Value, h: Value) -> list[Value]:
        return [self._gate(0, projected, self._recurrence(h, 0, 1))]

    def _gru(self, projected: Value, h: Value) -> list[Value]:
        (r, z, n), (from_r, from_z) = self._parts(projected, 3), self._parts(self._recurrence(h, 0, 2), 2)
        r, z = self._gate(0, r, from_r), self._gate(0, z, from_z)
        if self.linear_before_reset:
            n = self._gate(1, n, self._times(r, self._recurrence(h, 2, 3)))
        else:
            n = self._gate(1, n, self._recurrence(self._times(r, h), 2, 3))
        return [combine(self.b, "add", self._times(self._rest_of(z), n), self._times(z, h))]

    def _lstm(self, projected: Value, h: Value, c: Value) -> list[Value]:
        i, f, g, o = self._parts(combine(self.b, "add", projected, self._recurrence(h, 0, 4)), 4)
        i = self._gate(0, i, self._peeped(0, c))
        f = self._rest_of(i) if self.input_forget else self._gate(0, f, self._peeped(1, c))
        c = combine(self.b, "add", self._times(f, c), self._times(i, self._gate(1, g, None)))
        return [self._times(self._gate(0, o, self._peeped(2, c)), self.functions[2](c)), c]

    def _recurrence(self, h: Value, first_gate: int, last_gate: int) -> Value:
        rows = 0, first_gate * h.shape[1], last_gate * h.shape[1]
        bias = None if self.weights.b_hh is None else values.cut(self.weights.b_hh, *rows)
        return multiply(self.b, h, values.cut(self.weights.w_hh, *rows).transpose((1, 0)), bias)

    def _peeped(self, gate: int, c: Value) -> Value:
        return None if self.weights.peepholes is None else self._times(c, self._parts(self.weights.peepholes, 3)[gate])

    def _gate(self, function: int, x: Value, more: Value) -> Value:
        clip = None if self.clip is None else Activation("clip", -self.clip, self.clip)
        return self.functions[function](
            activate(self.b, x, clip) if more is None else combine(self.b, "add", x, more, clip)
        )

    def _times(self, x: Value, y: Value) -> Value:
        return combine(self.b, "multiply", x, y)

    def _rest_of(self, gate: Value) -> Value:
        return activate(self.b, gate, Activation("linear", -1, 1))

    @staticmethod
    def _parts(x: Value, count: int) -> list[Value]:
        size = x.shape[-1] // count
        return [values.cut(x, x.ndim - 1, part * size, (part + 1) * size) for part in range(count)]
