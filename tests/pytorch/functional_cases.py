"""Calls of `dnnkit.torch.functional`, each beside the same thing in PyTorch's own operations."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as theirs
from torch.utils._pytree import tree_leaves

import dnnkit as dk
import dnnkit.torch.functional as ours
from tests.effort import THOROUGH

HAS_CARD = torch.cuda.is_available()

slow = pytest.mark.skipif(not (THOROUGH or HAS_CARD), reason="compiles too much for the usual run")


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    shapes: tuple  # of the arguments, all of which get gradients
    twice: bool = False  # whether it has a second derivative
    usual: bool = True  # whether the usual run takes it: each case compiles kernels of its own


def tensors(shapes, device, dtype=torch.float64, *, channels_last=True):
    random = torch.Generator().manual_seed(len(shapes))
    made = [torch.randn(shape, generator=random, dtype=torch.float64).to(device, dtype) for shape in shapes]
    made = [dk.channels_last(each) if channels_last and each.dim() > 3 else each for each in made]
    return [each.requires_grad_() for each in made]


def results_of(function, arguments):
    return [each for each in tree_leaves(function(*arguments)) if each is not None]


def with_gradients(function, arguments):
    results = results_of(function, arguments)
    recorded = [each for each in results if each.requires_grad]
    weights = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in recorded]
    return [*results, *torch.autograd.grad(recorded, arguments, weights)]


def assert_all_close(found, expected, tolerance=1e-11):
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    for one, other in zip(found, expected):
        one, other = one.detach().double(), other.detach().double()
        assert (one - other).norm() <= tolerance * other.norm()


def _constants(x):
    variance = torch.linspace(0.5, 2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    return variance - 1, variance


def _given_statistics(x, scale, shift, residual):
    mean, variance = _constants(x)
    return ours.batch_norm(x, scale, shift, mean=mean, variance=variance, residual=residual, activation="silu")


def _training(x, scale, shift, residual):
    mean, variance = _constants(x)
    running = {"running_mean": mean, "running_variance": variance, "momentum": 0.3}
    y, _ = ours.batch_norm_training(x, scale, shift, **running, residual=residual, activation="relu")
    return y, mean, variance


def _their_training(x, scale, shift, residual):
    mean, variance = _constants(x)
    return (theirs.batch_norm(x, mean, variance, scale, shift, True, 0.3) + residual).relu(), mean, variance


def _per_activation(x, scale):
    y, saved = ours.batch_norm_training(x, scale, axes=0, activation=dk.Activation("leaky_relu", 0.2))
    return y, saved.mean, saved.variance, saved.inv_std


def _their_per_activation(x, scale):
    variance, mean = torch.var_mean(x, 0, correction=0)
    inv_std = (variance + 1e-5).rsqrt()
    return theirs.leaky_relu((x - mean) * inv_std * scale, 0.2), mean.detach(), variance.detach(), inv_std.detach()


def _their_dropout(x):
    mask = dk.dropout(x.detach(), 0.25, seed=2**63 + 5, offset=3).mask
    return x * mask / 0.75, mask


def _passes(weights, size):
    return [weights[start : start + size] for start in range(0, len(weights), size)]


def _their_gru(x, *weights):
    """Of sequences with the lengths 2, 3 and 1."""
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [2, 3, 1], batch_first=True, enforce_sorted=False)
    h0 = x.new_zeros(2, 3, 2)
    y, h = torch.gru(packed.data, packed.batch_sizes, h0, weights, False, 1, 0.0, True, True)
    padded, _ = torch.nn.utils.rnn.pad_packed_sequence(packed._replace(data=y), batch_first=True)
    return padded, h[:, packed.unsorted_indices]


def _their_peepholes(x, w_hh, peepholes):
    h = c = x.new_zeros(x.shape[1:])
    for step in x:
        i, f, g, o = (step + each for each in (h @ w_hh.T).chunk(4, 1))
        c = (f + peepholes[1] * c).sigmoid() * c + (i + peepholes[0] * c).sigmoid() * g.tanh()
        h = (o + peepholes[2] * c).sigmoid() * c.tanh()
    return h[None]


IMAGE = 2, 3, 5, 4
STRIDED = {"stride": 2, "padding": 1}

CASES = {
    "conv": Case(
        lambda x, w, b, r: ours.conv(x, w, b, **STRIDED, residual=r, activation="relu"),
        lambda x, w, b, r: (theirs.conv2d(x, w, b, **STRIDED) + r).relu(),
        (IMAGE, (4, 3, 3, 3), (4,), (2, 4, 3, 2)),
        twice=True,
    ),
    "conv_whose_output_hides_the_slope": Case(
        lambda x, w: ours.conv(x, w, **STRIDED, activation="gelu"),
        lambda x, w: theirs.gelu(theirs.conv2d(x, w, **STRIDED)),
        (IMAGE, (4, 3, 3, 3)),
    ),
    "conv_grouped_and_reflected": Case(
        lambda x, w: ours.conv(x, w, padding=[(2, 1)], dilation=2, groups=2, padding_mode="reflect"),
        lambda x, w: theirs.conv1d(theirs.pad(x, (2, 1), "reflect"), w, dilation=2, groups=2),
        ((2, 4, 6), (6, 2, 2)),
        twice=True,
        usual=False,
    ),
    "conv_same_in_3d": Case(
        lambda x, w: ours.conv(x, w, padding="same", activation="tanh"),
        lambda x, w: theirs.conv3d(x, w, padding="same").tanh(),
        ((1, 2, 3, 4, 3), (3, 2, 3, 1, 3)),
        usual=False,
    ),
    "conv_transpose": Case(
        lambda x, w, b: ours.conv_transpose(x, w, b, **STRIDED, output_padding=(0, 1), activation="relu"),
        lambda x, w, b: theirs.conv_transpose2d(x, w, b, **STRIDED, output_padding=(0, 1)).relu(),
        ((2, 4, 3, 2), (4, 3, 3, 3), (3,)),
        twice=True,
    ),
    "matmul_as_a_linear_layer": Case(
        lambda a, w, b: ours.matmul(a, w.T, b, activation="relu"),
        lambda a, w, b: theirs.linear(a, w, b).relu(),
        ((2, 3, 4), (5, 4), (5,)),
        twice=True,
    ),
    "matmul_broadcast": Case(ours.matmul, torch.matmul, ((2, 1, 3, 4), (3, 4, 2)), twice=True, usual=False),
    "matmul_from_a_vector": Case(ours.matmul, torch.matmul, ((4,), (3, 4, 2)), twice=True, usual=False),
    "matmul_by_a_vector": Case(ours.matmul, torch.matmul, ((2, 3, 4), (4,)), twice=True, usual=False),
    "matmul_of_vectors": Case(ours.matmul, torch.matmul, ((4,), (4,)), twice=True, usual=False),
    "im2col": Case(
        lambda x: ours.im2col(x, 3, **STRIDED, order="unfold"),
        lambda x: theirs.unfold(x, 3, **STRIDED),
        (IMAGE,),
        twice=True,
    ),
    "im2col_group_first": Case(
        lambda x: ours.im2col(x, [2]),
        lambda x: x.unfold(3, 2, 1).permute(1, 0, 3, 4, 2).flatten(3).flatten(1, 2),
        (IMAGE,),
        twice=True,
        usual=False,
    ),
    "col2im": Case(
        lambda columns: ours.col2im(columns, (columns.shape[0], *IMAGE[1:]), 3, **STRIDED, order="unfold"),
        lambda columns: theirs.fold(columns, IMAGE[2:], 3, **STRIDED),
        ((2, 27, 6),),
        twice=True,
    ),
    "batch_norm": Case(
        _given_statistics,
        lambda x, scale, shift, r: theirs.silu(theirs.batch_norm(x, *_constants(x), scale, shift) + r),
        (IMAGE, (3,), (3,), IMAGE),
    ),
    "batch_norm_training": Case(_training, _their_training, (IMAGE, (3,), (3,), IMAGE)),
    "batch_norm_without_activation": Case(
        lambda x, r: ours.batch_norm(x, residual=r),
        lambda x, r: theirs.batch_norm(x, None, None, training=True) + r,
        (IMAGE, IMAGE),
        usual=False,
    ),
    "batch_norm_per_activation": Case(_per_activation, _their_per_activation, ((5, 3, 2, 4), (3, 2, 4)), usual=False),
    "max_pool": Case(
        lambda x: ours.max_pool(x, 3, **STRIDED, ceil_mode=True),
        lambda x: theirs.max_pool2d(x, 3, **STRIDED, ceil_mode=True),
        (IMAGE,),
    ),
    "adaptive_max_pool": Case(
        lambda x: ours.adaptive_max_pool(x, (2, None), return_indices=True),
        lambda x: theirs.adaptive_max_pool2d(x, (2, None), return_indices=True),
        (IMAGE,),
    ),
    "avg_pool": Case(
        lambda x: ours.avg_pool(x, 2, padding=1, count_padding=False),
        lambda x: theirs.avg_pool2d(
            x.contiguous(), 2, padding=1, count_include_pad=False
        ),  # or its GPU gradient is wrong
        (IMAGE,),
        twice=True,
    ),
    "avg_pool_in_3d": Case(
        lambda x: ours.avg_pool(x, 2), lambda x: theirs.avg_pool3d(x, 2), ((*IMAGE, 2),), twice=True, usual=False
    ),
    "adaptive_avg_pool": Case(ours.adaptive_avg_pool, lambda x: theirs.adaptive_avg_pool2d(x, 1), (IMAGE,), twice=True),
    "softmax": Case(ours.softmax, lambda x: x.softmax(1), (IMAGE,)),
    "log_softmax": Case(
        lambda x: ours.log_softmax(x, (1, 2)), lambda x: x.flatten(1).log_softmax(1).view_as(x), ((2, 3, 4),)
    ),
    "activate": Case(lambda x: ours.activate(x, "relu"), torch.relu, (IMAGE,), twice=True),
    "lrn": Case(
        lambda x: ours.lrn(x, 2, alpha=0.5), lambda x: theirs.local_response_norm(x.contiguous(), 2, 0.5), (IMAGE,)
    ),
    "dropout": Case(lambda x: ours.dropout(x, 0.25, seed=2**63 + 5, offset=3), _their_dropout, (IMAGE,), twice=True),
    "lstm": Case(
        lambda x, h0, c0, *weights: ours.rnn(x, _passes(weights, 4), h0, c0, cell="lstm"),
        lambda x, h0, c0, *weights: torch.lstm(x, (h0, c0), weights, True, 2, 0.0, True, False, False),
        ((3, 4, 2), (2, 4, 2), (2, 4, 2), *[(8, 2), (8, 2), (8,), (8,)] * 2),
    ),
    "ragged_gru": Case(
        lambda x, *weights: ours.rnn(
            x, _passes(weights, 2), cell="gru", lengths=[2, 3, 1], bidirectional=True, batch_first=True
        ),
        _their_gru,
        ((3, 3, 4), *[(6, 4), (6, 2)] * 2),
        usual=False,
    ),
    "last_state_with_peepholes": Case(
        lambda x, w_hh, p: ours.rnn(x, [(None, w_hh)], cell="lstm", skip_input=True, peepholes=[p]).h,
        _their_peepholes,
        ((3, 4, 2), (8, 2), (3, 2)),
        usual=False,
    ),
}


def cases(wanted=lambda case: True):
    chosen = [pytest.param(c, id=name, marks=() if c.usual else slow) for name, c in CASES.items() if wanted(c)]
    return pytest.mark.parametrize("case", chosen)


def codes(shape, dtype, device):
    values = (torch.arange(math.prod(shape)) * 37 % 101).view(shape).to(device, dtype)
    return dk.channels_last(values) if values.dim() > 3 else values


def integer_calls(device):
    """By name: the tensors, and the other arguments."""
    x, w = codes(IMAGE, torch.uint8, device), codes((4, 3, 3, 3), torch.int8, device)
    scales = {"x_scale": 0.5, "x_zero_point": 3, "w_scale": [0.1, 0.2, 0.3, 0.4], "y_scale": 90.0}
    each_channel = torch.tensor([0.5, 1, 2], device=device)
    return {
        "quantize": ([x.float()], {"scale": each_channel, "zero_point": 1, "dtype": torch.int8, "axis": 1}),
        "dequantize": ([x], {"scale": 0.25, "zero_point": 7}),
        "integer_conv": ([x, w], {"padding": "same", "stride": 2, "x_zero_point": 3}),
        "quantized_conv": ([x, w], {**STRIDED, **scales, "activation": "relu"}),
        "quantized_matmul": (
            [x[0], codes((4, 4), torch.int8, device)],
            scales | {"y_dtype": "float32", "y_scale": None},
        ),
    }
