"""Transposed convolution and its gradients: the three directions of an ordinary convolution, in other roles.

That convolution reads the large image and writes the small one, with the same weights. Output padding is taken off
its padding at the far end, which leaves it exactly as many outputs as the small image has cells.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from dnnkit.core import checks
from dnnkit.core.command_lines import listed
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis, is_same, per_axis, unfitted_axes
from dnnkit.core.spec import MOST_ELEMENTS, ArraySpec, required
from dnnkit.ops.conv.gradient_problems import (
    ANY_WINDOW,
    DataGradientProblem,
    WeightGradientProblem,
    check_images,
    check_operands,
    check_w_shape,
    plain_epilogue,
    result_spec,
)
from dnnkit.ops.conv.problem import ConvProblem, check_image, check_weights


@dataclass(frozen=True, kw_only=True)
class TransposedProblem(DataGradientProblem):
    output_padding: tuple[int, ...]

    @classmethod
    def parse(  # type: ignore[override]
        cls,
        *,
        x: ArraySpec | None,
        w: ArraySpec | None,
        bias: ArraySpec | None = None,
        residual: None = None,
        out: ArraySpec | None = None,
        groups: Any = 1,
        activation: Any = None,
        blend: Any = None,
        **geometry: Any,
    ) -> Self:
        """Check the arguments of `dk.conv_transpose`."""
        x, w = required("x", x), required("w", w)
        check_operands({"x": x, "w": w, "bias": bias, "out": out}, may_be_wider="bias")
        groups = checks.integer("groups", groups, 1)
        check_image("x", x.shape)
        check_weights(w.shape, "x", x.shape, groups, transposed=True)
        if x.shape[1] != w.shape[0]:
            raise InvalidArgument(f"x has {x.shape[1]} channels, but w of shape {w.shape} expects {w.shape[0]}")
        axes, extra = _axes(w.shape[2:], **geometry)
        sizes = [_large_size(small, axis) for small, axis in zip(x.shape[2:], axes)]
        if min(sizes) < 1:
            raise InvalidArgument(f"padding={geometry['padding']!r} leaves no cell of the result, of sizes {sizes}")
        y = result_spec(out, (x.shape[0], w.shape[1] * groups, *sizes), x.order, x)
        if bias is not None and bias.shape != y.shape[1:2]:
            raise InvalidArgument(f"bias must have shape {y.shape[1:2]}, got {bias.shape}")
        epilogue = Epilogue.parse(activation, blend, x.dtype, has_out=out is not None)
        return cls(forward=_ordinary(y, w, x, axes, groups), epilogue=epilogue, bias=bias, output_padding=extra)

    @property
    def x(self) -> ArraySpec:
        return self.forward.out

    def command_line(self) -> str:
        line = _command_line(self.forward, self.output_padding, "", self.epilogue, self.x)
        return line + " --bias" * (self.bias is not None)


@dataclass(frozen=True, kw_only=True)
class TransposedDataGradientProblem(ConvProblem):
    output_padding: tuple[int, ...]

    @classmethod
    def parse(  # type: ignore[override]
        cls,
        *,
        dy: ArraySpec | None,
        w: ArraySpec | None,
        bias: None = None,
        residual: None = None,
        out: ArraySpec | None = None,
        groups: Any = 1,
        blend: Any = None,
        **geometry: Any,
    ) -> Self:
        """Check the arguments of `dk.conv_transpose_backward_data`."""
        dy, w = required("dy", dy), required("w", w)
        check_operands({"dy": dy, "w": w, "out": out})
        groups = checks.integer("groups", groups, 1)
        check_image("dy", dy.shape)
        check_weights(w.shape, "dy", dy.shape, groups, transposed=True)
        axes, extra = _axes(w.shape[2:], **geometry)
        sizes = [max(replace(axis, size=size).output, 1) for axis, size in zip(axes, dy.shape[2:])]
        fitting = (dy.shape[0], w.shape[1] * groups, *(max(_large_size(*each), 0) for each in zip(sizes, axes)))
        if dy.shape != fitting:
            raise InvalidArgument(
                f"dy has shape {dy.shape}, which no x gives with w of shape {w.shape} and this geometry"
                + f"; {fitting} would" * (min(fitting[1:]) > 0)
            )
        ordinary = _ordinary(dy, w, result_spec(out, (dy.shape[0], w.shape[0], *sizes), dy.order, dy), axes, groups)
        epilogue = Epilogue.parse(None, blend, dy.dtype, has_out=out is not None)
        shared = {field.name: getattr(ordinary, field.name) for field in fields(ordinary) if field.name != "epilogue"}
        return cls(**shared, epilogue=epilogue, output_padding=extra)

    @property
    def dy(self) -> ArraySpec:
        return self.x

    def command_line(self) -> str:
        return _command_line(self, self.output_padding, "data", self.epilogue, self.dy)


@dataclass(frozen=True, kw_only=True)
class TransposedWeightGradientProblem(WeightGradientProblem):
    """The caller's dy is the x of `forward`, and the caller's x its dy. So kernels take them in the other order."""

    output_padding: tuple[int, ...]

    @classmethod
    def parse(
        cls,
        *,
        dy: ArraySpec | None,
        x: ArraySpec | None,
        out: ArraySpec | None = None,
        w_shape: Any,
        groups: Any = 1,
        blend: Any = None,
        **geometry: Any,
    ) -> Self:
        """Check the arguments of `dk.conv_transpose_backward_weights`."""
        dy, x = required("dy", dy), required("x", x)
        groups, shape = check_images(dy, x, out, groups), checks.shape("w_shape", w_shape, MOST_ELEMENTS)
        windows, same = [], is_same(geometry.get("padding"))
        for large, small, axis in zip(dy.shape[2:], x.shape[2:], _axes((1,) * (len(x.shape) - 2), **geometry)[0]):
            more_taps, rest = divmod(large - _large_size(small, axis), axis.dilation)
            fits = more_taps == rest == 0 if same else more_taps >= 0 and rest == 0
            windows.append(range(1 + more_taps, (ANY_WINDOW if same else 2 + more_taps) * fits))
        check_w_shape(shape, (x.shape[1], dy.shape[1] // groups), windows, dy, x)
        axes, extra = _axes(shape[2:], **geometry)
        dw = result_spec(out, shape, tuple(range(len(shape))), dy)
        epilogue = Epilogue.parse(None, blend, dw.dtype, has_out=out is not None)
        return cls(forward=_ordinary(dy, dw, x, axes, groups), epilogue=epilogue, output_padding=extra)

    def command_line(self) -> str:
        return _command_line(self.forward, self.output_padding, "weights", self.epilogue, self.forward.x)


def _axes(
    window: tuple[int, ...], stride: Any = 1, padding: Any = 0, dilation: Any = 1, output_padding: Any = 0
) -> tuple[list[Axis], tuple[int, ...]]:
    """Those of the ordinary convolution, but for their sizes, and the output padding of each."""
    extra, axes = tuple(per_axis("output_padding", output_padding, len(window), least=0)), []
    if is_same(padding) and any(extra):
        raise InvalidArgument(f"padding='same' fixes the size, so output_padding must be 0; got {output_padding!r}")
    for axis, cells in zip(unfitted_axes(window, stride, padding, dilation), extra):
        if cells >= max(axis.stride, axis.dilation):
            raise InvalidArgument(
                f"output_padding must be less than the stride ({axis.stride}) or the dilation ({axis.dilation}),"
                f" got {cells}"
            )
        if is_same(padding):
            before = max(axis.extent - axis.stride, 0) // 2
            axis = replace(axis, before=before, after=axis.extent - axis.stride - before)
        axes.append(replace(axis, after=axis.after - cells))
    return axes, extra


def _large_size(small: int, axis: Axis) -> int:
    return (small - 1) * axis.stride + axis.extent - axis.before - axis.after


def _ordinary(large: ArraySpec, w: ArraySpec, small: ArraySpec, axes: list[Axis], groups: int) -> ConvProblem:
    return ConvProblem(
        x=large,
        w=w,
        bias=None,
        residual=None,
        out=small,
        axes=tuple(replace(axis, size=size) for axis, size in zip(axes, large.shape[2:])),
        groups=groups,
        padding_mode="zeros",
        epilogue=plain_epilogue(large.dtype),
    )


def _command_line(
    ordinary: ConvProblem, output_padding: tuple[int, ...], direction: str, epilogue: Epilogue, first: ArraySpec
) -> str:
    axes = tuple(replace(axis, after=axis.after + cells) for axis, cells in zip(ordinary.axes, output_padding))
    flags = replace(ordinary, x=ordinary.out, axes=axes, epilogue=epilogue).flags(
        ("output-padding", listed(output_padding) if any(output_padding) else "0", "0"),
        ("dtype", first.dtype.name, "float32"),
        laid_out_like=first,
    )
    return " ".join(["conv_transpose", *[f"--direction {direction}"] * bool(direction), *flags])
