"""Weights of recurrent layers from other libraries, whose gates lie in other orders."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core import checks, foreign
from dnnkit.core.arrays import describe, is_tensor, unpacked
from dnnkit.core.errors import InvalidArgument
from dnnkit.ops.rnn.problem import GATES

_ORDERS = {
    "pytorch": {"lstm": "ifgo", "gru": "rzn"},
    "cudnn": {"lstm": "ifgo", "gru": "rzn"},
    "onnx": {"lstm": "iofg", "gru": "zrn"},
    "miopen": {"lstm": "ifog", "gru": "zrn"},
    "onednn": {"lstm": "ifgo", "gru": "zrn"},
}


class OnnxWeights(NamedTuple):
    weights: list[tuple[Any, ...]]
    peepholes: list[Any] | None


def reorder_gates(weights: Any, *, cell: str, source: str, target: str = "pytorch") -> Any:
    """A copy of `weights`, with the gates moved from the order of one library to that of another.

    weights: an array whose first dimension is gates * hidden, or nested lists of them, in which None stays None.
    source, target: "pytorch", "cudnn", "onnx", "miopen" or "onednn". `dk.rnn` takes PyTorch's order.
    """
    checks.one_of("cell", cell, GATES)
    old, new = (
        _ORDERS[checks.one_of(name, library, _ORDERS)].get(cell, "h")
        for name, library in (("source", source), ("target", target))
    )
    return _reordered("weights", weights, old, new)


def rnn_weights_from_onnx(w: Any, r: Any, b: Any = None, p: Any = None, *, cell: str) -> OnnxWeights:
    """The `weights` and `peepholes` of `dk.rnn` for one layer, from the inputs W, R, B and P of an ONNX node."""
    given = w, r, b, p
    w, r, b, p = (unpacked(foreign.adopt(name, array)) for name, array in zip("wrbp", given))
    for name, array, rank in (("w", w, 3), ("r", r, 3), ("b", b, 2), ("p", p, 2)):
        if array is None and rank == 2:
            continue
        shape = describe(name, array).shape
        if len(shape) != rank or shape[0] not in (1, 2) or shape[0] != w.shape[0]:
            raise InvalidArgument(f"{name} must have {rank} dimensions, first the 1 or 2 directions; got shape {shape}")
    rows, directions = r.shape[1], range(r.shape[0])
    if b is not None and b.shape[1] != 2 * rows:
        raise InvalidArgument(f"b must hold two biases of {rows} values for each direction, got shape {tuple(b.shape)}")
    weights = [(w[d], r[d]) if b is None else (w[d], r[d], b[d, :rows], b[d, rows:]) for d in directions]
    peepholes = None if p is None else _reordered("p", [p[d] for d in directions], "iof", "ifo")
    weights = reorder_gates(weights, cell=cell, source="onnx")
    foreign.finish_with(given, weights[0][0])
    return OnnxWeights(
        [tuple(foreign.hand_back(array, like) for array, like in zip(own, (*given[:3], given[2]))) for own in weights],
        peepholes and [foreign.hand_back(array, given[3]) for array in peepholes],
    )


def _reordered(name: str, weights: Any, old: str, new: Sequence[str]) -> Any:
    if weights is None:
        return None
    if isinstance(weights, tuple | list):
        parts = [_reordered(f"{name}[{index}]", each, old, new) for index, each in enumerate(weights)]
        return parts if isinstance(weights, list) else tuple(parts)
    array = unpacked(foreign.adopt(name, weights))
    if not (shape := describe(name, array).shape) or shape[0] % len(old):
        raise InvalidArgument(f"{name} must have a first dimension of {len(old)} * hidden, got shape {shape}")
    hidden = shape[0] // len(old)
    gates = {gate: array[index * hidden : (index + 1) * hidden] for index, gate in enumerate(old)}
    joined = (sys.modules["torch"].cat if is_tensor(array) else np.concatenate)([gates[gate] for gate in new])
    foreign.finish_with([weights], joined)
    return foreign.hand_back(joined, weights)
