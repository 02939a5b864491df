"""Recurrent networks. The operators take the weights as one list, with five places for each layer and direction."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core import checks
from dnnkit.ops.rnn import arguments
from dnnkit.ops.rnn.api import RNN
from dnnkit.ops.rnn.problem import Weights
from dnnkit.ops.rnn.results import RnnResult
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.layouts import arranged, layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import (
    FLAG,
    NAME,
    REAL,
    SEED,
    Kind,
    Options,
    flag,
    host_tensor,
    is_sequence,
    optional,
    real,
)
from dnnkit.torch.functional.recording import save, saved
from dnnkit.torch.functional.seeds import draw_seed, read_seed

_PLACES = len(Weights._fields)
_INPUTS = "Tensor x", "Tensor? h0", "Tensor? c0", "Tensor? lengths", "Tensor? drawn_seed", "Tensor?[] weights"
_FIRST_WEIGHT = len(_INPUTS) - 1


def rnn(
    x: Tensor,
    weights: Sequence[Sequence[Any]],
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    cell: str,
    lengths: Any = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    skip_input: bool = False,
    peepholes: Any = None,
    linear_before_reset: bool = True,
    dropout: float = 0.0,
    seed: int | None = None,
    training: bool = False,
    algorithm: str = "auto",
) -> RnnResult:
    """`dk.rnn`, with gradients for `x`, the initial states, the weights and the peepholes. Gives (y, h, c, None).

    training: whether `dropout` acts. Gradients are recorded either way.
    seed: None draws one as `dropout` does.
    """
    stack = _stacked(weights, peepholes)
    if not 0 <= real("dropout", dropout) <= 1:
        raise dk.InvalidArgument(f"dropout must be from 0 to 1, got {dropout}")
    drops = flag("training", training) and dropout > 0 and len(weights) > (2 if bidirectional else 1)
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = host_tensor("lengths", lengths, "integers")
    y, h, c, _ = _RNN(
        *(x, h0, c0, lengths, draw_seed() if drops and seed is None else None, *stack),
        cell=cell,
        bidirectional=bidirectional,
        batch_first=batch_first,
        skip_input=skip_input,
        linear_before_reset=linear_before_reset,
        dropout=dropout if drops else 0.0,
        seed=seed,
        training=drops,
        algorithm=algorithm,
    )
    return RnnResult(y, h, c if cell == "lstm" else None, None)


def _stacked(weights: Any, peepholes: Any) -> list[Any]:
    if not is_sequence(weights) or not all(is_sequence(own) and len(own) in (2, 4) for own in weights):
        raise dk.InvalidArgument(
            "weights must be a list of (w_ih, w_hh, b_ih, b_hh) or (w_ih, w_hh), one for each layer and direction"
        )
    has_entries = is_sequence(peepholes) or (isinstance(peepholes, Tensor) and peepholes.dim() > 0)
    if peepholes is not None and not (has_entries and len(peepholes) == len(weights)):
        raise dk.InvalidArgument(f"peepholes must have an entry for each of the {len(weights)} in weights")
    stack = []
    for number, own in enumerate(weights):
        biases = own[2:] if len(own) == 4 else (None, None)
        stack += [own[0], own[1], *biases, None if peepholes is None else peepholes[number]]
    return stack


def _call(tensors: Sequence[Any], options: Options) -> dict[str, Any]:
    """The arguments of `dk.rnn`, but for a drawn seed."""
    passes = [tensors[start : start + _PLACES] for start in range(_FIRST_WEIGHT, len(tensors), _PLACES)]
    weights = {"weights": [own[:-1] for own in passes], "peepholes": [own[-1] for own in passes]}
    return dict(zip(("x", "h0", "c0", "lengths"), tensors)) | weights | options


def _seeded_call(tensors: Sequence[Any], options: Options) -> dict[str, Any]:
    return _call(tensors, options | {"seed": read_seed(options["seed"], tensors[4], tensors[0])})


def _problem(tensors: Sequence[Any], options: Options) -> Any:
    """Its steps and batch may be symbolic. The weights' sizes are fixed, since the reserve's padding follows them."""
    flat = arguments.flatten(_call(tensors, options))
    arrays, sorted_options, _ = RNN.sort(flat)
    specs = {
        name: shapes.spec_of(name, array, tuple if name in RNN.arrays else lambda sizes: tuple(map(int, sizes)))
        for name, array in zip(RNN.names(arrays), arrays)
    }
    return RNN.problem(specs, sorted_options)


def _is_reference(options: Options) -> bool:
    return options["algorithm"].lower() == "reference"


class _Rnn(Operator):
    """Gives y, h, c and, in training, the reserve."""

    name, tensors = "rnn", _INPUTS
    options: Mapping[str, Kind] = {
        "cell": NAME,
        **dict.fromkeys(("bidirectional", "batch_first", "skip_input", "linear_before_reset"), FLAG),
        **{"dropout": REAL, "seed": optional(SEED), "training": FLAG, "algorithm": NAME},
    }
    results, differentiable, read_on_host = "(Tensor, Tensor, Tensor, Tensor)", 3, slice(3, 5)

    def run(self, *tensors: Any, **options: Any) -> Any:
        y, h, c, kept = dk.rnn(**_seeded_call(tensors, options))
        return y, h, c, kept._reserve if kept else None

    def predict(self, *tensors: Any, **options: Any) -> Any:
        checks.between("dropout", options["dropout"], 0, 1)
        RNN.algorithm_named(options["algorithm"], "reference")
        x, problem = tensors[0], _problem(tensors, options)
        others = problem.h, problem.c, None if _is_reference(options) else problem.reserve
        y = result_like(x, problem.out.shape, order=problem.out.order)
        return y, *[each and _allocated(x, each.spec) for each in others]

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        return [autocast.cast(each, torch.get_autocast_dtype(device)) for each in tensors]

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> Any:
        if options["training"]:
            return None
        return *self(*tensors, **options | {"training": True, "dropout": 0.0})[:3], None

    def keep(self, ctx: Any, results: Any, *tensors: Any) -> None:
        save(ctx, None if _is_reference(ctx.options) else results[3], *tensors)
        ctx.strides = tensors[0].stride()

    def backward(self, ctx: Any, dy: Tensor | None, dh: Tensor | None, dc: Tensor | None) -> Sequence[Any]:
        reserve, x, *others = saved(ctx)
        if x.stride() != ctx.strides:  # A hook on saved tensors moved it, and the reserve's layout depends on it.
            x = x.new_empty_strided(x.shape, ctx.strides).copy_(x)
        dy, is_lstm = x.new_zeros(ctx.result.shape) if dy is None else dy, ctx.options["cell"] == "lstm"
        found = _BACKWARD(dy, dh, dc if is_lstm else None, reserve, x, *others, **ctx.options)
        gradients = *found[:3], None, None, *found[3:]
        return [
            arranged(gradient, layout_of(tensor)) if needed and _is_used(place, ctx.options) else None
            for place, (gradient, tensor, needed) in enumerate(zip(gradients, (x, *others), ctx.needs_input_grad))
        ]


def _is_used(place: int, options: Options) -> bool:
    """Under skip_input, the first layer's w_ih is not."""
    number, field = divmod(place - _FIRST_WEIGHT, _PLACES)
    return not (options["skip_input"] and field == 0 and 0 <= number <= options["bidirectional"])


class _Backward(Operator):
    """Gives dx, dh0, dc0, and an entry for each place of the weights."""

    name = "rnn_backward"
    tensors = "Tensor dy", "Tensor? dh", "Tensor? dc", "Tensor? reserve", *_INPUTS
    options = _Rnn.options
    results, differentiable, read_on_host = "Tensor[]", sys.maxsize, slice(7, 9)

    def run(self, dy: Tensor, dh: Any, dc: Any, reserve: Any, *tensors: Any, **options: Any) -> Any:
        kept = dk.RnnSaved(arguments.flatten(_seeded_call(tensors, options)), reserve)
        algorithm = "reference" if _is_reference(options) else "auto"
        found = dk.rnn_backward(dy, kept, dh, dc, algorithm=algorithm, out=result_like(tensors[0]))
        dpeepholes = found.dpeepholes or [None] * len(found.dweights)
        return *found[:3], *[each for own, last in zip(found.dweights, dpeepholes) for each in (*own, last)]

    def predict(self, dy: Tensor, dh: Any, dc: Any, reserve: Any, *tensors: Any, **options: Any) -> Any:
        x, problem = tensors[0], _problem(tensors, options)
        used = [each for own in problem.passes for each in own]
        dweights = [each and x.new_empty(weight.shape) for each, weight in zip(used, tensors[_FIRST_WEIGHT:])]
        return result_like(x), *[each and _allocated(x, each.spec) for each in (problem.h, problem.c)], *dweights


def _allocated(x: Tensor, spec: Any) -> Tensor:
    return result_like(x, spec.shape, order=spec.order, dtype=spec.dtype.torch)


_RNN, _BACKWARD = _Rnn(), _Backward()
