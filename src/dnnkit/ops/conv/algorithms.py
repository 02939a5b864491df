"""The algorithms of convolution. Where two cost the same, the earlier wins."""

from dnnkit.dispatch.algorithm import Algorithm

NAMES = ("direct", "implicit_gemm", "gemm", "winograd", "fft")

ALGORITHMS = (
    Algorithm("direct", "cpu", "dnnkit.ops.conv.cpu.direct"),
    Algorithm("implicit_gemm", "cpu", "dnnkit.ops.conv.cpu.implicit_gemm"),
    Algorithm("winograd", "cpu", "dnnkit.ops.conv.cpu.winograd", transforms=True),
    Algorithm("implicit_gemm", "gpu", "dnnkit.ops.conv.gpu.implicit_gemm"),
    Algorithm("direct", "gpu", "dnnkit.ops.conv.gpu.direct"),
)
