"""Checking the arguments of `dk.rnn` and `dk.rnn_backward` against each other."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from dnnkit.core.dtypes import DTYPES, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, check_type, required
from dnnkit.ops.rnn.problem import GATES, Operand, RnnBackwardProblem, RnnProblem, Weights, time_first

Operands = dict[str, Operand]  # by name, those that were given


class Network(NamedTuple):
    """The checked options of a forward call, which key its plan and that of its backward call."""

    cell: str
    passes: int
    directions: int
    batch_first: bool
    skip_input: bool
    linear_before_reset: bool
    ragged: bool
    drops: bool
    training: bool


def pass_name(number: int, directions: int) -> str:
    layer, direction = divmod(number, directions)
    return f"layer {layer}, {('forward', 'reverse')[direction]} direction"


def weight_keys(number: int) -> list[str]:
    """What the dispatcher calls the arrays of a pass."""
    return [*(f"{field} in weights[{number}]" for field in Weights._fields[:-1]), f"peepholes[{number}]"]


def forward(*, network: tuple[Any, ...], **specs: ArraySpec | None) -> RnnProblem:
    given = _operands(specs)
    problem = _forward_problem(given, len(specs) - 1, Network(*network))
    if "out" not in given:
        return problem
    return replace(problem, y=_sequence(given["out"], problem.y.spec, problem.batch_first))


def backward(*, network: tuple[Any, ...], **specs: ArraySpec | None) -> RnnBackwardProblem:
    required("dy", specs["dy"])
    given, slots = _operands(specs), count(len(specs))
    earlier = _forward_problem(given, len(specs) - 1, Network(*network))
    dy, x = _sequence(given["dy"], earlier.y.spec, earlier.batch_first), earlier.x.spec
    if "dc" in given and earlier.cell != "lstm":
        raise InvalidArgument(f"dc is for an LSTM, but the cell is {earlier.cell}")
    for name in ("dh", "dc"):
        _check(given.get(name), earlier.state.shape, [earlier.state_dtype])

    def gradient(of: Operand | None) -> Any:
        if of is None:
            return None
        dense = ArraySpec.dense(of.spec.shape, tuple(range(len(of.spec.shape))), x.dtype, x.device)
        return Operand(f"d{of.name}", next(slots), dense)

    dx = Operand("out", len(specs) - 1, _laid_out_like(dy.spec, x.shape))
    return RnnBackwardProblem(
        forward=earlier,
        dy=dy,
        dh=given.get("dh"),
        dc=given.get("dc"),
        reserve=given.get("reserve"),
        dx=_sequence(given["out"], x, earlier.batch_first) if "out" in given else dx,
        dh0=Operand("dh0", next(slots), earlier.state),
        dc0=Operand("dc0", next(slots), earlier.state) if earlier.cell == "lstm" else None,
        dweights=tuple(Weights(*map(gradient, weights)) for weights in earlier.passes),
    )


def _operands(specs: dict[str, ArraySpec | None]) -> Operands:
    given = {name: Operand(name, slot, spec) for slot, (name, spec) in enumerate(specs.items()) if spec is not None}
    for name, operand in given.items():
        if operand.spec.packed and not name.startswith(("w_", "out")):
            raise InvalidArgument(f"{name} comes from dk.pack, which is for weights")
    return given


def _forward_problem(given: Operands, out_slot: int, network: Network) -> RnnProblem:
    cell, directions, x = network.cell, network.directions, _checked_x(given, network.batch_first)
    steps, batch, features = x.spec.shape
    first = given.get(weight_keys(0)[1])
    hidden = _hidden_size(first, f"w_hh of {pass_name(0, directions)}", GATES[cell])
    if network.skip_input and features != hidden:
        raise InvalidArgument(
            f"skip_input adds x to every gate of layer 0, so x needs {hidden} features, the hidden size; got {features}"
        )
    passes = []
    for number in range(network.passes):
        names = [f"{field} of {pass_name(number, directions)}" for field in Weights._fields]
        own: list[Any] = [given.get(key) for key in weight_keys(number)]
        own = [each and each._replace(name=name) for each, name in zip(own, names)]
        inputs = directions * hidden if number >= directions else None if network.skip_input else features
        passes.append(_checked_weights(Weights(*own), names, cell, hidden, inputs, x.spec.dtype))

    return RnnProblem(
        **{name: value for name, value in network._asdict().items() if name != "passes"},
        state_dtype=_state_dtype(given, cell, directions, (network.passes, batch, hidden)),
        x=x,
        h0=given.get("h0"),
        c0=given.get("c0"),
        passes=tuple(passes),
        y=Operand("out", out_slot, _laid_out_like(x.spec, (steps, batch, directions * hidden))),
    )


def _checked_x(given: Operands, batch_first: bool) -> Operand:
    spec = required("x", given["x"].spec if "x" in given else None)
    check_type("x", spec, DTYPES.values())
    if len(spec.shape) != 3 or not spec.shape[2]:
        order = "N, T, C" if batch_first else "T, N, C"
        raise InvalidArgument(f"x must have dimensions {order}, with at least one feature; got shape {spec.shape}")
    return given["x"]._replace(spec=time_first(spec, batch_first))


def _hidden_size(w_hh: Operand | None, name: str, gates: int) -> int:
    shape = required(name, w_hh.spec if w_hh else None).shape
    if len(shape) != 2 or not shape[1]:
        raise InvalidArgument(f"{name} must have shape ({gates} * hidden, hidden), got {shape}")
    return shape[1]


def _checked_weights(
    weights: Weights, names: list[str], cell: str, hidden: int, inputs: int | None, dtype: DType
) -> Weights:
    rows = GATES[cell] * hidden
    hint = f", for a {cell} cell of hidden size {hidden}"
    for name, matrix, columns in ((names[1], weights.w_hh, hidden), (names[0], weights.w_ih, inputs)):
        if columns is not None:
            required(name, matrix.spec if matrix else None)
            _check(matrix, (rows, columns), [dtype], hint)
    for bias in (weights.b_ih, weights.b_hh):
        _check(bias, (rows,), [dtype], hint)
    if (peepholes := weights.peepholes) is None:
        return weights
    if cell != "lstm":
        raise InvalidArgument(f"peepholes are for an LSTM, but the cell is {cell}")
    if (spec := peepholes.spec).shape == (3 * hidden,):
        spec = replace(spec, shape=(3, hidden), strides=(hidden * spec.strides[0], spec.strides[0] * (hidden > 1)))
    _check(peepholes := peepholes._replace(spec=spec), (3, hidden), [dtype], f" or {(3 * hidden,)}")
    return weights._replace(peepholes=peepholes)


def _state_dtype(given: Operands, cell: str, directions: int, shape: tuple[int, int, int]) -> DType:
    dtype, states = given["x"].spec.dtype, [given[name] for name in ("h0", "c0") if name in given]
    if "c0" in given and cell != "lstm":
        raise InvalidArgument(f"c0 is for an LSTM, but the cell is {cell}")
    hint = f", since weights has {shape[0] // directions} layer(s) of {directions} direction(s)"
    for state in states:
        allowed = dict.fromkeys([dtype, dtype.accumulator] if state is states[0] else [states[0].spec.dtype])
        _check(state, shape, allowed, hint if state.spec.shape[:1] != shape[:1] else "")
    return states[0].spec.dtype if states else dtype


def _check(operand: Operand | None, shape: tuple[int, ...], dtypes: Collection[DType], hint: str = "") -> None:
    if operand is not None:
        if operand.spec.shape != shape:
            raise InvalidArgument(f"{operand.name} must have shape {shape}{hint}; got {operand.spec.shape}")
        check_type(operand.name, operand.spec, dtypes)


def _sequence(operand: Operand, like: ArraySpec, batch_first: bool) -> Operand:
    """The caller's array, checked, as T, N, features."""
    _check(operand, time_first(like, batch_first).shape, [like.dtype])
    if operand.spec.packed:
        raise InvalidArgument(f"{operand.name} comes from dk.pack, so it is immutable")
    return operand._replace(spec=time_first(operand.spec, batch_first))


def _laid_out_like(spec: ArraySpec, shape: tuple[int, ...]) -> ArraySpec:
    """Dimensions whose strides say nothing keep their places."""
    moving = iter(sorted((d for d in range(3) if spec.strides[d]), key=lambda d: -abs(spec.strides[d])))
    order = tuple(next(moving) if spec.strides[d] else d for d in range(3))
    return ArraySpec.dense(shape, order, spec.dtype, spec.device)
