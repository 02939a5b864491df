"""The algorithms of the matrix product. Where two cost the same, the earlier wins."""

from dnnkit.dispatch.algorithm import Algorithm

NAMES = ("gemm", "gemv")

ALGORITHMS = (
    Algorithm("gemm", "cpu", "dnnkit.ops.matmul.cpu.gemm"),
    Algorithm("gemv", "cpu", "dnnkit.ops.matmul.cpu.gemv"),
    Algorithm("gemm", "gpu", "dnnkit.ops.matmul.gpu.gemm"),
    Algorithm("gemv", "gpu", "dnnkit.ops.matmul.gpu.gemv"),
)
