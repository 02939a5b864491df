"""The gradients of a convolution, without their data. Each is described by its forward convolution."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from dnnkit.core import checks
from dnnkit.core.command_lines import changed, listed
from dnnkit.core.dtypes import DTYPES, DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis, is_same, unfitted_axes
from dnnkit.core.integers import ceil_div
from dnnkit.core.spec import MOST_ELEMENTS, ArraySpec, channels_last_order, check_size, check_type, required
from dnnkit.ops.conv.problem import ConvProblem, check_image, check_weights

ANY_WINDOW = MOST_ELEMENTS + 1  # the end of the sizes that fit under "same" padding


@dataclass(frozen=True, kw_only=True)
class DataGradientProblem:
    """Each cell of `dy`, times the window, is added to the cells that the forward pass read for it.

    Kernels take the arrays of a forward convolution: dy, w, bias, None and out. Only a transposed one has a bias.
    """

    forward: ConvProblem  # its x is `out`, and its out is `dy`
    epilogue: Epilogue
    bias: ArraySpec | None = None
    residual: ClassVar[None] = None

    @classmethod
    def parse(
        cls,
        *,
        dy: ArraySpec | None,
        w: ArraySpec | None,
        out: ArraySpec | None = None,
        bias: None = None,
        residual: None = None,
        x_shape: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        padding_mode: Any = "zeros",
        blend: Any = None,
    ) -> Self:
        """Check the arguments of `dk.conv_backward_data`."""
        dy, w = required("dy", dy), required("w", w)
        check_operands({"dy": dy, "w": w, "out": out})
        groups, shape = checks.integer("groups", groups, 1), checks.shape("x_shape", x_shape, MOST_ELEMENTS)
        check_image("dy", dy.shape)
        check_weights(w.shape, "dy", dy.shape, groups)
        if dy.shape[1] != w.shape[0]:
            raise InvalidArgument(f"dy has {dy.shape[1]} channels, but w of shape {w.shape} gives {w.shape[0]}")

        sizes = [
            _sizes_that_give(outputs, axis, same=is_same(padding))
            for outputs, axis in zip(dy.shape[2:], unfitted_axes(w.shape[2:], stride, padding, dilation))
        ]
        fitting = [range(n, n + 1) for n in (dy.shape[0], w.shape[1] * groups)] + sizes
        _check_fit("x_shape", shape, fitting, f"dy of shape {dy.shape} and w of shape {w.shape}")
        dx = result_spec(out, shape, dy.order, dy)
        forward = ConvProblem.fitted(
            dx, w, None, None, dy, stride, padding, dilation, groups, padding_mode, epilogue=plain_epilogue(dy.dtype)
        )
        return cls(forward=forward, epilogue=Epilogue.parse(None, blend, dy.dtype, has_out=out is not None))

    @property
    def dy(self) -> ArraySpec:
        return self.forward.out

    @property
    def w(self) -> ArraySpec:
        return self.forward.w

    @property
    def out(self) -> ArraySpec:
        return self.forward.x

    @property
    def operations(self) -> int:
        return self.forward.operations

    @property
    def bytes_moved(self) -> int:
        return _bytes_moved([self.dy, self.w, self.bias], self.out, self.epilogue)

    def command_line(self) -> str:
        return _command_line(self.forward, "data", self.epilogue, self.dy)


@dataclass(frozen=True, kw_only=True)
class WeightGradientProblem:
    """For each weight, the sum over all pixels of `dy` times what that weight met. Kernels take dy, x and out."""

    forward: ConvProblem  # its w is `out`, which may be wider than the images, and its out is `dy`
    epilogue: Epilogue

    @classmethod
    def parse(
        cls,
        *,
        dy: ArraySpec | None,
        x: ArraySpec | None,
        out: ArraySpec | None = None,
        w_shape: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        padding_mode: Any = "zeros",
        blend: Any = None,
    ) -> Self:
        """Check the arguments of `dk.conv_backward_weights`."""
        dy, x = required("dy", dy), required("x", x)
        groups, shape = check_images(dy, x, out, groups), checks.shape("w_shape", w_shape, MOST_ELEMENTS)
        axes = unfitted_axes((1,) * (len(x.shape) - 2), stride, padding, dilation)
        windows = [
            _windows_that_give(outputs, replace(axis, size=size), same=is_same(padding))
            for outputs, size, axis in zip(dy.shape[2:], x.shape[2:], axes)
        ]
        check_w_shape(shape, (dy.shape[1], x.shape[1] // groups), windows, dy, x)
        dw = result_spec(out, shape, tuple(range(len(shape))), dy)
        forward = ConvProblem.fitted(
            x, dw, None, None, dy, stride, padding, dilation, groups, padding_mode, epilogue=plain_epilogue(dy.dtype)
        )
        return cls(forward=forward, epilogue=Epilogue.parse(None, blend, dw.dtype, has_out=out is not None))

    @property
    def dy(self) -> ArraySpec:
        return self.forward.out

    @property
    def x(self) -> ArraySpec:
        return self.forward.x

    @property
    def out(self) -> ArraySpec:
        return self.forward.w

    @property
    def out_order(self) -> tuple[int, ...]:
        return tuple(range(len(self.out.shape)))

    @property
    def operations(self) -> int:
        return self.forward.operations

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved + self.out.nbytes * bool(self.epilogue.beta)

    def command_line(self) -> str:
        return _command_line(self.forward, "weights", self.epilogue, self.dy)


@dataclass(frozen=True, kw_only=True)
class BiasGradientProblem:
    """For each channel, the sum of `dy` over all pixels. Kernels take dy and out."""

    dy: ArraySpec
    out: ArraySpec
    epilogue: Epilogue

    @classmethod
    def parse(cls, *, dy: ArraySpec | None, out: ArraySpec | None = None, blend: Any = None) -> Self:
        dy = required("dy", dy)
        check_operands({"dy": dy, "out": out}, may_be_wider="out")
        if not 2 <= len(dy.shape) <= 5:
            raise InvalidArgument(f"dy must have dimensions N, C and 0 to 3 spatial ones, got shape {dy.shape}")
        dbias = result_spec(out, dy.shape[1:2], (0,), dy)
        return cls(dy=dy, out=dbias, epilogue=Epilogue.parse(None, blend, dbias.dtype, has_out=out is not None))

    @property
    def out_order(self) -> tuple[int, ...]:
        return (0,)

    @property
    def operations(self) -> int:
        return self.dy.size

    @property
    def bytes_moved(self) -> int:
        return _bytes_moved([self.dy], self.out, self.epilogue)

    def command_line(self) -> str:
        interleaved = self.dy.order == channels_last_order(len(self.dy.shape))
        flags = [
            ("dtype", self.dy.dtype.name, "float32"),
            ("layout", "channels_last" if interleaved else "contiguous", "channels_last"),
            ("blend", listed((self.epilogue.alpha, self.epilogue.beta)), "1.0,0.0"),
            ("device", str(self.dy.device), "cpu"),
        ]
        return " ".join([f"conv_backward_bias --input {listed(self.dy.shape)}", *changed(flags)])


def plain_epilogue(dtype: DType) -> Epilogue:
    return Epilogue.parse(None, None, dtype, has_out=False)


def check_operands(specs: dict[str, ArraySpec | None], may_be_wider: str = "") -> None:
    """All have the floating type of the first, or for the one named, that of its sums. Only w may be packed."""
    (first_name, first), *_ = given = [(name, spec) for name, spec in specs.items() if spec is not None]
    check_type(first_name, first, DTYPES.values())
    for name, spec in given:
        if spec.dtype != first.dtype and (name, spec.dtype) != (may_be_wider, first.dtype.accumulator):
            raise InvalidArgument(f"{name} has type {spec.dtype}, but {first_name} has type {first.dtype}")
        if spec.packed and name not in ("w", "out"):
            raise InvalidArgument(f"{name} comes from dk.pack, which is for w alone")


def check_images(dy: ArraySpec, x: ArraySpec, out: ArraySpec | None, groups: Any) -> int:
    """For a gradient of the weights. Gives the groups."""
    check_operands({"dy": dy, "x": x, "out": out}, may_be_wider="out")
    count = checks.integer("groups", groups, 1)
    for name, spec in (("dy", dy), ("x", x)):
        check_image(name, spec.shape)
        if spec.shape[1] % count:
            raise InvalidArgument(f"{name} has {spec.shape[1]} channels, which groups={count} does not divide")
    if (len(dy.shape), dy.shape[0]) != (len(x.shape), x.shape[0]):
        raise InvalidArgument(f"dy of shape {dy.shape} and x of shape {x.shape} must have the same rank and batch")
    return count


def check_w_shape(
    shape: tuple[int, ...], channels: tuple[int, int], windows: list[range], dy: ArraySpec, x: ArraySpec
) -> None:
    fitting = [range(n, n + 1) for n in channels] + windows
    _check_fit("w_shape", shape, fitting, f"dy of shape {dy.shape} and x of shape {x.shape}")


def result_spec(out: ArraySpec | None, shape: tuple[int, ...], order: tuple[int, ...], like: ArraySpec) -> ArraySpec:
    check_size("the result", shape)
    if out is not None and out.shape != shape:
        raise InvalidArgument(f"out must have shape {shape}, got {out.shape}")
    if out is not None and out.packed:
        raise InvalidArgument("out comes from dk.pack, so it is immutable")
    return out or ArraySpec.dense(shape, order, like.dtype, like.device)


def _sizes_that_give(outputs: int, axis: Axis, *, same: bool) -> range:
    least = (outputs - 1) * axis.stride + (1 if same else axis.extent - axis.before - axis.after)
    return range(max(least, 1), least + axis.stride)


def _windows_that_give(outputs: int, axis: Axis, *, same: bool) -> range:
    if same:
        return range(1, ANY_WINDOW if outputs == ceil_div(axis.size, axis.stride) else 1)
    widest = axis.size + axis.before + axis.after - (outputs - 1) * axis.stride
    return range(max((widest - axis.stride - 1) // axis.dilation + 2, 1), (widest - 1) // axis.dilation + 2)


def _check_fit(name: str, shape: tuple[int, ...], fitting: list[range], others: str) -> None:
    """The shape that is suggested is the nearest one that fits."""
    if len(shape) == len(fitting) and all(size in sizes for size, sizes in zip(shape, fitting)):
        return
    problem = f"{name} {shape} does not fit {others} with this stride, padding and dilation"
    if not all(fitting):
        raise InvalidArgument(f"{problem}, and no other would")
    wished = shape if len(shape) == len(fitting) else (0,) * len(fitting)
    nearest = tuple(min(max(size, sizes[0]), sizes[-1]) for size, sizes in zip(wished, fitting))
    raise InvalidArgument(f"{problem}; {nearest} would")


def _bytes_moved(inputs: list[ArraySpec | None], out: ArraySpec, epilogue: Epilogue) -> int:
    return sum(spec.nbytes for spec in inputs if spec) + out.nbytes * (2 if epilogue.beta else 1)


def _command_line(forward: ConvProblem, direction: str, epilogue: Epilogue, first: ArraySpec) -> str:
    flags = replace(forward, epilogue=epilogue).flags(("dtype", first.dtype.name, "float32"), laid_out_like=first)
    return " ".join(["conv", f"--direction {direction}", *flags])
