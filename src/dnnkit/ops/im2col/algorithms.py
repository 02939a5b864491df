"""The algorithms of im2col and col2im. A device's one algorithm picks its kernel from the arrays' strides."""

from dnnkit.dispatch.algorithm import Algorithm

NAMES = ("direct",)

ALGORITHMS = (
    Algorithm("direct", "cpu", "dnnkit.ops.im2col.cpu.direct"),
    Algorithm("direct", "gpu", "dnnkit.ops.im2col.gpu.direct"),
)
