"""PyTorch's own kernels for pooling, softmax, activations, LRN and dropout."""

import torch

from dnnkit.profiler.peers import LAYERS
from dnnkit.profiler.peers.layer_functions import contender
from dnnkit.profiler.primitives.recipes import RecipeWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)


def eager(workload: RecipeWorkload, arrays: Arrays) -> Contender:
    return contender(workload, arrays, "eager", lambda function: function)


CONFIGURATIONS = dict.fromkeys(LAYERS, (eager,))
