"""FBGEMM, through PyTorch's quantized engine of that name."""

from dnnkit.profiler.peers import INT8_PRODUCTS, quantized_engines
from dnnkit.profiler.peers.quantized_engines import Asked
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = quantized_engines.VERSION


def engine(workload: Asked, arrays: Arrays) -> Contender:
    return quantized_engines.on_engine("fbgemm", workload, arrays)


CONFIGURATIONS = dict.fromkeys(INT8_PRODUCTS, (engine,))
