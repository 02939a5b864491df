"""The algorithms of integer convolution. Where two cost the same, the earlier wins."""

from dnnkit.dispatch.algorithm import Algorithm

ON_EVERY_DEVICE = tuple(
    Algorithm(name, device, f"dnnkit.ops.quantized.{device}.{name}")
    for device in ("cpu", "gpu")
    for name in ("direct", "implicit_gemm", "gemm")
)
ALGORITHMS = (
    *ON_EVERY_DEVICE,
    Algorithm("winograd", "cpu", "dnnkit.ops.quantized.cpu.winograd", may_win=lambda p: p.w.shape[-2:] == (3, 3)),
)
