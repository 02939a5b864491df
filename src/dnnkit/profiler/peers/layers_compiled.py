"""Pooling, softmax, activations, LRN and dropout through `torch.compile`, which writes Triton kernels of its own."""

import torch

from dnnkit.profiler.peers import LAYERS
from dnnkit.profiler.peers.compiling import compiled_apart
from dnnkit.profiler.peers.layer_functions import contender
from dnnkit.profiler.primitives.recipes import RecipeWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)


def compiled(workload: RecipeWorkload, arrays: Arrays) -> Contender:
    return contender(workload, arrays, "compiled", lambda function: compiled_apart(lambda *inputs: function(*inputs)))


CONFIGURATIONS = dict.fromkeys(LAYERS, (compiled,))
