"""The primitives as differentiable functions of PyTorch tensors, and as operators in `torch.ops.dnnkit`."""

from dnnkit.torch.functional.activations import activate
from dnnkit.torch.functional.convolution import conv, conv_transpose
from dnnkit.torch.functional.normalization import batch_norm, batch_norm_training
from dnnkit.torch.functional.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool

__all__ = [
    "activate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "batch_norm_training",
    "conv",
    "conv_transpose",
    "max_pool",
]
