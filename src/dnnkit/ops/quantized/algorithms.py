"""The algorithms of integer convolution. Where two cost the same, the earlier wins."""

from dnnkit.dispatch.algorithm import Algorithm

ALGORITHMS = tuple(
    Algorithm(name, device, f"dnnkit.ops.quantized.{device}.{name}")
    for device in ("cpu", "gpu")
    for name in ("direct", "implicit_gemm", "gemm")
)
