"""Deep-learning primitives for CPUs and GPUs, with every kernel written in Python."""

import dnnkit.backends.cpu.launch  # noqa: F401  # every CPU primitive needs it, so no first call should wait for it
from dnnkit.core.activation import Activation
from dnnkit.core.arrays import Packed
from dnnkit.core.errors import DeviceError, Error, InvalidArgument, Unsupported
from dnnkit.core.settings import config
from dnnkit.dispatch.plan import Plan, plan
from dnnkit.ops.conv.api import conv
from dnnkit.ops.im2col.api import col2im, im2col
from dnnkit.ops.layout import channels_last, pack
from dnnkit.ops.quantize.api import dequantize, quantize
from dnnkit.ops.quantized.api import integer_conv, quantized_conv
from dnnkit.ops.quantized.matmul import quantized_matmul

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "DeviceError",
    "Error",
    "InvalidArgument",
    "Packed",
    "Plan",
    "Unsupported",
    "channels_last",
    "col2im",
    "config",
    "conv",
    "dequantize",
    "im2col",
    "integer_conv",
    "pack",
    "plan",
    "quantize",
    "quantized_conv",
    "quantized_matmul",
]
