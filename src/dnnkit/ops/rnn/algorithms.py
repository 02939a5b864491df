"""The algorithms of recurrent layers. Each serves the forward and the backward problem."""

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.ops.rnn.gpu.algorithms import GPU_ALGORITHMS

ALGORITHMS = (Algorithm("standard", "cpu", "dnnkit.ops.rnn.cpu.standard"), *GPU_ALGORITHMS)

NAMES = ("standard", "persistent")
