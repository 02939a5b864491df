"""The epilogue inside a kernel: out = alpha * activation(sums + bias + residual) + beta * out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.activation import activate, kernel_activation
from dnnkit.backends.gpu.arguments import Pointer, real
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.views import View
from dnnkit.core.dtypes import DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.spec import ArraySpec


class KernelEpilogue(NamedTuple):
    bias: Any  # or None
    bias_step: Any
    activation: Any
    alpha: Any
    beta: Any
    scales: Any  # whether alpha is other than 1
    blends: Any  # whether beta is other than 0


def kernel_epilogue(
    epilogue: Epilogue, dtype: DType, bias_slot: int, bias: ArraySpec | None, grid: Grid
) -> KernelEpilogue:
    return KernelEpilogue(
        bias=None if bias is None else Pointer(bias_slot, bias.dtype, bias.aligned),
        bias_step=1 if bias is None or bias.is_unit_stride(0) else grid.integer(bias.steps[0]),
        activation=kernel_activation(epilogue.activation, epilogue.power_floor, dtype),
        alpha=real(epilogue.alpha, dtype),
        beta=real(epilogue.beta, dtype),
        scales=epilogue.alpha != 1,
        blends=epilogue.beta != 0,
    )


@triton.jit
def load_bias(epilogue: KernelEpilogue, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Kernels fetch it ahead of their loop, which hides the wait."""
    bias = 0.0
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * epilogue.bias_step, mask=mask, other=0.0)
    return bias


@triton.jit
def finish(epilogue: KernelEpilogue, sums: tl.tensor, bias: tl.tensor, residual: tl.tensor) -> tl.tensor:
    """All but the old output's share. `residual` is a tile, or None."""
    total = sums + bias.to(sums.dtype)
    if residual is not None:
        total += residual.to(sums.dtype)
    result = activate(total, epilogue.activation)
    if epilogue.scales:
        result *= epilogue.alpha
    return result


@triton.jit
def finish_and_store(
    epilogue: KernelEpilogue,
    sums: tl.tensor,
    bias: tl.tensor,
    residual: View,
    out: View,
    where: tl.tuple,
    mask: tl.tensor,
) -> None:
    """The whole epilogue for the tile at `where`: image, position and channel. `residual` may be None."""
    addend = None
    if residual is not None:
        addend = views.load(residual, views.offsets_at(residual, *where), mask)
    result = finish(epilogue, sums, bias, addend)
    offsets = views.offsets_at(out, *where)
    if epilogue.blends:
        result += epilogue.beta * views.load(out, offsets, mask).to(sums.dtype)
    views.store(out, offsets, result, mask)


@triton.jit
def blend_and_store(epilogue: KernelEpilogue, sums: tl.tensor, out: View, where: tl.tuple, mask: tl.tensor) -> None:
    """For a result without a residual, whose bias is not worth fetching early."""
    bias = load_bias(epilogue, where[2] + tl.zeros(mask.shape, tl.int32), mask)
    finish_and_store(epilogue, sums, bias, None, out, where, mask)
