"""What a convolution computes, without its data."""

import math
from dataclasses import dataclass
from typing import Any, Self

from dnnkit.core import checks
from dnnkit.core.command_lines import Flag, activation_flag, changed, geometry_flags, listed
from dnnkit.core.dtypes import DTYPES, DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import cached_property
from dnnkit.core.geometry import PADDING_MODES, Axis, parse_axes
from dnnkit.core.spec import ArraySpec, check_size, check_type, required


@dataclass(frozen=True, kw_only=True)
class ConvProblem:
    x: ArraySpec
    w: ArraySpec
    bias: ArraySpec | None
    residual: ArraySpec | None
    out: ArraySpec
    axes: tuple[Axis, ...]
    groups: int
    padding_mode: str
    epilogue: Epilogue

    @classmethod
    def parse(
        cls,
        *,
        x: ArraySpec | None,
        w: ArraySpec | None,
        bias: ArraySpec | None = None,
        residual: ArraySpec | None = None,
        out: ArraySpec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        padding_mode: Any = "zeros",
        activation: Any = None,
        blend: Any = None,
    ) -> Self:
        """Check the arguments of `dk.conv`."""
        x, w = required("x", x), required("w", w)
        check_type("x", x, DTYPES.values())
        for name, spec in (("w", w), ("bias", bias), ("residual", residual), ("out", out)):
            wider_bias = name == "bias" and spec is not None and spec.dtype == x.dtype.accumulator
            if spec is not None and spec.dtype != x.dtype and not wider_bias:
                raise InvalidArgument(f"{name} has type {spec.dtype}, but x has type {x.dtype}")
        epilogue = Epilogue.parse(activation, blend, x.dtype, has_out=out is not None)
        geometry = stride, padding, dilation, groups, padding_mode
        return cls.fitted(x, w, bias, residual, out or x.dtype, *geometry, epilogue=epilogue)

    @classmethod
    def fitted(
        cls,
        x: ArraySpec,
        w: ArraySpec,
        bias: ArraySpec | None,
        residual: ArraySpec | None,
        out: ArraySpec | DType,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        padding_mode: Any,
        **other_fields: Any,
    ) -> Self:
        """Check the shapes against the geometry. `out` is the caller's, or the type of one to allocate."""
        groups = checks.integer("groups", groups, 1)
        _check_shapes(x.shape, w.shape, groups)
        mode = checks.one_of("padding_mode", padding_mode, PADDING_MODES)
        axes = parse_axes(x.shape[2:], w.shape[2:], stride, padding, dilation, mode)
        shape = (x.shape[0], w.shape[0], *(axis.output for axis in axes))
        check_size("the result", shape)

        if isinstance(out, DType):
            out = ArraySpec.dense(shape, x.order, out, x.device)
        for name, spec, expected in (("bias", bias, w.shape[:1]), ("residual", residual, shape), ("out", out, shape)):
            if spec is not None and spec.shape != expected:
                raise InvalidArgument(f"{name} must have shape {expected}, got {spec.shape}")
        for name, spec in (("x", x), ("bias", bias), ("residual", residual)):
            if spec is not None and spec.packed:
                raise InvalidArgument(f"{name} comes from dk.pack, which is for w alone")

        return cls(
            x=x,
            w=w,
            bias=bias,
            residual=residual,
            out=out,
            axes=axes,
            groups=groups,
            padding_mode=mode if any(axis.reads_padding for axis in axes) else "zeros",
            **other_fields,
        )

    @property
    def dtype(self) -> DType:
        return self.x.dtype

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def in_channels(self) -> int:
        return self.x.shape[1]

    @property
    def out_channels(self) -> int:
        return self.w.shape[0]

    @property
    def group_inputs(self) -> int:
        """Input channels in a group."""
        return self.w.shape[1]

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[2:])

    @property
    def pixels(self) -> int:
        """Output positions, over the whole batch."""
        return self.batch * math.prod(self.out.shape[2:])

    @cached_property
    def volume(self) -> tuple[Axis, ...]:
        """Depth, height and width. Kernels see every problem in 3-D; missing outer axes have size 1."""
        return (Axis(),) * (3 - len(self.axes)) + self.axes

    @property
    def is_pointwise(self) -> bool:
        """Whether it has output pixels, and each reads only the input pixel in its own place."""
        return self.pixels > 0 and not any(a.window > 1 or a.stride > 1 or a.before or a.after for a in self.axes)

    @property
    def operations(self) -> int:
        return 2 * self.pixels * self.w.size

    @property
    def bytes_moved(self) -> int:
        cells_read = math.prod(min(axis.size, axis.output * axis.window) for axis in self.axes)
        x_bytes = self.batch * self.in_channels * cells_read * self.dtype.size
        others = sum(spec.nbytes for spec in (self.w, self.bias, self.residual) if spec is not None)
        return x_bytes + others + self.out.nbytes * (2 if self.epilogue.beta else 1)

    def command_line(self) -> str:
        present = [f"--{name}" for name in ("bias", "residual") if getattr(self, name) is not None]
        return " ".join(["conv", *self.flags(("dtype", self.dtype.name, "float32")), *present])

    def flags(self, *types: Flag, laid_out_like: ArraySpec | None = None) -> list[str]:
        """Those that differ from their defaults."""
        interleaved = (laid_out_like or self.x).is_unit_stride(1)
        flags = [
            *geometry_flags(self.axes),
            ("groups", self.groups, 1),
            ("padding-mode", self.padding_mode, "zeros"),
            *types,
            ("layout", "channels_last" if interleaved else "contiguous", "channels_last"),
            activation_flag(self.epilogue.activation),
            ("blend", listed((self.epilogue.alpha, self.epilogue.beta)), "1.0,0.0"),
            ("device", str(self.x.device), "cpu"),
        ]
        return [f"--input {listed(self.x.shape)} --weight {listed(self.w.shape)}", *changed(flags)]


def check_image(name: str, shape: tuple[int, ...]) -> None:
    if not 3 <= len(shape) <= 5:
        raise InvalidArgument(f"{name} must have dimensions N, C and 1 to 3 spatial ones, got shape {shape}")
    if min(shape[1:]) < 1:
        raise InvalidArgument(f"only the batch of {name} may be empty, got shape {shape}")


def check_weights(
    w: tuple[int, ...], image_name: str, image: tuple[int, ...], groups: int, *, transposed: bool = False
) -> None:
    dimensions, first = ("C, K/groups", "input") if transposed else ("K, C/groups", "output")
    if len(w) != len(image):
        raise InvalidArgument(
            f"w must have {len(image)} dimensions ({dimensions}, *window) as {image_name} does, got shape {w}"
        )
    if min(w) < 1:
        raise InvalidArgument(f"w must not be empty, got shape {w}")
    if w[0] % groups:
        raise InvalidArgument(f"w has {w[0]} {first} channels, which groups={groups} does not divide")


def _check_shapes(x: tuple[int, ...], w: tuple[int, ...], groups: int) -> None:
    check_image("x", x)
    if len(w) == len(x) and min(w) > 0 and x[1] != w[1] * groups:
        raise InvalidArgument(f"x has {x[1]} channels, but w of shape {w} with groups={groups} expects {w[1] * groups}")
    check_weights(w, "x", x, groups)
