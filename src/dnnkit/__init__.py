"""Deep-learning primitives for CPUs and GPUs, with every kernel written in Python."""

import dnnkit.backends.cpu.launch  # noqa: F401  # every CPU primitive needs it, so no first call should wait for it
from dnnkit.core.activation import Activation
from dnnkit.core.arrays import Packed
from dnnkit.core.errors import DeviceError, Error, InvalidArgument, TuningWarning, Unsupported
from dnnkit.core.settings import config
from dnnkit.dispatch.find import find
from dnnkit.dispatch.plan import Plan, plan
from dnnkit.dispatch.tuning.finding import Finding
from dnnkit.ops.activation.api import activate, activate_backward
from dnnkit.ops.batch_norm.api import (
    batch_norm,
    batch_norm_backward,
    batch_norm_backward_sums,
    batch_norm_statistics,
    batch_norm_training,
)
from dnnkit.ops.batch_norm.merge import merge_statistics
from dnnkit.ops.batch_norm.saved import BatchNormSaved
from dnnkit.ops.conv.api import conv
from dnnkit.ops.conv.gradient_api import conv_backward_bias, conv_backward_data, conv_backward_weights
from dnnkit.ops.conv.transposed_api import (
    conv_transpose,
    conv_transpose_backward_data,
    conv_transpose_backward_weights,
)
from dnnkit.ops.dropout.api import dropout, dropout_backward
from dnnkit.ops.im2col.api import col2im, im2col
from dnnkit.ops.layout import channels_last, pack
from dnnkit.ops.lrn.api import lrn, lrn_backward
from dnnkit.ops.matmul.api import matmul
from dnnkit.ops.pool.adaptive_api import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    adaptive_max_pool,
    adaptive_max_pool_backward,
)
from dnnkit.ops.pool.api import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from dnnkit.ops.quantize.api import dequantize, quantize
from dnnkit.ops.quantized.api import integer_conv, quantized_conv
from dnnkit.ops.quantized.matmul import quantized_matmul
from dnnkit.ops.rnn.api import rnn, rnn_backward
from dnnkit.ops.rnn.convert import reorder_gates, rnn_weights_from_onnx
from dnnkit.ops.rnn.results import RnnSaved
from dnnkit.ops.softmax.api import log_softmax, log_softmax_backward, softmax, softmax_backward

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "BatchNormSaved",
    "DeviceError",
    "Error",
    "Finding",
    "InvalidArgument",
    "Packed",
    "Plan",
    "RnnSaved",
    "TuningWarning",
    "Unsupported",
    "activate",
    "activate_backward",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_backward_sums",
    "batch_norm_statistics",
    "batch_norm_training",
    "channels_last",
    "col2im",
    "config",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "conv_transpose_backward_data",
    "conv_transpose_backward_weights",
    "dequantize",
    "dropout",
    "dropout_backward",
    "find",
    "im2col",
    "integer_conv",
    "log_softmax",
    "log_softmax_backward",
    "lrn",
    "lrn_backward",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "merge_statistics",
    "pack",
    "plan",
    "quantize",
    "quantized_conv",
    "quantized_matmul",
    "reorder_gates",
    "rnn",
    "rnn_backward",
    "rnn_weights_from_onnx",
    "softmax",
    "softmax_backward",
]
