"""PyTorch's recurrent modules. They run on oneDNN or cuDNN wherever PyTorch lets them."""

import functools
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from dnnkit.core.errors import Unsupported
from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.rnn import RnnBackwardWorkload, RnnWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)
LEEWAY = 4  # PyTorch rounds 16-bit states at every step


def forward(workload: RnnWorkload, arrays: Arrays) -> Contender:
    module, (x, states) = _module(workload, arrays), _inputs(workload, arrays)
    call = functools.partial(module, x, states)
    return Contender(
        "module",
        call if workload.training else torch.inference_mode()(call),
        read=lambda returned: _padded(workload, returned[0]).detach(),
        own_rounding=True,
        leeway=LEEWAY,
    )


def backward(workload: RnnBackwardWorkload, arrays: Arrays) -> Contender:
    module, (x, states) = _module(workload, arrays), _inputs(workload, arrays)
    dy, y = _packed(workload, shared(arrays["dy"])), module(x, states)[0]
    leaves = [_values(x), *module.parameters()]

    def read(gradients: Any) -> Any:
        return _padded(workload, PackedSequence(gradients[0], *x[1:]) if workload.network.ragged else gradients[0])

    call = functools.partial(torch.autograd.grad, _values(y), leaves, _values(dy), retain_graph=True)
    return Contender("autograd", call, read=read, own_rounding=True, leeway=LEEWAY)


def _module(workload: RnnWorkload, arrays: Arrays) -> Any:
    problem = workload.network
    if problem.skip_input or workload.peepholes or not problem.linear_before_reset or problem.drops:
        raise Unsupported("has no skip input, peepholes or --reset-first, and draws other dropout masks")
    prepare(workload.device)
    plain = functools.partial(torch.nn.RNN, nonlinearity=workload.cell)
    module = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(workload.cell, plain)(
        *(workload.input[2], workload.hidden, workload.layers),
        **{"bias": workload.biases > 0, "batch_first": workload.batch_first, "bidirectional": workload.bidirectional},
        **{"dtype": workload.dtype.torch, "device": str(workload.device)},
    )
    for theirs, ours in zip(module.all_weights, workload.weights(arrays)):
        for parameter, values in zip(theirs, ours):
            parameter.detach()[...] = 0 if values is None else shared(values)
    module.flatten_parameters()
    return module.train(workload.training)


def _inputs(workload: RnnWorkload, arrays: Arrays) -> tuple[Any, Any]:
    x, (h0, c0) = _packed(workload, shared(arrays["x"]).detach()), (shared(arrays.get(name)) for name in ("h0", "c0"))
    _values(x).requires_grad_(workload.training)
    return x, h0 if c0 is None else (h0, c0)


def _packed(workload: RnnWorkload, sequence: Any) -> Any:
    """Packing and padding happen outside the timing."""
    if workload.lengths is None:
        return sequence
    return pack_padded_sequence(sequence, workload.lengths.tolist(), workload.batch_first, enforce_sorted=False)


def _padded(workload: RnnWorkload, sequence: Any) -> Any:
    return pad_packed_sequence(sequence, workload.batch_first)[0] if workload.network.ragged else sequence


def _values(sequence: Any) -> Any:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


CONFIGURATIONS = {"rnn": (forward,), "rnn_backward": (backward,)}
