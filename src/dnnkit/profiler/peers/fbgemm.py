"""FBGEMM, through PyTorch's quantized engine of that name."""

import torch

from dnnkit.profiler.peers import quantized_engines
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = f"of torch {torch.__version__}"


def engine(workload: IntegerConvWorkload, arrays: Arrays) -> Contender:
    return quantized_engines.conv("fbgemm", workload, arrays)


CONFIGURATIONS = {"quantized_conv": (engine,), "integer_conv": (engine,)}
