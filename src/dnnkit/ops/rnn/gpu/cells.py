"""One step of each cell, on a tile of sequences by units. `../cells.py` has the formulas.

`fetch` loads all that does not depend on the step's product, so that the wait for it hides behind the product.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu.maths import at_least, sigmoid, tanh
from dnnkit.ops.rnn.gpu.layer import Layer, Place, by_unit, load_planes, publish, store_planes, store_rounded
from dnnkit.ops.rnn.gpu.timeline import element


@triton.jit
def constants(layer: Layer, direction: tl.tensor, unit: tl.tensor) -> tl.tuple:
    b_ih = by_unit(layer, layer.b_ih, direction, unit, layer.gate_count)
    b_hh = by_unit(layer, layer.b_hh, direction, unit, layer.gate_count)
    return b_ih, b_hh, by_unit(layer, layer.peepholes, direction, unit, 3)


@triton.jit
def peeked(layer: Layer, total: tl.tensor, peephole: tl.tensor, c: tl.tensor) -> tl.tensor:
    if layer.peepholes is not None:
        total += peephole * c
    return total


@triton.jit
def fetch(layer: Layer, at: Place, unit: tl.tensor) -> tl.tuple:
    """The input's share of each gate, and the states."""
    live = at.runs & (unit < layer.hidden)
    projected = load_planes(layer, layer.gates, at, at.row, unit, live, layer.gate_count)
    return projected, load_planes(layer, layer.carried, at, at.position, unit, live, layer.carried.planes)


@triton.jit
def advance(
    layer: Layer, at: Place, step: tl.tensor, unit: tl.tensor, fixed: tl.tuple, fetched: tl.tuple, sums: tl.tuple
) -> None:
    b_ih, b_hh, peepholes = fixed
    projected, old = fetched
    live = at.runs & (unit < layer.hidden)
    if layer.cell == "lstm":
        i = sigmoid(peeked(layer, projected[0] + (b_ih[0] + b_hh[0]) + sums[0], peepholes[0], old[1]), layer.rough)
        f = sigmoid(peeked(layer, projected[1] + (b_ih[1] + b_hh[1]) + sums[1], peepholes[1], old[1]), layer.rough)
        g = tanh(projected[2] + (b_ih[2] + b_hh[2]) + sums[2], layer.rough)
        c = f * old[1] + i * g
        o = sigmoid(peeked(layer, projected[3] + (b_ih[3] + b_hh[3]) + sums[3], peepholes[2], c), layer.rough)
        _finish(layer, at, step, unit, (o * tanh(c, layer.rough), c), (i, f, g, o, old[1]))
    elif layer.gate_count == 1:
        total = projected[0] + (b_ih[0] + b_hh[0]) + sums[0]
        h = tanh(total, layer.rough) if layer.cell == "tanh" else at_least(total, 0.0)
        _finish(layer, at, step, unit, (h,), (h,))
    elif layer.phase == 1:
        r, z = projected[0], projected[1]  # which the first phase has left there
        n = tanh(projected[2] + (b_ih[2] + b_hh[2]) + sums[0], layer.rough)
        _finish(layer, at, step, unit, ((1 - z) * n + z * old[0],), (r, z, n, n, old[0]))
    else:
        r = sigmoid(projected[0] + (b_ih[0] + b_hh[0]) + sums[0], layer.rough)
        z = sigmoid(projected[1] + (b_ih[1] + b_hh[1]) + sums[1], layer.rough)
        if layer.cell == "gru":
            linear = sums[2] + b_hh[2]
            n = tanh(projected[2] + b_ih[2] + r * linear, layer.rough)
            _finish(layer, at, step, unit, ((1 - z) * n + z * old[0],), (r, z, n, linear, old[0]))
        else:
            publish(layer, at, at.row, unit, live, 1, (r * old[0],))
            store_planes(layer, layer.gates, at, at.row, unit, live, 0, (r, z))


@triton.jit
def _finish(layer: Layer, at: Place, step: tl.tensor, unit: tl.tensor, states: tl.tuple, saved: tl.tuple) -> None:
    live = at.runs & (unit < layer.hidden)
    publish(
        layer, at, at.neighbour_row, unit, live & at.has_neighbour & (step + 1 < layer.timeline.end), 0, (states[0],)
    )
    store_planes(layer, layer.carried, at, at.position, unit, live, 0, states)
    feature = at.direction * layer.hidden + unit
    store_rounded(element(layer.sequence, layer.timeline, at.time, at.sequence, feature), states[0], live)
    if layer.saves:
        store_planes(layer, layer.gates, at, at.row, unit, live, 0, saved)
    store_final(layer, at, unit, states, live & ~at.has_neighbour)


@triton.jit
def store_final(layer: Layer, at: Place, unit: tl.tensor, states: tl.tuple, mask: tl.tensor) -> None:
    store_rounded(element(layer.h, layer.timeline, at.direction, at.sequence, unit), states[0], mask)
    if layer.c is not None:
        store_rounded(element(layer.c, layer.timeline, at.direction, at.sequence, unit), states[1], mask)
