"""RNN, GRU and LSTM. The usual cells are one call of `dk.rnn`, and cells.py spells out the others."""

import functools
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.operators.cells import USUAL_ACTIVATIONS, Cell, Weights, activations_of
from dnnkit.onnx.operators.registry import OPERATORS

_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_OUR_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}  # their places in ONNX's order
_OUR_PEEPHOLES = (0, 2, 1)


def _recurrent(
    kind: str,
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h0: Value = None,
    c0: Value = None,
    peepholes: Value = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    reverses = _REVERSED[checks.one_of("direction", direction, _REVERSED)]
    x, h0, c0 = (values.moved(each, 1, 0) if layout and each is not None else each for each in (x, h0, c0))
    (steps, batch, features), count, hidden = x.shape, len(reverses), hidden_size or r.shape[-1]
    rows, state = len(_OUR_GATES[kind]) * hidden, (count, batch, hidden)
    shapes = (
        (count, rows, features),
        (count, rows, hidden),
        (count, 2 * rows),
        (batch,),
        state,
        state,
        (count, 3 * hidden),
    )
    operands = {"W": w, "R": r, "B": bias, "sequence_lens": lengths, "initial_h": h0, "initial_c": c0, "P": peepholes}
    for (name, operand), shape in zip(operands.items(), shapes):
        if operand is not None and operand.shape != shape:
            raise InvalidArgument(f"{name} must have shape {shape}, got {operand.shape}")

    weights = b.once(lambda: [_weights(b, kind, d, w, r, bias, peepholes) for d in range(count)], w, r, bias, peepholes)
    usual = list(USUAL_ACTIVATIONS[kind] * count)
    names = [name.lower() for name in (activations or usual)[: len(usual)]]
    states = [h0, c0][: 1 + (kind == "LSTM")]
    is_usual = names == usual or (kind == "RNN" and names == ["relu"] * count)
    if is_usual and clip is None and not input_forget and (direction != "reverse" or lengths is None):
        options = {"cell": names[0] if kind == "RNN" else kind.lower(), "lengths": lengths, "bidirectional": count == 2}
        options |= {"linear_before_reset": bool(linear_before_reset)} if kind == "GRU" else {}
        y, *states = _in_one_call(b, x, weights, states, direction == "reverse", options)
    else:
        functions, each = activations_of(b, names, activation_alpha, activation_beta), len(usual) // count
        parts = []
        for d, reverse in enumerate(reverses):
            cell = Cell(b, kind, weights[d], functions[d * each :], clip, input_forget, linear_before_reset)
            zeros = values.broadcast(b, np.zeros((), x.dtype), state[1:])
            initial = [zeros if given is None else _entry(b, given, d) for given in states]
            parts.append(cell.run(x, initial, None if lengths is None else b.known(lengths), reverse=reverse))
        y, *states = (values.concatenate(b, list(results), -1 % results[0].ndim) for results in zip(*parts))
        states = [values.moved(values.reshape(b, each, (batch, count, hidden)), 1, 0) for each in states]
    y = values.reshape(b, y, (steps, batch, count, hidden))
    return [values.moved(each, 1, 0) for each in (y, *states)] if layout else [values.moved(y, 2, 1), *states]


OPERATORS.update({kind: functools.partial(_recurrent, kind) for kind in _OUR_GATES})


def _entry(b: Builder, x: Value, index: int) -> Value:
    return values.take(b, x, np.array(index), 0)


def _weights(b: Builder, kind: str, direction: int, w: Value, r: Value, bias: Value, peepholes: Value) -> Weights:
    hidden, gates = r.shape[-1], _OUR_GATES[kind]

    def reordered(array: Value, places: tuple[int, ...], first: int = 0) -> Value:
        rows = (first + np.array(places))[:, None] * hidden + np.arange(hidden)
        return None if array is None else values.take(b, _entry(b, array, direction), rows.ravel(), 0)

    biases = reordered(bias, gates), reordered(bias, gates, len(gates))
    return Weights(b.pack, reordered(w, gates), reordered(r, gates), *biases, reordered(peepholes, _OUR_PEEPHOLES))


def _in_one_call(
    b: Builder, x: Value, weights: list[Weights], states: list[Value], reverse: bool, options: dict[str, Any]
) -> list[Value]:
    def flipped(sequence: Value) -> Value:
        return values.take(b, sequence, np.arange(x.shape[0])[::-1].copy(), 0) if reverse else sequence

    layers = [(*each.packed, each.b_ih, each.b_hh) for each in weights]
    peepholes = None if weights[0].peepholes is None else [each.peepholes for each in weights]
    others = dict.fromkeys(range(1, 1 + len(states)), ((len(weights), x.shape[1], weights[0].w_hh.shape[1]), x.dtype))
    y, *states = b.call_for_several(dk.rnn, flipped(x), layers, *states, peepholes=peepholes, others=others, **options)
    return [flipped(y), *states]
