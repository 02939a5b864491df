"""A GPU's algorithms in each direction. Their modules, and with them Triton, are imported on first use."""

from dnnkit.dispatch.algorithm import Algorithm

FORWARD = (
    Algorithm("implicit_gemm", "gpu", "dnnkit.ops.conv.gpu.implicit_gemm"),
    Algorithm("direct", "gpu", "dnnkit.ops.conv.gpu.direct"),
)
DATA_GRADIENT: tuple[Algorithm, ...] = ()
WEIGHT_GRADIENT: tuple[Algorithm, ...] = ()
BIAS_GRADIENT: tuple[Algorithm, ...] = ()
