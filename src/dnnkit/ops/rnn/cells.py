"""One step of each cell, in plain NumPy and float64.

A cell takes `projected`, which is x @ w_ih.T + b_ih, and the states. It gives the new states, and a function that takes
their gradients and gives those of `projected` and of the old states. That function adds to the weights' gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dnnkit.ops.rnn.problem import RnnProblem

Array = np.ndarray
Undo = Callable[[Array, Array, "PassWeights"], tuple[Array, Array, Array]]


class PassWeights(NamedTuple):
    """Zeros stand for absent biases and peepholes."""

    w_ih: Array
    w_hh: Array
    b_ih: Array
    b_hh: Array
    peepholes: Array | None


def step(problem: RnnProblem, w: PassWeights, projected: Array, h: Array, c: Array) -> tuple[Array, Array, Undo]:
    return {"lstm": _lstm, "gru": _gru}.get(problem.cell, _plain)(problem, w, projected, h, c)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _recur(w: PassWeights, h: Array, rows: slice = slice(None)) -> Array:
    return h @ w.w_hh[rows].T + w.b_hh[rows]


def _unrecur(w: PassWeights, dw: PassWeights, h: Array, gradient: Array, rows: slice = slice(None)) -> Array:
    dw.w_hh[rows] += gradient.T @ h
    dw.b_hh[rows] += gradient.sum(0)
    return gradient @ w.w_hh[rows]


def _plain(problem: RnnProblem, w: PassWeights, projected: Array, h: Array, c: Array) -> tuple[Array, Array, Undo]:
    total = projected + _recur(w, h)
    new_h = np.tanh(total) if problem.cell == "tanh" else np.maximum(total, 0)

    def undo(dh: Array, dc: Array, dw: PassWeights) -> tuple[Array, Array, Array]:
        dtotal = dh * (1 - new_h**2) if problem.cell == "tanh" else np.where(total <= 0, 0, dh)
        return dtotal, _unrecur(w, dw, h, dtotal), dc

    return new_h, c, undo


def _lstm(problem: RnnProblem, w: PassWeights, projected: Array, h: Array, c: Array) -> tuple[Array, Array, Undo]:
    def peek(gate: int, values: Array) -> Array | float:
        return 0.0 if w.peepholes is None else w.peepholes[gate] * values

    i, f, g, o = np.split(projected + _recur(w, h), 4, axis=1)
    i, f, g = _sigmoid(i + peek(0, c)), _sigmoid(f + peek(1, c)), np.tanh(g)
    new_c = f * c + i * g
    o, squashed = _sigmoid(o + peek(2, new_c)), np.tanh(new_c)

    def undo(dh: Array, dc: Array, dw: PassWeights) -> tuple[Array, Array, Array]:
        do = dh * squashed * o * (1 - o)
        dc = dc + dh * o * (1 - squashed**2) + peek(2, do)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        if dw.peepholes is not None:
            dw.peepholes[...] += np.sum([di * c, df * c, do * new_c], axis=1)
        dtotal = np.hstack([di, df, dg, do])
        return dtotal, _unrecur(w, dw, h, dtotal), dc * f + peek(0, di) + peek(1, df)

    return o * squashed, new_c, undo


def _gru(problem: RnnProblem, w: PassWeights, projected: Array, h: Array, c: Array) -> tuple[Array, Array, Undo]:
    gates, new = slice(2 * problem.hidden), slice(2 * problem.hidden, None)
    r, z = np.split(_sigmoid(projected[:, gates] + _recur(w, h, gates)), 2, axis=1)
    linear = _recur(w, h if problem.linear_before_reset else r * h, new)
    n = np.tanh(projected[:, new] + (r * linear if problem.linear_before_reset else linear))

    def undo(dh: Array, dc: Array, dw: PassWeights) -> tuple[Array, Array, Array]:
        dn, dz = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - z)
        if problem.linear_before_reset:
            dr, through_n = dn * linear, _unrecur(w, dw, h, dn * r, new)
        else:
            dreset = _unrecur(w, dw, r * h, dn, new)
            dr, through_n = dreset * h, dreset * r
        dgates = np.hstack([dr * r * (1 - r), dz])
        return np.hstack([dgates, dn]), dh * z + through_n + _unrecur(w, dw, h, dgates, gates), dc

    return (1 - z) * n + z * h, c, undo
