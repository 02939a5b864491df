"""The algorithms of recurrent layers. Each serves the forward and the backward problem."""

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.ops.rnn.gpu.algorithms import GPU_ALGORITHMS

CPU_ALGORITHMS = (Algorithm("standard", "cpu", "dnnkit.ops.rnn.cpu.standard"),)

ALGORITHMS = (*CPU_ALGORITHMS, *GPU_ALGORITHMS)

NAMES = ("standard", "persistent")
