"""The public functions that are no primitives, and arguments that change after a call has seen them."""

import contextlib
import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.core.arrays import unpacked
from dnnkit.dispatch.primitive import PRIMITIVES
from tests.arguments import odd
from tests.arguments.trials import arrays_in, assert_alike, mapped, noting
from tests.profiler.calls import W, X, codes, real

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

CALLS = {
    dk.pack: {"w": codes(4, 8, 3, 3, dtype=np.int8), "outlier_bits": 5},
    dk.channels_last: {"x": W},
    dk.merge_statistics: {"parts": [(real(8), real(8), 5), (real(8) + 1, real(8), 3)]},
    dk.reorder_gates: {"weights": [real(12, 4)], "cell": "gru", "source": "onnx", "target": "pytorch"},
    dk.rnn_weights_from_onnx: {
        "w": real(1, 8, 3),
        "r": real(1, 8, 2),
        "b": real(1, 16),
        "p": real(1, 6),
        "cell": "lstm",
    },
    dk.Activation: {"name": "power", "alpha": 1, "beta": 2, "gamma": 3},
    dk.BatchNormSaved: {"mean": real(8), "variance": real(8), "axes": (0, 2), "eps": 0.5, "constant_statistics": True},
    dk.config: dict.fromkeys(("threads", "workspace_limit", "max_isa", "log")) | {"search": False, "tf32": True},
}
TAKE_ARRAYS = [dk.pack, dk.channels_last, dk.merge_statistics, dk.reorder_gates, dk.rnn_weights_from_onnx]


def named(function):
    return function.__name__


def changed(function, names, change):
    return function(**{name: mapped(change, each) if name in names else each for name, each in CALLS[function].items()})


def test_no_function_is_left_out():
    public = {getattr(dk, name) for name in dk.__all__ if name.islower()}
    assert public - {*PRIMITIVES, *CALLS} == {dk.plan, dk.find}


@pytest.mark.parametrize("function", TAKE_ARRAYS, ids=named)
def test_any_view_gives_the_same_values(function):
    expected = arrays_in(unpacked(function(**CALLS[function])))
    for kind, change in {**odd.VIEWS, "read_only": odd.read_only}.items():
        with noting(kind):
            assert_alike(arrays_in(unpacked(changed(function, CALLS[function], change))), expected)


@pytest.mark.parametrize("function", TAKE_ARRAYS, ids=named)
def test_what_is_no_array_is_refused(function):
    arrays = [name for name, value in CALLS[function].items() if arrays_in(value)]
    for name, (kind, (change, cause)) in itertools.product(arrays, odd.REFUSED.items()):
        with noting(name, kind), pytest.raises(dk.InvalidArgument, match=cause):
            changed(function, [name], change)


@pytest.mark.parametrize("function", CALLS, ids=named)
def test_anything_else_raises_only_our_errors(function):
    for name in CALLS[function]:
        for kind, change in odd.OTHERS.items():
            with noting(name, kind), contextlib.suppress(dk.Error):
                changed(function, [name], change)
        for value in odd.VALUES:
            with noting(name, value), contextlib.suppress(dk.Error):
                function(**CALLS[function] | {name: value})


@pytest.mark.parametrize("function", [dk.plan, dk.find], ids=named)
def test_only_a_whole_call_of_a_primitive_is_planned_or_timed(function):
    for first in (*odd.VALUES, dk.pack, np.matmul):
        with pytest.raises(dk.InvalidArgument, match="must be a primitive"):
            function(first, X)
    for arguments, keywords in ([X], {}), ([X, W, None, 1], {}), ([X, W], {"strides": 1}):
        with pytest.raises(dk.InvalidArgument, match="conv: "):
            function(dk.conv, *arguments, **keywords)


def test_packing_again_keeps_the_kind_of_array():
    packed = dk.pack(torch.ones(4, 4, 1, dtype=torch.int8))
    assert dk.pack(packed, outlier_bits=4).dtype == torch.int8
    with pytest.raises(dk.InvalidArgument, match="outlier_bits"):
        dk.pack(dk.pack(packed, outlier_bits=1), outlier_bits=True)


def test_a_number_is_not_known_by_its_address():
    """Each Fraction is made where the one before was freed."""
    x, mask = np.ones(4, np.float32), np.ones(4, bool)
    found = [dk.dropout_backward(x, mask, Fraction(n - 1, n), algorithm="reference")[0] for n in (2, 4, 8, 16)]
    assert found == [2, 4, 8, 16]


@pytest.mark.parametrize("stride", [lambda: [1, 1], lambda: np.array([1, 1]), lambda: np.array(1)])
def test_an_option_that_is_changed_in_place(stride):
    stride = stride()
    plan = dk.plan(dk.conv, X, W, stride=stride, algorithm="reference")
    expected = dk.conv(X, W, stride=stride, algorithm="reference")
    stride[slice(None) if isinstance(stride, list) else ...] = [2, 2] if np.ndim(stride) else 2
    assert_array_equal(dk.conv(X, W, stride=stride, algorithm="reference"), expected[..., ::2, ::2])
    assert_array_equal(plan(X, odd.tensor(W)), expected)


def test_a_scale_that_is_masked_or_has_no_memory_is_refused():
    scale = np.full(8, 0.5, np.float32)
    for kind in ("masked", "freed_storage", "meta", "sparse"):
        change, cause = odd.REFUSED[kind]
        dk.quantize(X, scale, 0, "int8", axis=1, algorithm="reference")
        with pytest.raises(dk.InvalidArgument, match=f"scale .*{cause}"):
            dk.quantize(X, change(scale), 0, "int8", axis=1, algorithm="reference")


def test_backward_is_refused_after_x_was_overwritten_as_the_residual_too():
    x = X.copy()
    _, saved = dk.batch_norm_training(x, residual=x, out=x, algorithm="reference")
    with pytest.raises(dk.InvalidArgument, match="out=x"):
        dk.batch_norm_backward(X, x, None, saved, algorithm="reference")


def test_numbers_that_float32_cannot_hold_are_refused():
    with pytest.raises(dk.InvalidArgument, match="blend must be finite in float32"):
        dk.conv(X, W, blend=(1e300, 0))
    with pytest.raises(dk.InvalidArgument, match=r"linear.* too large for float32"):
        dk.activate(X, dk.Activation("linear", 1e300))
    with pytest.raises(dk.InvalidArgument, match="eps is 1e-300, which is 0 in float32"):
        dk.batch_norm(X, eps=1e-300, algorithm="reference")


def test_sizes_that_no_machine_holds_are_refused():
    with pytest.raises(dk.InvalidArgument, match=r"the result has shape .* 2\*\*44"):
        dk.adaptive_avg_pool(X, 2**31 - 1)
    with pytest.raises(dk.Unsupported, match="no process can address"):
        dk.conv_backward_data(X[:, :4], W, X.shape, dilation=2**30, padding=2**30, padding_mode="replicate")
