"""Recurrent networks in plain NumPy and float64: layers, directions, lengths and dropout. `cells.py` has one step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.ops.dropout.api import dropout
from dnnkit.ops.rnn import cells
from dnnkit.ops.rnn.cells import Array, PassWeights
from dnnkit.ops.rnn.problem import Numbers, Operand, RnnBackwardProblem, RnnProblem


def forward(problem: RnnProblem, arrays: Sequence[Any], numbers: Numbers, some: Any = slice(None)) -> dict[int, Array]:
    """The values to write, by their slots. `some` picks sequences of the batch."""
    with np.errstate(all="ignore"):
        run = _Run(problem, arrays, numbers, some, remembers=False)
    written = {problem.y: _in_callers_order(problem, run.y), problem.h: run.h, problem.c: run.c}
    return {operand.slot: values for operand, values in written.items() if operand}


def backward(problem: RnnBackwardProblem, arrays: Sequence[Any], numbers: Numbers) -> dict[int, Array]:
    network = problem.forward
    dy = _in_callers_order(network, _values(arrays, problem.dy))
    dh, dc = (_values(arrays, each, network.state.shape) for each in (problem.dh, problem.dc))
    with np.errstate(all="ignore"):
        dx, dweights = _Run(network, arrays, numbers, slice(None), remembers=True).backward(dy, dh, dc)
    written = {problem.dx: _in_callers_order(network, dx), problem.dh0: dh, problem.dc0: dc}
    for operands, gradients in zip(problem.dweights, dweights):
        written |= dict(zip(operands, gradients))  # type: ignore[arg-type]
    return {operand.slot: values for operand, values in written.items() if operand}


class _Run:
    """The forward pass. If it `remembers` its steps, it can go back through them."""

    def __init__(
        self, problem: RnnProblem, arrays: Sequence[Any], numbers: Numbers, some: Any, *, remembers: bool
    ) -> None:
        self._problem, self._numbers, self._some = problem, numbers, some
        lengths = np.full(problem.batch, problem.steps) if numbers.lengths is None else numbers.lengths
        self._is_real = np.arange(problem.steps)[:, None] < lengths[some]
        self._weights = [_pass_weights(problem, number, arrays) for number in range(len(problem.passes))]
        self.h, self.c = (_values(arrays, each, problem.state.shape)[:, some] for each in (problem.h0, problem.c0))
        self._tapes: list[list[tuple[int, Array, cells.Undo]]] = [[] for _ in problem.passes]

        self.y = _in_callers_order(problem, _values(arrays, problem.x))[:, some]
        for layer in range(problem.layers):
            x = self._dropped(self.y, layer - 1)
            self.y = np.concatenate([self._pass(number, x, remembers) for number in self._passes(layer)], axis=2)

    def _passes(self, layer: int) -> range:
        return range(layer * self._problem.directions, (layer + 1) * self._problem.directions)

    def _dropped(self, y: Array, layer: int) -> Array:
        """Dropout on the output of that layer, which is also its own gradient."""
        problem, (_, p, seed) = self._problem, self._numbers
        if not problem.drops or layer < 0:
            return y
        whole = np.zeros(problem.y.spec.shape)
        whole[:, self._some] = y
        dropped = dropout(whole, p, seed=seed, offset=problem.dropout_offset(layer), algorithm="reference")
        return dropped.y[:, self._some]

    def _pass(self, number: int, x: Array, remembers: bool) -> Array:
        problem, w, h, c = self._problem, self._weights[number], self.h[number], self.c[number]
        y = np.zeros((*x.shape[:2], problem.hidden))
        for t in range(problem.steps)[:: -1 if number % problem.directions else 1]:
            rows = self._is_real[t]
            inputs = x[t, rows]
            projected = inputs @ w.w_ih.T if problem.passes[number].w_ih else np.tile(inputs, problem.gates)
            h[rows], c[rows], undo = cells.step(problem, w, projected + w.b_ih, h[rows], c[rows])
            y[t, rows] = h[rows]
            if remembers:
                self._tapes[number].append((t, inputs, undo))
        return y

    def backward(self, dy: Array, dh: Array, dc: Array) -> tuple[Array, list[PassWeights]]:
        """Gives dx and the weights' gradients, and turns `dh` and `dc` into those of the initial states."""
        problem = self._problem
        dweights = [PassWeights(*(each if each is None else np.zeros_like(each) for each in w)) for w in self._weights]  # type: ignore[arg-type]
        for layer in reversed(range(problem.layers)):
            dx = np.zeros((*dy.shape[:2], problem.inputs(layer)))
            for number, own_dy in zip(self._passes(layer), np.split(dy, problem.directions, axis=2)):
                w, dw = self._weights[number], dweights[number]
                for t, inputs, undo in reversed(self._tapes[number]):
                    rows = self._is_real[t]
                    gradient, dh[number, rows], dc[number, rows] = undo(
                        dh[number, rows] + own_dy[t, rows], dc[number, rows], dw
                    )
                    dw.b_ih[...] += gradient.sum(0)
                    if problem.passes[number].w_ih:
                        dw.w_ih[...] += gradient.T @ inputs
                        dx[t, rows] += gradient @ w.w_ih
                    else:
                        dx[t, rows] += sum(np.split(gradient, problem.gates, axis=1))
            dy = self._dropped(dx, layer - 1)
        return dy, dweights


def _pass_weights(problem: RnnProblem, number: int, arrays: Sequence[Any]) -> PassWeights:
    own, rows = problem.passes[number], problem.gates * problem.hidden
    peepholes = _values(arrays, own.peepholes).reshape(3, -1) if own.peepholes else None
    w_ih, w_hh, b_ih, b_hh = (_values(arrays, each, (rows,)) for each in own[:4])
    return PassWeights(w_ih, w_hh, b_ih, b_hh, peepholes)


def _values(arrays: Sequence[Any], operand: Operand | None, shape_if_absent: tuple[int, ...] = ()) -> Array:
    """A copy."""
    return np.zeros(shape_if_absent) if operand is None else arrays[operand.slot].astype(np.float64)


def _in_callers_order(problem: RnnProblem, sequence: Array) -> Array:
    """Or back."""
    return sequence.swapaxes(0, 1) if problem.batch_first else sequence
