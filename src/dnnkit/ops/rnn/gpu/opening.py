"""What precedes a block of steps: it takes up the states, and marks every factor as yet to be written.

Going forward, the first step that a sequence has in the block gets its h instead. Memory is the bound.
"""

from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.steps import Step
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.rnn.gpu.cells import store_final
from dnnkit.ops.rnn.gpu.layer import Layer, Place, as_bits, as_factor, entry, layer_of, locate, store_planes
from dnnkit.ops.rnn.gpu.slots import Slots
from dnnkit.ops.rnn.gpu.sweep import Sweep
from dnnkit.ops.rnn.gpu.timeline import Strided, element, sequence_at, strided
from dnnkit.ops.rnn.gpu.transfers import Cover, begin_cover, cover


def opening(sweep: Sweep) -> Variant:
    call, problem = sweep.call, sweep.call.problem
    planes = problem.gates if sweep.backward else 1

    def steps() -> list[Step]:
        slots = Slots(call)
        unused = dict.fromkeys(("gates", "sequence", "product", "b_ih", "b_hh", "peepholes", "cell", "saves"))
        layer = layer_of(replace(sweep, directions=range(1)), slots)._replace(**unused, gate_count=planes)
        tiles, count = cover(call, slots, problem.directions * max(call.block, 1), problem.hidden)
        initial = {name: strided(slots, each) for name, each in zip(("h0", "c0"), sweep.initial)}
        return slots.launch(_open, {"layer": layer, "tiles": tiles, **initial}, count=count, warps=4)

    return Variant("opening", cost.pass_seconds(call.card, sweep.factors.spec.nbytes), steps)


@triton.jit
def _initial(layer: Layer, given: Strided, at: Place, unit: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.zeros(mask.shape, layer.carried.start.dtype.element_ty)
    if given is not None:
        pointers = element(given, layer.timeline, at.direction, at.sequence, unit)
        values = tl.load(pointers, mask=mask, other=0.0).to(values.dtype)
    return values


@triton.jit
def _open(grid: Grid, layer: Layer, tiles: Cover, h0: Strided, c0: Strided) -> None:
    turn, position, unit, exists = begin_cover(grid, layer.timeline, tiles)
    step = layer.timeline.first + turn // layer.directions
    at = locate(layer, turn % layer.directions, step, position)
    live = exists & at.runs & (step < layer.timeline.end)
    is_fresh = layer.timeline.first == 0

    starts = exists & (step == 0)
    h, c = _initial(layer, h0, at, unit, starts), _initial(layer, c0, at, unit, starts)
    store_planes(layer, layer.carried, at, position, unit, starts, 0, (h, c) if layer.c is not None else (h,))
    _, length = sequence_at(layer.timeline, position)
    store_final(layer, at, unit, (h, c), starts & (length == 0))

    factor = (as_bits(as_factor(h, layer.factors)) | -1).to(layer.factors.start.dtype.element_ty, bitcast=True)
    if not layer.backward:
        leads = live & ((step == layer.timeline.first) | ((at.direction == 1) & (at.time == length - 1)))
        carried = tl.load(entry(layer, layer.carried, at, position, 0, unit), mask=leads & ~is_fresh, other=0.0)
        state = tl.where(is_fresh, _initial(layer, h0, at, unit, leads & is_fresh), carried)
        factor = tl.where(leads, as_factor(state, layer.factors), factor)
    for plane in tl.static_range(layer.gate_count):
        tl.store(entry(layer, layer.factors, at, at.row, plane, unit), factor, mask=live)
