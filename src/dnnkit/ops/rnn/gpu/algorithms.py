"""A GPU's algorithms. Their modules, and with them Triton, are imported on first use."""

from dnnkit.dispatch.algorithm import Algorithm

GPU_ALGORITHMS = (
    Algorithm("standard", "gpu", "dnnkit.ops.rnn.gpu.standard"),
    Algorithm("persistent", "gpu", "dnnkit.ops.rnn.gpu.persistent"),
)
