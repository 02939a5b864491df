"""PyTorch has no integer convolution on a GPU. What its users run instead is cuDNN's float16, on the same shapes."""

from dataclasses import replace

from dnnkit.profiler.peers import INT8_CONVOLUTIONS, cudnn
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = f"{cudnn.VERSION}, in float16"


def stand_in(workload: IntegerConvWorkload) -> ConvWorkload:
    return workload.in_float16


def fused(workload: ConvWorkload, arrays: Arrays) -> Contender:
    return replace(cudnn.fused(workload, arrays), variant="cuDNN float16, fused")


def bare(workload: ConvWorkload, arrays: Arrays) -> Contender:
    return replace(cudnn.bare(workload, arrays), variant="cuDNN float16, bare")


CONFIGURATIONS = dict.fromkeys(INT8_CONVOLUTIONS, (fused, bare))
