"""The current GPU's roofline, measured once a process with PyTorch's matrix product and copy."""

import functools
from collections.abc import Callable

import torch

from dnnkit.backends.gpu.timing import device_seconds
from dnnkit.core.dtypes import DType

_COPY_BYTES = 1 << 29  # ten times an H100's L2 cache


def peak_flops(dtype: DType, tf32: bool) -> float:
    """Floating-point operations a second in a large matrix product of random values."""
    return _peak_flops(torch.cuda.current_device(), dtype, tf32)


def memory_bandwidth() -> float:
    """Bytes read plus bytes written a second in a large copy."""
    return _memory_bandwidth(torch.cuda.current_device())


@functools.cache
def _peak_flops(device: int, dtype: DType, tf32: bool) -> float:
    side = 8192 if dtype.size == 2 else 4096
    a, b, product = torch.empty(3, side, side, dtype=dtype.torch, device=device).normal_(
        generator=torch.Generator(f"cuda:{device}")
    )
    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.allow_tf32, tf32
    try:
        return 2 * side**3 / _best_seconds(lambda: torch.mm(a, b.T, out=product))
    finally:
        matmul.allow_tf32 = allowed


@functools.cache
def _memory_bandwidth(device: int) -> float:
    source, target = torch.empty(2, _COPY_BYTES // 4, device=device).normal_(
        generator=torch.Generator(f"cuda:{device}")
    )
    return 2 * _COPY_BYTES / _best_seconds(lambda: target.copy_(source))


def _best_seconds(call: Callable[[], object]) -> float:
    call()
    return min(device_seconds(call, cold=False) for _ in range(3))
