"""Resize and Upsample. Every mode is separable, so each axis is one pass with a table of cells and weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import is_floating, wide
from dnnkit.onnx.operators.registry import operator
from dnnkit.ops.resample.api import resample

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    output: int
    scale: float
    region: Any  # its start and its end, as shares of the axis

    def coordinates(self, transformation: str) -> np.ndarray:
        """Where each cell of the result lies in the input."""
        cells, last, (start, end) = np.arange(self.output), self.size - 1, self.region
        centred = (cells + 0.5) / self.scale - 0.5
        cornered = cells * last / (self.output - 1 or 1)
        found = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (self.size - self.output / self.scale) / 2,
            "pytorch_half_pixel": centred * (self.output > 1),
            "tf_half_pixel_for_nn": centred + 0.5,
            "asymmetric": cells / self.scale,
            "align_corners": cornered,
            _CROP: start * last + (end - start) * (cornered if self.output > 1 else cells + last / 2),
        }
        return found[checks.one_of("coordinate_transformation_mode", transformation, found)]


@dataclass(frozen=True, kw_only=True)
class _Method:
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str | None = "round_prefer_floor"  # None for the rule before opset 11
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def apply(self, b: Builder, x: Value, axes: list[_Axis]) -> Value:
        dtype, outside = x.dtype, []
        if checks.one_of("mode", self.mode, ("nearest", "linear", "cubic")) != "nearest" and not is_floating(dtype):
            x = values.cast(b, x, np.float32)
        for axis in sorted(axes, key=lambda axis: (axis.output / (axis.size or 1), -axis.index)):  # the least work
            b.allow_constant([axis.output], np.float64)
            at = axis.coordinates(self.coordinate_transformation_mode)
            if axis.output != axis.size or (at != np.arange(axis.size)).any():
                x = self._along(b, x, axis, at)
            if self.coordinate_transformation_mode == _CROP:
                outside.append((axis, np.flatnonzero((at < 0) | (at > axis.size - 1))))
        for axis, cells in outside:
            x = self._extrapolated(b, x, axis, cells) if cells.size else x
        return x if x.dtype == dtype else b.call(dk.quantize, x, 1, 0, dtype.name)

    def _along(self, b: Builder, x: Value, axis: _Axis, at: np.ndarray) -> Value:
        if self.mode == "nearest":
            name = self.nearest_mode or ("ceil" if axis.scale < 1 else "floor")
            # A coordinate that is a whole or a half must not fall to either side by a rounding.
            nearest = _ROUNDINGS[checks.one_of("nearest_mode", name, _ROUNDINGS)](at.round(9))
            return values.take(b, x, nearest.clip(0, axis.size - 1).astype(np.int64), axis.index)
        narrowing, a = min(axis.scale, 1) if self.antialias else 1, self.cubic_coeff_a
        reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        b.allow_constant([axis.output, 2 * reach], np.float64)
        cells = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        d = np.abs(cells - at[:, None]) * narrowing
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2)
        weights = np.maximum(1 - d, 0) if self.mode == "linear" else np.where(d <= 1, near, far)
        if self.exclude_outside:
            weights *= (cells >= 0) & (cells < axis.size)
        weights = np.nan_to_num(weights / weights.sum(1, keepdims=True)).astype(wide(x.dtype))
        return b.call(resample, x, cells.clip(0, axis.size - 1).astype(np.int64), weights, axis=axis.index)

    def _extrapolated(self, b: Builder, x: Value, axis: _Axis, outside: np.ndarray) -> Value:
        shape = [1 if index == axis.index else size for index, size in enumerate(x.shape)]
        filler = values.broadcast(b, np.array(self.extrapolation_value).astype(x.dtype), shape)
        cells = np.arange(axis.output)
        cells[outside] = axis.output
        return values.take(b, values.concatenate(b, [x, filler], axis.index), cells, axis.index)


@operator("Upsample")
def upsample(b: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    method = _Method(mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=None)
    return method.apply(b, x, _axes(b, x, list(range(x.ndim)), None, scales, None, "stretch"))


@operator("Resize")
def resize(
    b: Builder,
    x: Value,
    roi: Value = None,
    scales: Value = None,
    sizes: Value = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Value:
    if b.node.opset < 11:
        return upsample(b, x, roi, **attributes)
    method = _Method(**attributes)
    roi = roi if method.coordinate_transformation_mode == _CROP else None
    roi, scales, sizes = (each if each is not None and each.size else None for each in (roi, scales, sizes))
    return method.apply(
        b, x, _axes(b, x, values.axes_of(b, axes, x.ndim), roi, scales, sizes, keep_aspect_ratio_policy)
    )


def _axes(b: Builder, x: Value, axes: list[int], roi: Value, scales: Value, sizes: Value, policy: str) -> list[_Axis]:
    if (scales is None) == (sizes is None):
        raise InvalidArgument("it must have either scales or sizes")
    old, given = np.array([x.shape[axis] for axis in axes]), b.known(sizes if scales is None else scales)
    if given.shape != old.shape or not (given > 0 if sizes is None else (given > 0) == (old > 0)).all():
        raise InvalidArgument(f"{given.tolist()} are not a positive scale or size for each of {old.tolist()}")
    if sizes is None:
        factors, new = given.astype(np.float64), np.floor(given.astype(np.float32) * old.astype(np.float32))
    else:
        factors, new = np.maximum(given, 1) / np.maximum(old, 1), given
        if checks.one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            new = np.floor(factors * old + 0.5)
    regions = [(0, 1)] * len(axes) if roi is None else b.known(roi).astype(np.float64).reshape(2, len(axes)).T.tolist()
    return [_Axis(*each) for each in zip(axes, old.tolist(), map(int, new), factors.tolist(), regions)]
