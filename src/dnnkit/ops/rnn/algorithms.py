"""The algorithms of recurrent layers. Each serves the forward and the backward problem."""

from dnnkit.dispatch.algorithm import Algorithm

CPU_ALGORITHMS = (Algorithm("standard", "cpu", "dnnkit.ops.rnn.cpu.standard"),)

ALGORITHMS = (*CPU_ALGORITHMS,)

NAMES = ("standard", "persistent")
