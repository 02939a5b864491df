"""What the gradients of convolution, and its transpose, accept, give and refuse."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import dnnkit as dk


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W, DY = ones(2, 4, 9, 9), ones(6, 4, 3, 3), ones(2, 6, 4, 4)  # at stride 2
DATA, WEIGHTS = dk.conv_backward_data, dk.conv_backward_weights


def test_results_are_laid_out_like_dy_and_weight_gradients_are_contiguous():
    for layout in (torch.contiguous_format, torch.channels_last):
        x, w, dy = (torch.from_numpy(each).to(memory_format=layout) for each in (X, W, DY))
        assert DATA(dy, w, x.shape, stride=2).is_contiguous(memory_format=layout)
        assert dk.conv_transpose(dy, w, stride=2).is_contiguous(memory_format=layout)
        assert dk.conv_transpose_backward_data(x, w, stride=2).is_contiguous(memory_format=layout)
        assert WEIGHTS(dy, x, w.shape, stride=2).is_contiguous()
        assert dk.conv_transpose_backward_weights(x, dy, w.shape, stride=2).is_contiguous()
        assert dk.conv_backward_bias(dy).tolist() == [32] * 6


def test_a_blend_accumulates_gradients():
    for function, arguments in ((DATA, (DY, W, X.shape)), (WEIGHTS, (DY, X, list(W.shape)))):
        once = function(*arguments, stride=2)
        assert (function(*arguments, stride=2, out=once.copy(), blend=(1, 1)) == 2 * once).all()


def test_a_plan_takes_the_arrays_alone_or_with_the_shape_that_it_was_planned_with():
    for function, *arrays, shape in ((DATA, DY, W, X.shape), (WEIGHTS, DY, X, W.shape)):
        plan, expected = dk.plan(function, *arrays, shape, stride=2), function(*arrays, shape, stride=2)
        assert plan.output_shape == shape
        np.testing.assert_array_equal(plan(*arrays), expected)
        np.testing.assert_array_equal(plan(*arrays, shape), expected)
        with pytest.raises(dk.InvalidArgument, match="takes only its arrays"):
            plan(*arrays, (1, *shape[1:]))


@pytest.mark.parametrize(
    ("name", "meant"), [("algo_0", "gemm"), ("ALGO_1", "direct"), ("Winograd_Nonfused", "winograd"), ("FFT", "fft")]
)
def test_other_names_of_algorithms(name, meant):
    dy = ones(2, 6, 7, 7)
    for call in ((dk.conv, X, W), (DATA, dy, W, X.shape), (WEIGHTS, dy, X, W.shape), (dk.conv_transpose, dy, W)):
        assert dk.plan(*call, algorithm=name).algorithm == meant


@pytest.mark.parametrize(
    ("call", "options", "reason"),
    [
        ((DATA, DY, W, X.shape), {"algorithm": "winograd", "stride": 2}, "stride of 1 in this direction, got (2, 2)"),
        ((DATA, DY, W, X.shape), {"algorithm": "fft", "stride": 2}, "stride of 1 in this direction, got (2, 2)"),
        ((DATA, ones(2, 6, 5, 5), W, X.shape), {"algorithm": "winograd", "dilation": 2}, "axes, got (2, 2)"),
        ((WEIGHTS, ones(2, 6, 3, 3), X, W.shape), {"algorithm": "winograd", "stride": 3}, "stride of (3, 3)"),
        ((WEIGHTS, ones(2, 6, 1, 1), X, (6, 4, 9, 9)), {"algorithm": "winograd"}, "got (9, 9)"),
        ((dk.conv, X, ones(6, 4, 1, 1)), {"algorithm": "fft"}, "more than one tap, got (1, 1)"),
        ((dk.conv, X, W), {"algorithm": "fft", "dilation": 400, "padding": 400}, "spans (801, 801)"),
    ],
)
def test_an_algorithm_that_does_not_apply_says_why(call, options, reason):
    with pytest.raises(dk.Unsupported, match=re.escape(reason)):
        dk.plan(*call, **options)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ((DATA, DY, W, (2, 4, 12, 8)), {}, "(2, 4, 10, 9) would"),
        ((DATA, DY, W, (3, 5, 9, 9)), {}, "(2, 4, 9, 9) would"),
        ((DATA, DY, W, (9, 9)), {}, "(2, 4, 9, 9) would"),
        ((DATA, DY, W, X.shape), {"padding": "same"}, "(2, 4, 8, 8) would"),
        ((DATA, DY, W, X.shape), {"padding": 9}, "and no other would"),
        ((DATA, DY, W, 9), {}, "x_shape must be a sequence"),
        ((DATA, DY, W, (2, 4, 9.5, 9)), {}, "each size in x_shape must be an integer"),
        ((DATA, DY[:, :5], W, X.shape), {}, "dy has 5 channels"),
        ((DATA, DY, W.astype(float), X.shape), {}, "w has type float64, but dy has type float32"),
        ((DATA, dk.pack(DY), W, X.shape), {}, "dy comes from dk.pack"),
        ((DATA, DY, W, X.shape), {"groups": 4}, "groups=4 does not divide"),
        ((DATA, DY, W, X.shape), {"out": ones(2, 4, 10, 10)}, "out must have shape (2, 4, 9, 9)"),
        ((DATA, DY, W, X.shape), {"blend": (1, 1)}, "needs out="),
        ((DATA, DY, W, X.shape), {"algorithm": "algo_3"}, "got 'algo_3'"),
        ((WEIGHTS, DY, X, (6, 4, 5, 1)), {}, "(6, 4, 3, 2) would"),
        ((WEIGHTS, DY, X, (4, 6, 3, 3)), {"groups": 2}, "(6, 2, 3, 3) would"),
        ((WEIGHTS, DY, X, W.shape), {"dilation": 2}, "(6, 4, 2, 2) would"),
        ((WEIGHTS, DY, X, W.shape), {"padding": "same"}, "and no other would"),
        ((WEIGHTS, DY[:1], X, W.shape), {}, "same rank and batch"),
        ((WEIGHTS, DY, X, W.shape), {"out": W.astype(float)}, "out has type float64"),
        ((dk.conv_transpose, X, W), {}, "x has 4 channels, but w of shape (6, 4, 3, 3) expects 6"),
        ((dk.conv_transpose, DY, W, ones(6)), {}, "bias must have shape (4,)"),
        ((dk.conv_transpose, DY, W), {"output_padding": 2}, "less than the stride (2) or the dilation (1), got 2"),
        ((dk.conv_transpose, DY, W), {"output_padding": -1}, "output_padding must be at least 0"),
        ((dk.conv_transpose, DY, W), {"output_padding": 1, "padding": "same"}, "output_padding must be 0"),
        ((dk.conv_transpose, DY, W), {"padding": 5}, "padding=5 leaves no cell"),
        ((dk.conv_transpose_backward_data, X[..., :8], W), {}, "(2, 4, 9, 7) would"),
        ((dk.conv_transpose_backward_weights, X, DY, (6, 4, 2, 2)), {}, "(6, 4, 3, 3) would"),
    ],
)
def test_bad_input_is_refused_by_name(call, options, message):
    with pytest.raises(dk.InvalidArgument, match=re.escape(message)):
        call[0](*call[1:], stride=2, **options)


def test_out_may_not_be_an_input():
    dy, w = ones(1, 4, 5, 5), ones(4, 4, 1, 1)
    with pytest.raises(dk.InvalidArgument, match="out overlaps dy"):
        DATA(dy, w, dy.shape, out=dy)
    with pytest.raises(dk.InvalidArgument, match="out overlaps dy"):
        dk.conv_backward_bias(dy, out=dy[0, :, 0, 0])


def test_a_first_call_loads_no_algorithm_that_cannot_win(tmp_path):
    script = "import sys, numpy, dnnkit; a = numpy.ones((1, 1, 3, 3)); dnnkit.conv(a, a); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "DNNKIT_CACHE_DIR": str(tmp_path)}
    loaded = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    algorithms = {"winograd", "gemm", "fft"}
    assert algorithms & {name.removeprefix("dnnkit.ops.conv.cpu.") for name in loaded.split()} == {"winograd"}
