"""The launches of a backward call: for each layer from the last, the loop over time and then the products."""

from dnnkit.backends.gpu.steps import SCRATCH, Array
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.rnn.gpu.column_sums import summing
from dnnkit.ops.rnn.gpu.forward import Method, Schedule, carried_table, input_matrices, matrices_for, states_of
from dnnkit.ops.rnn.gpu.opening import opening
from dnnkit.ops.rnn.gpu.products import as_matrix, in_parts, planes, product, transposed
from dnnkit.ops.rnn.gpu.reserve import Memory, reserve_of
from dnnkit.ops.rnn.gpu.slots import Call, array_of
from dnnkit.ops.rnn.gpu.sweep import Sweep
from dnnkit.ops.rnn.gpu.transfers import gathering, scattering
from dnnkit.ops.rnn.problem import RnnBackwardProblem, RnnProblem, Weights


def backward(asked: RnnBackwardProblem, call: Call, method: Method) -> Schedule:
    problem, memory = call.problem, Memory(call.problem, SCRATCH)
    assert asked.reserve is not None
    saved, between, _ = reserve_of(problem, asked.reserve.slot)
    has_peepholes = any(each.peepholes for each in problem.passes)
    factors = memory.table(problem.steps, _input_planes(problem).stop + 3 * has_peepholes, problem.dtype)
    carried, inputs = carried_table(problem, memory), [array_of(problem.x), *between]
    matrices = input_matrices(call, memory, inputs)
    # A layer's loop has read its dy before its products write the next, so one array serves between all layers.
    inner = [memory.sequence(problem.steps, problem.dtype.accumulator)] * len(between) if between else []
    gradients = [array_of(asked.dx), *inner, array_of(asked.dy)]
    totals = _totals(call, memory, gradients[:-1])

    parts = []
    for layer in reversed(range(problem.layers)):
        sweep = Sweep(
            call=call,
            layer=layer,
            directions=range(problem.directions),
            backward=True,
            gates=saved[layer].gates,
            factors=factors,
            carried=carried,
            sequence=gradients[layer + 1],
            initial=states_of(problem, layer, asked.dh, asked.dc),
            final=states_of(problem, layer, asked.dh0, asked.dc0),
        )
        parts += [opening(sweep), method(sweep), *_of_input(sweep, memory.size, *totals[layer], gradients[layer])]
        matrix, is_gathered = matrices[layer]
        if is_gathered and sweep.weights("w_ih")[0]:
            parts.append(gathering(call, layer, 0, inputs[layer], in_parts(matrix)))
        for direction in sweep.directions:
            dweights = asked.dweights[layer * problem.directions + direction]
            parts += _of_weights(sweep, memory.size, direction, matrix, saved[layer].factors, dweights)
    return Schedule([parts], [], memory.size)


def _input_planes(problem: RnnProblem) -> range:
    """Those that hold the gradients of the input's share of each gate."""
    return range(3, 6) if problem.cell == "gru" and problem.linear_before_reset else range(problem.gates)


def _totals(call: Call, memory: Memory, gradients: list[Array]) -> list[tuple[Array, bool]]:
    """For each layer, where the directions' products are added up, and whether that has to be scattered."""
    problem, wide = call.problem, call.problem.dtype.accumulator
    direct = [
        as_matrix(call, each, layer) if problem.directions == 1 or each.spec.dtype == wide else None
        for layer, each in enumerate(gradients)
    ]
    return matrices_for(call, memory, gradients, wide, direct)


def _of_input(sweep: Sweep, taken: int, total: Array, is_scattered: bool, gradient: Array) -> list[Variant]:
    call, problem = sweep.call, sweep.call.problem
    dsums = [planes(sweep.factors, direction, _input_planes(problem)) for direction in sweep.directions]
    if problem.skip_input and sweep.layer == 0:
        return [scattering(call, 0, [in_parts(each, problem.gates) for each in dsums], gradient)]
    parts = [
        product(call, taken, dsums[direction], w_ih, total, steps_are="rows", adds=direction > 0)
        for direction, w_ih in enumerate(sweep.weights("w_ih"))
    ]
    return parts + [scattering(call, sweep.layer, [in_parts(total)], gradient)] * is_scattered


def _of_weights(sweep: Sweep, taken: int, direction: int, x: Array, old_h: Array, dweights: Weights) -> list[Variant]:
    call, problem = sweep.call, sweep.call.problem
    dw_ih, dw_hh, db_ih, db_hh, dpeepholes = map(array_of, dweights)

    def over_steps(gates: range, factor: Array, out: Array) -> Variant:
        return product(call, taken, transposed(planes(sweep.factors, direction, gates)), factor, out, steps_are="terms")

    parts = [over_steps(_input_planes(problem), x, dw_ih)] if dw_ih else []
    for phase in sweep.phases:
        gates = sweep.gates_in(phase)
        rows = dw_hh.sliced(range(gates.start * problem.hidden, gates.stop * problem.hidden))
        parts.append(over_steps(gates, planes(old_h, direction, range(phase, phase + 1)), rows))

    targets: dict[range, list[Array]] = {}
    for summed, target in ((_input_planes(problem), db_ih), (range(problem.gates), db_hh), (range(4, 7), dpeepholes)):
        if target:
            targets.setdefault(summed, []).append(target)
    return parts + [summing(call, planes(sweep.factors, direction, summed), each) for summed, each in targets.items()]
