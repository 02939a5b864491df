"""The arguments and results of pooling, softmax, activations, LRN and dropout."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk

X = np.random.default_rng(0).standard_normal((2, 3, 4, 6), np.float32)
DY, INDICES, MASK = X[..., :2, :3].copy(), np.zeros((2, 3, 2, 3), np.int64), X > 0

REFUSED = {
    "window of 5 .* do not fit on spatial axis 0 of size 4": lambda out: dk.max_pool(X, 5, ceil_mode=True),
    "window of 2 \\(dilation 7\\)": lambda out: dk.avg_pool(X, 2, dilation=7, padding=1),
    "window must be at least 1": lambda out: dk.avg_pool(X, (2, 0)),
    "stride must be an integer or one for each of 2": lambda out: dk.max_pool(X, 2, stride=(1, 1, 1)),
    "x must have dimensions N, C and 1 to 3": lambda out: dk.max_pool(X[0, 0], 2),
    "x has an empty spatial dimension": lambda out: dk.adaptive_avg_pool(X[:, :, :0]),
    "output_size must be at least 1": lambda out: dk.adaptive_max_pool(X, (0, None)),
    "ceil_mode must be True or False": lambda out: dk.avg_pool(X, 2, ceil_mode=1),
    "x has type int8": lambda out: dk.avg_pool(X.astype(np.int8), 2),
    "x has type int64": lambda out: dk.max_pool(INDICES, 2),
    "blend=.* needs a floating type": lambda out: dk.max_pool(X.astype(np.int8), 2, blend=(2, 0)),
    "index_dtype must be one of int64, int32": lambda out: dk.max_pool(X, 2, index_dtype="uint8"),
    "index_dtype must be int64 for a plane of 4294967296": lambda out: dk.max_pool(
        np.broadcast_to(X[:1, :1, :1, :1], (1, 1, 2**16, 2**16)), 2, return_indices=True, index_dtype="int32"
    ),
    "out must have shape \\(2, 3, 2, 3\\)": lambda out: dk.max_pool(X, 2, out=out),
    "indices has type float32": lambda out: dk.max_pool_backward(DY, DY, X.shape, 2, out=out),
    "indices must have the shape of dy": lambda out: dk.max_pool_backward(DY, INDICES[:1], X.shape, 2, out=out),
    "indices must be an array, got None": lambda out: dk.max_pool_backward(DY, None, X.shape, 2, out=out),
    "dy must have shape \\(2, 3, 1, 2\\)": lambda out: dk.avg_pool_backward(DY, X.shape, 3, out=out),
    "not those of x_shape": lambda out: dk.adaptive_avg_pool_backward(DY, (2, 3, 4), out=out),
    "axis must be from -4 to 3 .* got 4": lambda out: dk.softmax(X, 4, out=out),
    "axis must be from -1 to 0 .* got 1": lambda out: dk.log_softmax(X[0, 0, 0]),
    "axis names a dimension twice": lambda out: dk.softmax(X, (1, -3), out=out),
    "axis must be an integer or a tuple": lambda out: dk.softmax(X, (), out=out),
    "y has type float64": lambda out: dk.softmax_backward(X, X.astype(float), out=out),
    "out overlaps y": lambda out: dk.softmax_backward(X, out, out=out),
    "activation must be one of identity, relu, .*; got 'swish'": lambda out: dk.activate(X, "swish", out=out),
    "from_output=True cannot serve .*gelu": lambda out: dk.activate_backward(X, X, "gelu", from_output=True, out=out),
    "from_output=True cannot serve .*alpha=-1": lambda out: dk.activate_backward(
        X, X, dk.Activation("leaky_relu", -1), from_output=True, out=out
    ),
    "x must have the shape of dy": lambda out: dk.activate_backward(X, X[:1], "relu", out=out),
    "x comes from dk.pack": lambda out: dk.activate(dk.pack(X), "relu", out=out),
    "blend=.* needs out=": lambda out: dk.activate(X, "relu", blend=(1, 1)),
    "size must be at least 1": lambda out: dk.lrn(X, 0, out=out),
    "k must be from 1e-30": lambda out: dk.lrn(X, 3, k=0, out=out),
    "alpha must be from 0": lambda out: dk.lrn(X, 3, alpha=-1, out=out),
    "region must be one of across, within": lambda out: dk.lrn(X, 3, region="cross", out=out),
    "extra must be one of before, after": lambda out: dk.lrn_backward(X, X, 2, extra="left", out=out),
    "out overlaps x": lambda out: dk.lrn(out, 3, out=out),
    "p must be from 0 to 1, got 1.5": lambda out: dk.dropout(X, 1.5, out=out),
    "p must be from 0 to 1, got -0.1": lambda out: dk.dropout_backward(X, MASK, -0.1, out=out),
    "p must be a number, got nan": lambda out: dk.dropout(X, np.nan, out=out),
    "seed must be at least 0": lambda out: dk.dropout(X, 0.5, seed=-1, out=out),
    "offset must be an integer": lambda out: dk.dropout(X, 0.5, offset=1.0, out=out),
    "generator must be one of philox, xorwow": lambda out: dk.dropout(X, 0.5, generator="mt", out=out),
    "mask has type uint8": lambda out: dk.dropout(X, 0.5, mask=MASK.view(np.uint8), out=out),
    "mask must have the shape of dy": lambda out: dk.dropout_backward(X, MASK[0], 0.5, out=out),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name_before_anything_is_written(message):
    out = np.full_like(X, 7)
    with pytest.raises(dk.InvalidArgument, match=message):
        REFUSED[message](out)
    assert (out == 7).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_kind_and_the_layout_of_the_first_argument(memory_format):
    x = torch.from_numpy(X).contiguous(memory_format=memory_format)
    pooled, dropped = dk.max_pool(x, 2, return_indices=True), dk.dropout(x, 0.5)
    results = *pooled, *dropped, dk.softmax(x), dk.lrn(x, 3), dk.max_pool_backward(*pooled, x.shape, 2)
    assert all(each.is_contiguous(memory_format=memory_format) for each in results)
    assert (pooled.indices.dtype, dropped.mask.dtype) == (torch.int64, torch.bool)


def test_reversed_and_broadcast_views():
    calls = (dk.max_pool, 2), (dk.avg_pool, 3), (dk.softmax,), (dk.activate, "tanh"), (dk.lrn, 3)
    for view in (X[::-1, ::-1, :, ::-1], np.broadcast_to(X[:1, :, :1], X.shape), np.broadcast_to(X[..., :1], X.shape)):
        for function, *arguments in calls:
            assert_allclose(function(view, *arguments), function(view.copy(), *arguments), rtol=1e-5, atol=1e-6)
        assert_array_equal(dk.dropout(view, 0.5, seed=1), dk.dropout(view.copy(), 0.5, seed=1))


def test_without_a_seed_every_call_draws_a_new_mask_and_so_does_a_plan():
    plan = dk.plan(dk.dropout, X, 0.5)
    masks = [plan(X).mask, plan(X).mask, dk.dropout(X, 0.5).mask, dk.dropout(X, 0.5).mask]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert_array_equal(plan(X, seed=4, offset=9), dk.dropout(X, 0.5, seed=4, offset=9))


@pytest.mark.parametrize("generator", ["philox", "xorwow"])
def test_pieces_with_their_offsets_give_the_mask_of_the_whole(generator):
    options = {"seed": 2**64 - 1, "generator": generator}
    pieces = [dk.dropout(sample, 0.4, offset=n * sample.size, **options).mask for n, sample in enumerate(X)]
    assert_array_equal(pieces, dk.dropout(dk.channels_last(X), 0.4, **options).mask)
