"""The public functions of recurrent layers."""

from collections.abc import Sequence
from typing import Any

from dnnkit.core.errors import InvalidArgument
from dnnkit.ops.rnn import algorithms, arguments, parsing, reference, results, sampling
from dnnkit.ops.rnn.results import RnnGradients, RnnResult, RnnSaved
from dnnkit.ops.rnn.stacked import Stacked


def rnn(
    x: Any,
    weights: Sequence[Sequence[Any]],
    h0: Any = None,
    c0: Any = None,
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
    out: Any = None,
) -> RnnResult:
    """Run a recurrent network over `x`, and give (y, h, c, saved): the last layer's outputs and the final states.

    x: T, N, C, or with `batch_first` N, T, C. y is laid out like it, and `out` receives y.
    weights: (w_ih, w_hh, b_ih, b_hh) for each layer and direction, as in `torch.nn.LSTM.all_weights`. Either bias may
        be None, or both left out. A matrix from `dk.pack` is rearranged once instead of on every call.
    h0, c0: layers * directions, N, hidden; zeros by default. h and c have their type, which may be float32 beside a
        16-bit x, so that a stream fed in pieces loses nothing between them.
    cell: "relu", "tanh", "lstm" or "gru". Only an LSTM has c.
    lengths: of each sequence, in any order. y is 0 past a length, and h and c are those of the last real step.
    skip_input: the first layer adds x itself to every gate, and its w_ih is not read.
    peepholes: for each layer and direction of an LSTM, an array of 3 * hidden or 3, hidden, for the gates i, f and o.
    linear_before_reset: False gives ONNX's default GRU, which resets h before it meets w_hh.
    dropout, seed: as for `dk.dropout`, on the outputs of every layer but the last, and only in training.
    training: whether to give `saved`, for `dk.rnn_backward`.
    algorithm: "auto", "standard", "persistent" or "reference".
    """
    return RNN.invoke(locals())


def rnn_backward(
    dy: Any, saved: RnnSaved, dh: Any = None, dc: Any = None, *, algorithm: str = "auto", out: Any = None
) -> RnnGradients:
    """The gradients (dx, dh0, dc0, dweights), from those of y, h and c. `out` receives dx.

    dweights has the form of the forward call's weights, with None for a weight that was not used. The result's
    attribute `dpeepholes` has the form of the peepholes.
    """
    return BACKWARD.invoke(locals())


def _flatten_backward(given: dict[str, Any]) -> dict[str, Any]:
    saved = given["saved"]
    if saved is None:
        raise InvalidArgument("saved is None, as from an inference call; pass training=True to dk.rnn")
    if not isinstance(saved, RnnSaved):
        raise InvalidArgument(f"saved must be the last result of dk.rnn, got a {type(saved).__name__}")
    if saved._reserve is None and str(given["algorithm"]).lower() != "reference":
        # The reference saved nothing, so the device's kernels run the forward pass for themselves.
        saved._reserve = RNN.call(*RNN.sort(saved._flat | {"algorithm": "auto"})).results["reserve"]
    return given | saved._flat | {"reserve": saved._reserve}


RNN = Stacked(
    function=rnn,
    arrays=("x", "h0", "c0", "out"),
    options=("network", "algorithm"),
    parameters=("lengths", "dropout", "seed"),
    may_be_out=(),
    bundles=("weights", "peepholes"),
    flatten=arguments.flatten,
    parse=parsing.forward,
    assemble=results.of_forward,
    reference=reference.forward,
    expect=sampling.forward,
    algorithms=algorithms.ALGORITHMS,
    algorithm_names=algorithms.NAMES,
)
BACKWARD = Stacked(
    function=rnn_backward,
    forward=RNN,
    arrays=("dy", "dh", "dc", "reserve", *RNN.arrays),
    options=RNN.options,
    parameters=RNN.parameters,
    may_be_out=(),
    bundles=("saved",),
    flatten=_flatten_backward,
    parse=parsing.backward,
    assemble=results.of_backward,
    reference=reference.backward,
    expect=sampling.backward,
    algorithms=algorithms.ALGORITHMS,
    algorithm_names=algorithms.NAMES,
)
