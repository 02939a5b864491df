"""The CPU's algorithms in each direction. Their modules are imported on first use."""

from dnnkit.dispatch.algorithm import Algorithm

FORWARD = (
    Algorithm("direct", "cpu", "dnnkit.ops.conv.cpu.direct"),
    Algorithm("implicit_gemm", "cpu", "dnnkit.ops.conv.cpu.implicit_gemm"),
    Algorithm("winograd", "cpu", "dnnkit.ops.conv.cpu.winograd", transforms=True),
)
DATA_GRADIENT: tuple[Algorithm, ...] = ()
WEIGHT_GRADIENT: tuple[Algorithm, ...] = ()
BIAS_GRADIENT: tuple[Algorithm, ...] = ()
