"""Requantization inside a kernel: the counterpart of reference.py, with the same roundings in the same order.

Programs that use it must be compiled without fused multiply-adds.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.activation import activate, kernel_activation
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.codes import to_codes
from dnnkit.backends.gpu.epilogue import KernelEpilogue
from dnnkit.core.dtypes import FLOAT32, INT32
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem

# The words of the table that carries a call's parameters: five numbers, the padding, and three rows of channels.
X_ZERO_POINT, _Y_ZERO_POINT, _RESIDUAL_ZERO_POINT, _INVERSE_Y_SCALE, _RESIDUAL_SCALE = map(tl.constexpr, range(5))
_PADDING = tl.constexpr(32)  # the code x_zero_point, over so many cache lines that none of them is a bottleneck
_PADDING_LINES, _LINE = tl.constexpr(128), tl.constexpr(128)
_FIRST_ROW = tl.constexpr(_PADDING.value + _PADDING_LINES.value * _LINE.value // 4)


class Requantization(NamedTuple):
    integers: Any  # the table
    floats: Any  # the same memory
    codes: Any  # and again
    bias: Any  # or None
    bias_step: Any
    activation: Any
    outputs: Any
    requantizes: Any
    rounds_once: Any
    short_sums: Any  # whether float32 holds any sum exactly, with a byte added


class Factors(NamedTuple):
    """What the epilogue needs of the table and the bias, for a row of channels."""

    bias: Any
    sum_scale: Any
    multiplier: Any
    inverse_y_scale: Any
    y_zero_point: Any
    residual_scale: Any
    residual_zero_point: Any


def table_of(quantization: Quantization) -> np.ndarray:
    q, head = quantization, np.zeros(_FIRST_ROW.value, np.int32)
    head[:3] = q.x_zero_point, q.y_zero_point, q.residual_zero_point
    head.view(np.float32)[3:5] = q.inverse_y_scale, q.residual_scale
    head[_PADDING.value :].view(np.uint8)[:] = q.x_zero_point % 256
    return np.concatenate([head, q.w_zero_points, q.sum_scales.view(np.int32), q.multipliers.view(np.int32)])


def requantization(problem: QuantizedProblem, table_slot: int, floating: KernelEpilogue) -> Requantization:
    return Requantization(
        integers=Pointer(table_slot, INT32, True),
        floats=Pointer(table_slot, FLOAT32, True),
        codes=Pointer(table_slot, problem.x.dtype, True),
        bias=floating.bias,
        bias_step=floating.bias_step,
        activation=kernel_activation(problem.epilogue.activation, problem.epilogue.power_floor, FLOAT32),
        outputs=problem.out_channels,
        requantizes=problem.requantizes,
        rounds_once=problem.rounds_once,
        short_sums=problem.accumulate == "int32" and (problem.terms * 255 + 1) * 255 <= 1 << 24,
    )


@triton.jit
def load_padded(layer: Layer, offsets: tl.tensor, inside: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of x, with its zero point where it is not `inside` the image. `inside` may be None.

    Vectors are copied ahead into shared memory, where only zeros can be filled in, so those lanes read the table.
    """
    if inside is None:
        tile = views.load(layer.x, offsets, mask)
    elif layer.x.vectors:
        line = layer.epilogue.codes + 4 * _PADDING + tl.program_id(0) % _PADDING_LINES * _LINE
        padding = line + tl.arange(0, offsets.shape[1])[None, :] % _LINE
        tile = tl.load(tl.where(inside, layer.x.start + offsets, padding), mask=mask, other=0)
    else:
        tile = views.load(layer.x, offsets, mask & inside, tl.load(layer.epilogue.codes + 4 * _PADDING))
    return tile


@triton.jit
def load_w_zero_point(epilogue: Requantization, channel: tl.tensor) -> tl.tensor:
    return tl.load(epilogue.integers + _FIRST_ROW + channel, mask=channel < epilogue.outputs, other=0)


@triton.jit
def load_factors(epilogue: Requantization, channel: tl.tensor) -> Factors:
    """Kernels fetch them ahead of their loop, which hides the wait. The compiler drops those that go unused."""
    exists, scales = channel < epilogue.outputs, epilogue.floats + _FIRST_ROW + epilogue.outputs + channel
    sum_scale = tl.load(scales, mask=exists, other=1.0)
    bias = tl.zeros(channel.shape, tl.int32)
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel * epilogue.bias_step, mask=exists, other=0)
        if bias.dtype == tl.float32:
            bias = tl.div_rn(bias, sum_scale)
    return Factors(
        bias,
        sum_scale,
        tl.load(scales + epilogue.outputs, mask=exists, other=1.0),
        tl.load(epilogue.floats + _INVERSE_Y_SCALE),
        tl.load(epilogue.integers + _Y_ZERO_POINT),
        tl.load(epilogue.floats + _RESIDUAL_SCALE),
        tl.load(epilogue.integers + _RESIDUAL_ZERO_POINT),
    )


@triton.jit
def requantize_and_store(layer: Layer, sums: tl.tensor, factors: Factors, where: tl.tuple, mask: tl.tensor) -> None:
    """The whole epilogue for the tile at `where`: image, position and channel."""
    RESULT: tl.constexpr = layer.out.start.dtype.element_ty
    if not layer.epilogue.requantizes:
        result = sums
    elif layer.epilogue.rounds_once:
        scaled = _biased(layer.epilogue, sums, factors.bias) * factors.multiplier
        result = to_codes(scaled, factors.y_zero_point, RESULT, layer.epilogue.activation.kind == "relu")
    else:
        real = _biased(layer.epilogue, sums, factors.bias) * factors.sum_scale
        if layer.residual is not None:
            residual = views.load(layer.residual, views.offsets_at(layer.residual, *where), mask)
            if residual.dtype.is_int():
                residual = residual.to(tl.int64 if residual.dtype == tl.int32 else tl.int32)
                residual -= factors.residual_zero_point
            real += residual.to(tl.float32) * factors.residual_scale
        result = activate(real, layer.epilogue.activation) * factors.inverse_y_scale
        if RESULT.is_int():
            result = to_codes(result, factors.y_zero_point, RESULT, False)
    views.store(layer.out, views.offsets_at(layer.out, *where), result, mask)


@triton.jit
def _biased(epilogue: Requantization, sums: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """sums + bias in float32.

    With an int32 bias that may pass int32, and converting from int64 is slow. So the low bytes and the rest are added
    apart, both exactly, and only the last addition rounds.
    """
    if epilogue.bias is None:
        total = sums.to(tl.float32)
    elif bias.dtype == tl.float32:
        total = sums.to(tl.float32) + bias
    elif epilogue.short_sums:
        total = (bias & -256).to(tl.float32) + (sums + (bias & 255)).to(tl.float32)
    else:
        high = (sums & -256).to(tl.float32) + (bias & -256).to(tl.float32)
        total = high + ((sums & 255).to(tl.float32) + (bias & 255).to(tl.float32))
    return total
