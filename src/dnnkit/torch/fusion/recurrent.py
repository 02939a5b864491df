"""PyTorch's recurrent functions on our kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.torch import functional
from dnnkit.torch.functional.dispatching import are_plain
from dnnkit.torch.fusion import packing, records
from dnnkit.torch.fusion.steps import Declined, Step

CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


def call(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    step = Step(function.__name__, function, where=records.present_module())
    try:
        if keywords or len(arguments) != 9 or not _is_usual(arguments[0]):
            raise Declined("its input is not a dense floating tensor on the CPU or a GPU")
        with records.ours([step]):
            return (_ragged if isinstance(arguments[3], list | tuple) else _padded)(CELLS[function], *arguments)
    except (Declined, dk.InvalidArgument, dk.Unsupported) as refusal:
        with records.declined(step.name, str(refusal)):
            return function(*arguments, **keywords)


def _is_usual(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and (x.is_cpu or x.is_cuda) and not x.is_nested


def _padded(
    cell: str,
    x: Tensor,
    states: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    each = 4 if has_biases else 2
    if len(parameters) != each * layers * (1 + bidirectional):
        raise Declined("it has projections")
    states = states if cell == "lstm" else [states]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *parameters))
    packs = not is_recorded and are_plain([x]) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    weights = [_packed_weights(tensor) if packs else tensor for tensor in parameters]
    y, h, c, _ = functional.rnn(
        x.transpose(0, 1) if batch_first else x,  # PyTorch's result lies steps first either way.
        [weights[start : start + each] for start in range(0, len(weights), each)],
        *states,
        cell=cell,
        lengths=lengths,
        bidirectional=bidirectional,
        dropout=dropout,
        training=training,
    )
    y = y.contiguous()
    return y.transpose(0, 1) if batch_first else y, h, *[c] * (cell == "lstm")


def _ragged(cell: str, data: Tensor, batch_sizes: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """A PackedSequence, whose sequences are sorted from the longest."""
    if not are_plain([data]):
        raise Declined("the lengths of a PackedSequence cannot be traced")
    reaches = batch_sizes[:, None] > torch.arange(int(batch_sizes[0]))
    places = reaches.flatten().nonzero()[:, 0].to(data.device)
    x = data.new_zeros(reaches.numel(), data.shape[1]).index_copy(0, places, data).unflatten(0, reaches.shape)
    y, *states = _padded(cell, x, *others, False, reaches.sum(0))  # type: ignore[call-arg]
    return y.flatten(0, 1).index_select(0, places), *states


def _packed_weights(tensor: Tensor) -> Any:
    if tensor.dim() != 2 or not isinstance(tensor, torch.nn.Parameter) or tensor.is_inference():
        return tensor
    return packing.kept(tensor.dtype, [tensor], functools.partial(dk.pack, tensor.detach()))
