"""A sweep as its kernels see it: their argument `layer`, and finding, loading and storing a step's values."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.steps import Array
from dnnkit.ops.rnn.gpu.products import transposed
from dnnkit.ops.rnn.gpu.slots import Slots
from dnnkit.ops.rnn.gpu.sweep import Sweep
from dnnkit.ops.rnn.gpu.timeline import row_at, sequence_at, strided, time_at, timeline_of


class Table(NamedTuple):
    start: Any
    planes: Any


class Weight(NamedTuple):
    """A matrix in each direction."""

    forward: Any
    reverse: Any
    row_step: Any
    column_step: Any


class Product(NamedTuple):
    w: Any  # with a row for each sum and a column for each term
    terms: Any
    plane: Any  # of `factors`, where the terms start
    sums: Any  # for each unit
    across: Any  # whether w lies in memory column by column


class Layer(NamedTuple):
    timeline: Any
    gates: Any
    factors: Any
    carried: Any
    sequence: Any
    h: Any  # the final states, or the gradients of the initial ones
    c: Any
    product: Any
    b_ih: Any  # These three have a row for each gate.
    b_hh: Any
    peepholes: Any
    hidden: Any
    directions: Any  # in the tables
    first_direction: Any  # of the launch
    cell: Any  # with "reset_first" for such a GRU
    gate_count: Any
    phase: Any
    rough: Any  # whether the functions need only serve a 16-bit type; see maths.py
    saves: Any
    backward: Any


class Place(NamedTuple):
    """A step of some sequences. Its neighbour is the step after it in the forward pass."""

    direction: Any
    time: Any
    position: Any
    sequence: Any
    row: Any
    runs: Any  # whether the sequence has this step
    neighbour_row: Any
    has_neighbour: Any


def table_of(slots: Slots, array: Array) -> Table:
    return Table(slots.pointer(array), array.spec.shape[2])


def layer_of(sweep: Sweep, slots: Slots, phase: int = 0) -> Layer:
    problem, gates = sweep.call.problem, sweep.gates_in(phase)
    hidden = problem.hidden

    def weight(arrays: list[Array]) -> Weight:
        spec = arrays[0].spec
        steps = [1 if step == 1 else slots.extent(step) for step in spec.steps]
        return Weight(slots.pointer(arrays[0]), slots.pointer(arrays[-1]), *steps)

    def by_gate(name: str) -> Weight | None:
        arrays = sweep.weights(name)
        if arrays[0] is None or (sweep.backward and name != "peepholes"):
            return None
        if name != "peepholes":
            step = arrays[0].spec.steps[0]
            arrays = [each.seen_as((problem.gates, hidden), (hidden * step, step)) for each in arrays]
        return weight(arrays)

    w_hh = [each.sliced(range(gates.start * hidden, gates.stop * hidden)) for each in sweep.weights("w_hh")]
    (sums, terms), (row_step, column_step) = sweep.shape(phase), w_hh[0].spec.steps
    across = (row_step < column_step) != sweep.backward
    plane, w = (gates.start, list(map(transposed, w_hh))) if sweep.backward else (phase, w_hh)
    return Layer(
        timeline=timeline_of(sweep.call, slots),
        gates=table_of(slots, sweep.gates),
        factors=table_of(slots, sweep.factors),
        carried=table_of(slots, sweep.carried),
        sequence=strided(slots, sweep.sequence, sweep.restarts),
        h=strided(slots, sweep.final[0]),
        c=strided(slots, sweep.final[1]),
        product=Product(weight(w), slots.extent(terms), plane, sums, across),
        b_ih=by_gate("b_ih"),
        b_hh=by_gate("b_hh"),
        peepholes=by_gate("peepholes"),
        hidden=slots.extent(hidden),
        directions=slots.integer(problem.directions),
        first_direction=slots.integer(sweep.directions.start),
        cell=problem.cell if problem.linear_before_reset else "reset_first",
        gate_count=problem.gates,
        phase=phase,
        rough=problem.dtype.size == 2,
        saves=problem.training,
        backward=sweep.backward,
    )


@triton.jit
def locate(layer: Layer, direction: tl.tensor, step: tl.tensor, position: tl.tensor) -> Place:
    reverse = direction == 1
    sequence, length = sequence_at(layer.timeline, position)
    time = time_at(layer.timeline, direction == 0 if layer.backward else reverse, step)
    after = tl.where(reverse, time - 1, time + 1)
    row, neighbour_row = (
        row_at(layer.timeline, reverse, time, position),
        row_at(layer.timeline, reverse, after, position),
    )
    runs, has_neighbour = (time >= 0) & (time < length), (after >= 0) & (after < length)
    return Place(direction, time, position, sequence, row, runs, neighbour_row, has_neighbour)


@triton.jit
def has_work(layer: Layer, direction: tl.tensor, step: tl.tensor, first_position: tl.tensor) -> tl.tensor:
    """Whether a tile has any, which its longest sequence tells."""
    at = locate(layer, direction, step, first_position)
    return at.runs | at.has_neighbour if layer.backward else at.runs


@triton.jit
def entry(layer: Layer, table: Table, at: Place, row: tl.tensor, plane: tl.constexpr, unit: tl.tensor) -> tl.tensor:
    return table.start + (((row * layer.directions + at.direction) * table.planes + plane) * layer.hidden + unit)


@triton.jit
def factor_rows(layer: Layer, at: Place) -> tl.tuple:
    """Pointers to the first terms of the product, and whether the sequence has any."""
    if layer.backward and layer.phase == 0:
        row, exists = at.neighbour_row, at.has_neighbour
    else:
        row, exists = at.row, at.runs
    return entry(layer, layer.factors, at, row, layer.product.plane, 0), exists


@triton.jit
def weight_at(weight: Weight, direction: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.where(direction == 1, weight.reverse, weight.forward) + (
        row * weight.row_step + column * weight.column_step
    )


@triton.jit
def load_planes(
    layer: Layer, table: Table, at: Place, row: tl.tensor, unit: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    planes: tl.tuple = ()
    for plane in tl.static_range(COUNT):
        planes += (tl.load(entry(layer, table, at, row, plane, unit), mask=mask, other=0.0),)
    return planes


@triton.jit
def store_planes(
    layer: Layer,
    table: Table,
    at: Place,
    row: tl.tensor,
    unit: tl.tensor,
    mask: tl.tensor,
    FIRST: tl.constexpr,
    values: tl.tuple,
) -> None:
    for index in tl.static_range(len(values)):
        store_rounded(entry(layer, table, at, row, FIRST + index, unit), values[index], mask)


@triton.jit
def publish(
    layer: Layer, at: Place, row: tl.tensor, unit: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, values: tl.tuple
) -> None:
    """Store planes of `factors`."""
    for index in tl.static_range(len(values)):
        pointers = entry(layer, layer.factors, at, row, FIRST + index, unit)
        tl.store(pointers, as_factor(values[index], layer.factors), mask=mask, cache_modifier=".cg")


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = values.dtype.primitive_bitwidth
    return values.to(tl.int16 if WIDTH == 16 else tl.int32 if WIDTH == 32 else tl.int64, bitcast=True)


@triton.jit
def as_factor(values: tl.tensor, factors: Table) -> tl.tensor:
    """The NaN whose bits are all ones marks a factor that is yet to be written. A real one becomes another NaN."""
    bits = as_bits(values.to(factors.start.dtype.element_ty))
    return (bits - (bits == -1).to(bits.dtype)).to(factors.start.dtype.element_ty, bitcast=True)


@triton.jit
def by_unit(layer: Layer, weight: Weight, direction: tl.tensor, unit: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The rows of a bias or of the peepholes, in the accumulator's type. An absent one gives zeros."""
    SUM: tl.constexpr = layer.gates.start.dtype.element_ty
    rows: tl.tuple = ()
    for row in tl.static_range(COUNT):
        if weight is None:
            rows += ((unit * 0).to(SUM),)
        else:
            rows += (tl.load(weight_at(weight, direction, row, unit), mask=unit < layer.hidden, other=0.0).to(SUM),)
    return rows
