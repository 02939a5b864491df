"""A GPU's algorithms in each direction. Their modules, and with them Triton, are imported on first use."""

from dnnkit.dispatch.algorithm import Algorithm

FORWARD = (
    Algorithm("implicit_gemm", "gpu", "dnnkit.ops.conv.gpu.implicit_gemm"),
    Algorithm("direct", "gpu", "dnnkit.ops.conv.gpu.direct"),
    Algorithm("gemm", "gpu", "dnnkit.ops.conv.gpu.gemm"),
    Algorithm("winograd", "gpu", "dnnkit.ops.conv.gpu.winograd", transforms=True),
    Algorithm("fft", "gpu", "dnnkit.ops.conv.gpu.fft", transforms=True),
)
DATA_GRADIENT = WEIGHT_GRADIENT = FORWARD  # Each module serves all three directions.
BIAS_GRADIENT = (Algorithm("direct", "gpu", "dnnkit.ops.conv.gpu.bias"),)
