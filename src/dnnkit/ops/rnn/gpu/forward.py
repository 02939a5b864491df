"""The launches of a forward call.

Inference takes a block of steps at a time, so its workspace does not grow with the length. In one direction a block
goes through all layers before the next starts. In two, a layer needs the whole output of the one below.
"""

from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.gpu.steps import SCRATCH, Array
from dnnkit.core.dtypes import DType
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.rnn.gpu.opening import opening
from dnnkit.ops.rnn.gpu.products import as_matrix, in_parts, planes, product, transposed
from dnnkit.ops.rnn.gpu.reserve import Memory, reserve_of, tables
from dnnkit.ops.rnn.gpu.slots import Call, array_of
from dnnkit.ops.rnn.gpu.sweep import Sweep
from dnnkit.ops.rnn.gpu.transfers import gathering, scattering
from dnnkit.ops.rnn.problem import Operand, RnnProblem

Method = Callable[[Sweep], Variant]  # how an algorithm does the loop over time


class Schedule(NamedTuple):
    stages: list[list[Variant]]  # Each is done for every block before the next starts.
    last: list[Variant]  # done once
    taken: int  # bytes of scratch, beyond which the products have theirs

    @property
    def scratch_bytes(self) -> int:
        return max([self.taken, *(part.scratch_bytes for stage in self.stages for part in stage)])


def states_of(
    problem: RnnProblem, layer: int, h: Operand | None, c: Operand | None
) -> tuple[Array | None, Array | None]:
    own = range(layer * problem.directions, (layer + 1) * problem.directions)
    return h and array_of(h).sliced(own), c and array_of(c).sliced(own)


def carried_table(problem: RnnProblem, memory: Memory) -> Array:
    return memory.table(1, 2 if problem.cell == "lstm" else 1, problem.dtype.accumulator)


def matrices_for(
    call: Call, memory: Memory, sequences: list[Array], dtype: DType, direct: list[Array | None]
) -> list[tuple[Array, bool]]:
    """For each layer's input or its gradient, a matrix and whether it is a copy. The copies share their memory."""
    rows, widths = call.block * call.problem.batch, [each.spec.shape[2] for each in sequences]
    copied = [width for width, own in list(zip(widths, direct))[call.problem.skip_input :] if own is None]
    room = memory.array((rows * max(copied, default=0),), dtype)
    return [(own or room.seen_as((rows, width), (width, 1)), own is None) for width, own in zip(widths, direct)]


def input_matrices(call: Call, memory: Memory, inputs: list[Array]) -> list[tuple[Array, bool]]:
    direct = [as_matrix(call, each, layer) for layer, each in enumerate(inputs)]
    return matrices_for(call, memory, inputs, call.problem.dtype, direct)


def forward(call: Call, method: Method) -> Schedule:
    problem = call.problem
    memory, layers, one_way = Memory(problem, SCRATCH), problem.layers, problem.directions == 1
    if problem.reserve:
        own_tables, between, _ = reserve_of(problem, problem.reserve.slot)
    else:
        own_tables = [tables(problem, memory, call.block)] * layers
        # A layer has projected its block before it writes any, so in one direction it can overwrite its input.
        steps, count = (call.block, 1) if one_way else (problem.steps, 2)
        buffers = [memory.sequence(steps, problem.dtype) for _ in range(min(count, layers - 1))]
        between = [buffers[layer % count] for layer in range(layers - 1)]
    sequences, restart = [array_of(problem.x), *between, array_of(problem.y)], one_way and call.block < problem.steps
    carried = [carried_table(problem, memory) for _ in range(layers)]
    matrices = input_matrices(call, memory, sequences[:-1])

    stages = []
    for layer, (gates, factors) in enumerate(own_tables):
        sweep = Sweep(
            call=call,
            layer=layer,
            directions=range(problem.directions),
            backward=False,
            gates=gates,
            factors=factors,
            carried=carried[layer],
            sequence=sequences[layer + 1],
            restarts=restart and layer + 1 < layers,
            initial=states_of(problem, layer, problem.h0, problem.c0),
            final=states_of(problem, layer, problem.h, problem.c),
        )
        projection = _projection(sweep, memory.size, sequences[layer], restart and layer > 0, *matrices[layer])
        stages.append([*projection, opening(sweep), method(sweep)])
    padding = [scattering(call, layers, [], sequences[-1])] if problem.ragged else []
    return Schedule([[part for stage in stages for part in stage]] if one_way else stages, padding, memory.size)


def _projection(sweep: Sweep, taken: int, x: Array, restarts: bool, matrix: Array, is_gathered: bool) -> list[Variant]:
    """The input's share of each gate. With several blocks, the two directions are at different times."""
    call, problem, parts = sweep.call, sweep.call.problem, []
    for direction, w_ih in enumerate(sweep.weights("w_ih")):
        shares = planes(sweep.gates, direction, range(problem.gates))
        if w_ih is None:
            parts.append(gathering(call, sweep.layer, direction, x, in_parts(shares, problem.gates)))
            continue
        if is_gathered and (direction == 0 or call.block < problem.steps):
            parts.append(gathering(call, sweep.layer, direction, x, in_parts(matrix), restarts))
        parts.append(product(call, taken, matrix, transposed(w_ih), shares, steps_are="rows", direction=direction))
    return parts
