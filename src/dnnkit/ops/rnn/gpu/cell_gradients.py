"""One step back through each cell, in the two parts of `cells.py`.

The planes of `factors` start with the gradients of what w_hh gave to each gate. A GRU's go on with those of what w_ih
gave, and an LSTM's with each step's share of the peepholes' gradients.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu.maths import tanh
from dnnkit.ops.rnn.gpu.cells import peeked, store_final
from dnnkit.ops.rnn.gpu.layer import Layer, Place, load_planes, publish, store_planes
from dnnkit.ops.rnn.gpu.timeline import element


@triton.jit
def fetch_gradients(layer: Layer, at: Place, unit: tl.tensor) -> tl.tuple:
    """What the forward pass saved, the states' gradients so far, and dy."""
    exists = unit < layer.hidden
    saved = load_planes(layer, layer.gates, at, at.row, unit, at.runs & exists, layer.gates.planes)
    is_carried = (at.runs | at.has_neighbour) & exists
    carried = load_planes(layer, layer.carried, at, at.position, unit, is_carried, layer.carried.planes)
    in_dy = element(layer.sequence, layer.timeline, at.time, at.sequence, at.direction * layer.hidden + unit)
    return saved, carried, tl.load(in_dy, mask=at.runs & exists, other=0.0)


@triton.jit
def retreat(
    layer: Layer, at: Place, unit: tl.tensor, peepholes: tl.tuple, fetched: tl.tuple, product: tl.tensor
) -> None:
    saved, carried, dy = fetched
    live = at.runs & (unit < layer.hidden)
    if layer.phase == 1:
        r = saved[0]
        publish(layer, at, at.row, unit, live, 0, (product * saved[4] * r * (1 - r),))
        store_planes(layer, layer.carried, at, at.position, unit, live, 0, (carried[0] + product * r,))
    else:
        # Selecting keeps an infinite weight from a sequence that has no factor for it.
        dh = carried[0] + tl.where(at.has_neighbour, product, 0.0)
        _through_cell(layer, at, unit, peepholes, saved, dh + dy.to(dh.dtype), carried[len(carried) - 1])
        is_past_first = at.has_neighbour & ~at.runs & (unit < layer.hidden)
        store_final(layer, at, unit, (dh, carried[len(carried) - 1]), is_past_first)


@triton.jit
def _through_cell(
    layer: Layer, at: Place, unit: tl.tensor, peepholes: tl.tuple, saved: tl.tuple, dh: tl.tensor, dc: tl.tensor
) -> None:
    live, nothing = at.runs & (unit < layer.hidden), tl.where(at.runs, 0.0, dh)
    if layer.cell == "lstm":
        i, f, g, o, old_c = saved
        c = f * old_c + i * g
        squashed = tanh(c, layer.rough)
        do = dh * (squashed * o * (1 - o))
        dc = peeked(layer, dc + dh * (o * (1 - squashed * squashed)), peepholes[2], do)
        di, df = dc * (g * i * (1 - i)), dc * (old_c * f * (1 - f))
        publish(layer, at, at.row, unit, live, 0, (di, df, dc * (i * (1 - g * g)), do))
        if layer.peepholes is not None:
            publish(layer, at, at.row, unit, live, 4, (di * old_c, df * old_c, do * c))
        dc = peeked(layer, peeked(layer, dc * f, peepholes[0], di), peepholes[1], df)
        store_planes(layer, layer.carried, at, at.position, unit, live, 0, (nothing, dc))
    elif layer.gate_count == 1:
        h = saved[0]
        publish(
            layer, at, at.row, unit, live, 0, (dh * (1 - h * h) if layer.cell == "tanh" else tl.where(h <= 0, 0.0, dh),)
        )
        store_planes(layer, layer.carried, at, at.position, unit, live, 0, (nothing,))
    else:
        r, z, n, linear, old_h = saved
        dn, dz = dh * ((1 - z) * (1 - n * n)), dh * ((old_h - n) * z * (1 - z))
        if layer.cell == "gru":
            dr = dn * (linear * r * (1 - r))
            publish(layer, at, at.row, unit, live, 0, (dr, dz, dn * r, dr, dz, dn))
        else:
            publish(layer, at, at.row, unit, live, 1, (dz, dn))
        store_planes(layer, layer.carried, at, at.position, unit, live, 0, (dh * z,))
