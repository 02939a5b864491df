"""The primitives as differentiable functions of PyTorch tensors, and as operators in `torch.ops.dnnkit`."""

from dnnkit.torch.functional.activations import activate
from dnnkit.torch.functional.convolution import conv, conv_transpose
from dnnkit.torch.functional.dropping import dropout
from dnnkit.torch.functional.integers import dequantize, integer_conv, quantize, quantized_conv, quantized_matmul
from dnnkit.torch.functional.normalization import batch_norm, batch_norm_training
from dnnkit.torch.functional.patches import col2im, im2col
from dnnkit.torch.functional.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from dnnkit.torch.functional.products import matmul
from dnnkit.torch.functional.recurrent import rnn
from dnnkit.torch.functional.unary import log_softmax, lrn, softmax

__all__ = [
    "activate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "batch_norm_training",
    "col2im",
    "conv",
    "conv_transpose",
    "dequantize",
    "dropout",
    "im2col",
    "integer_conv",
    "log_softmax",
    "lrn",
    "matmul",
    "max_pool",
    "quantize",
    "quantized_conv",
    "quantized_matmul",
    "rnn",
    "softmax",
]
