"""A small call of every primitive, and some that differ from it in kind."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import dnnkit as dk
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample


class Call(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)


def real(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).uniform(0.5, 1.5, shape).astype(dtype)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def saved(x, **options):
    return dk.batch_norm_training(x, real(8), real(8), algorithm="reference", **options)[1]


X, W, DY = dk.channels_last(real(2, 8, 6, 6)), real(4, 8, 3, 3), dk.channels_last(real(2, 4, 4, 4))
HALF = X.astype(np.float16)
SCALES = {"x_scale": 0.02, "x_zero_point": 3, "w_scale": 0.001, "y_scale": 0.1, "y_zero_point": 128}
CODINGS = {f"{name}_scale": 0.1 for name in "aby"} | {f"{name}_zero_point": 3 for name in "aby"}
UP = {"stride": 2, "padding": 1, "output_padding": 1}
STEPS, LSTM, RELU = real(3, 4, 8), [(real(32, 8), dk.pack(real(32, 8)), real(32), None)] * 2, [(real(8, 8),) * 2] * 2
TRAINING = {"training": True, "dropout": 0.25, "algorithm": "reference"}

CALLS = {
    "conv": call(dk.conv, X, dk.pack(W), real(4), activation="gelu"),
    "conv_on_views": call(
        dk.conv, X[:, :, ::-1], np.broadcast_to(W[:1], W.shape), out=real(2, 9, 4, 4)[:, 1:5], blend=(2, 0.5)
    ),
    "conv_of_no_images": call(dk.conv, X[:0], W, padding="same", stride=2, padding_mode="reflect"),
    "conv_backward_data": call(dk.conv_backward_data, DY, W, X.shape),
    "conv_backward_weights": call(dk.conv_backward_weights, DY, X, W.shape),
    "conv_backward_weights_in_float32": call(
        dk.conv_backward_weights, DY.astype(np.float16), HALF, W.shape, out=real(*W.shape), blend=(1, 1)
    ),
    "conv_backward_bias": call(dk.conv_backward_bias, DY),
    "conv_transpose": call(dk.conv_transpose, DY, W, real(8), **UP),
    "conv_transpose_same": call(dk.conv_transpose, real(1, 4, 5), real(4, 2, 1), stride=3, padding="same"),
    "conv_transpose_backward_data": call(dk.conv_transpose_backward_data, real(2, 8, 8, 8), W, **UP),
    "conv_transpose_backward_weights": call(dk.conv_transpose_backward_weights, real(2, 8, 8, 8), DY, W.shape, **UP),
    "integer_conv": call(dk.integer_conv, codes(2, 8, 6, 6), codes(4, 8, 3, 3, dtype=np.int8), x_zero_point=3),
    "quantized_conv": call(
        dk.quantized_conv,
        *(codes(2, 8, 6, 6), dk.pack(codes(4, 8, 3, 3, dtype=np.int8), outlier_bits=5), codes(4, dtype=np.int32)),
        **SCALES,
        accumulate="int16",
        activation="silu",
    ),
    "quantized_matmul": call(dk.quantized_matmul, codes(2, 5, 16), codes(16, 8, dtype=np.int8), **SCALES),
    "quantize": call(dk.quantize, X, real(8) / 50, 3, "int8", axis=1),
    "dequantize": call(dk.dequantize, codes(), 0.5, 3),
    "im2col": call(dk.im2col, X.astype(ml_dtypes.bfloat16), 3, padding=1, pad_value=2.0),
    "col2im": call(dk.col2im, real(2, 72, 16), X.shape, 3, order="unfold"),
    "batch_norm": call(dk.batch_norm, X, real(8), real(8), mean=real(8), variance=real(8)),
    "batch_norm_training": call(
        dk.batch_norm_training, X, running_mean=real(8), running_variance=real(8), activation="relu", out=X.copy("K")
    ),
    "batch_norm_training_in_parts": call(dk.batch_norm_training, X, statistics=(real(8), real(8), 500)),
    "batch_norm_backward": call(dk.batch_norm_backward, X, X, real(8), saved(X, activation="relu", residual=X)),
    "batch_norm_backward_recomputed": call(dk.batch_norm_backward, X, HALF),
    "batch_norm_statistics": call(dk.batch_norm_statistics, X, axes=(0, 1)),
    "batch_norm_backward_sums": call(dk.batch_norm_backward_sums, X, X, saved(X, activation="silu")),
    "max_pool": call(dk.max_pool, X, 3, stride=2, padding=[(1, 0), (0, 1)], return_indices=True, index_dtype="int32"),
    "max_pool_of_codes": call(dk.max_pool, codes(2, 8, 6, 6), 2, dilation=2, ceil_mode=True),
    "max_pool_backward": call(dk.max_pool_backward, DY, np.zeros(DY.shape, np.int64), (2, 4, 8, 8), 2),
    "avg_pool": call(dk.avg_pool, X, 3, stride=1, count_padding=False, out=real(2, 8, 4, 4), blend=(2, 0.5)),
    "avg_pool_backward": call(dk.avg_pool_backward, DY, (2, 4, 8, 8), 3, stride=2, padding="same"),
    "adaptive_max_pool": call(dk.adaptive_max_pool, X, propagate_nan=False),
    "adaptive_max_pool_backward": call(dk.adaptive_max_pool_backward, DY, np.zeros(DY.shape, np.int32), (2, 4, 7, 7)),
    "adaptive_avg_pool": call(dk.adaptive_avg_pool, HALF, (4, None)),
    "adaptive_avg_pool_backward": call(dk.adaptive_avg_pool_backward, DY, (2, 4, 7, 7)),
    "softmax": call(dk.softmax, X),
    "softmax_backward": call(dk.softmax_backward, X, X, (1, 2, 3)),
    "log_softmax": call(dk.log_softmax, real(3, 4, 50), -1),
    "log_softmax_backward": call(dk.log_softmax_backward, X, X),
    "activate": call(dk.activate, X, dk.Activation("clip", 0.75), propagate_nan=False),
    "activate_backward": call(dk.activate_backward, X, X, "tanh", from_output=True),
    "lrn": call(dk.lrn, X, 4, alpha=2, extra="after"),
    "lrn_backward": call(dk.lrn_backward, X, X, 3, alpha=1, beta=0.6, region="within"),
    "dropout": call(dk.dropout, X, 0.25, generator="xorwow"),
    "dropout_by_a_mask": call(dk.dropout, X, 0.25, mask=X > 1),
    "matmul": call(dk.matmul, real(2, 5, 16), dk.pack(real(16, 8)), real(8), activation="relu"),
    "matmul_of_a_row": call(dk.matmul, real(16), real(8, 16).T, out=real(8), blend=(2, 0.5)),
    "rnn": call(dk.rnn, STEPS, LSTM, real(2, 4, 8), cell="lstm", lengths=[3, 0, 1, 2], bidirectional=True),
    "rnn_backward": call(dk.rnn_backward, STEPS, dk.rnn(STEPS, RELU, cell="relu", **TRAINING).saved),
    "dropout_backward": call(dk.dropout_backward, X, X > 1, 0.25),
    "copy": call(copy, codes(2, 8, 6, 6, dtype=np.int64), dtype="float16"),
    "arithmetic": call(arithmetic, X, real(8, 1, 1), "divide", activation="relu"),
    "quantized_add": call(quantized_add, codes(2, 8, 6, 6), codes(dtype=np.int8), **CODINGS),
    "resample": call(resample, X, codes(9, 2, dtype=np.int32), real(9, 2), axis=2),
}
