"""Options that several commands take, and what they make of them."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from dnnkit.cli import values
from dnnkit.cli.options import LayerOptions
from dnnkit.core.dtypes import DTYPES, INT8
from dnnkit.dispatch.data import LAYOUTS
from dnnkit.ops.batch_norm.problem import DEFAULT_EPS
from dnnkit.profiler.primitives import im2col
from dnnkit.profiler.primitives.codes import GIVEN_NUMBERS, UNSATURATING_WEIGHTS

CODE_TYPES = ("uint8", "int8")
INTEGER_TYPES = (*CODE_TYPES, "int32")
PATCH_TYPES = (*DTYPES, *CODE_TYPES)

InputOption = Annotated[str, Option("--input", metavar="SHAPE", help="N,C and 1 to 3 spatial sizes.")]
DTypeOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(DTYPES)}.")]
CodeOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(CODE_TYPES)}.")]
IntegerOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(INTEGER_TYPES)}.")]
PatchTypeOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(PATCH_TYPES)}.")]
OrderOption = Annotated[str, Option(metavar="NAME", help="gemm, with the channel fastest, or PyTorch's unfold.")]
ZeroPointOption = Annotated[int, Option(metavar="CODE", help="The code that stands for 0.")]
LayoutOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(LAYOUTS)}.")]
ActivationOption = Annotated[str, Option(metavar="NAME", help="With any parameters after colons: leaky_relu:0.2.")]
BiasOption = Annotated[bool, Option(help="Add a bias.")]
PackOption = Annotated[
    bool | None,
    Option("--pack/--no-pack", help="Pack the weights ahead of the timed call. By default, only going forward."),
]
BlendOption = Annotated[str, Option(metavar="A,B", help="Write A * result + B * out.")]
DirectionOption = Annotated[str, Option(metavar="NAMES", help="forward, data, weights, some with commas, or all.")]
MatchOption = Annotated[str, Option(metavar="REGEX", help="Only layers with this in their names: 3x3s1.")]


@dataclass(frozen=True, kw_only=True)
class GeometryFlags:
    stride: Annotated[str, Option(metavar="N,..", help="One for all axes, or one for each.")] = "1"
    padding: Annotated[str, Option(metavar="N,..", help="As stride, with N or BEFORE:AFTER; same; valid.")] = "0"
    dilation: Annotated[str, Option(metavar="N,..", help="As stride.")] = "1"
    groups: Annotated[int, Option(metavar="N", help="Groups of channels.")] = 1

    def geometry(self, rank: int) -> dict[str, Any]:
        return {
            "stride": values.per_axis("--stride", self.stride),
            "padding": values.padding(self.padding, rank),
            "dilation": values.per_axis("--dilation", self.dilation),
            "groups": self.groups,
        }


@dataclass(frozen=True, kw_only=True)
class ConvFlags(GeometryFlags):
    input_shape: InputOption
    weight: Annotated[str, Option(metavar="SHAPE", help="K,C/groups and the window; transposed, C,K/groups.")]
    layout: LayoutOption = "channels_last"
    pack: PackOption = None

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of a ConvShape."""
        shape = options.batched(values.shape("--input", self.input_shape))
        return self.geometry(len(shape) - 2) | {
            "input": shape,
            "weight": values.shape("--weight", self.weight),
            "layout": self.layout,
            "pack": self.pack is not False,
            "device": values.device(options.device),
        }


@dataclass(frozen=True, kw_only=True)
class CodeFlags:
    x_dtype: CodeOption = "uint8"
    w_dtype: CodeOption = "int8"
    x_zero_point: ZeroPointOption = 0
    w_zero_point: ZeroPointOption = 0
    accumulate: Annotated[str, Option(metavar="NAME", help="int32, or int16 for FBGEMM's saturating sums.")] = "int32"

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of an IntegerProduct."""
        w_dtype = values.dtype(self.w_dtype, "--w-dtype", CODE_TYPES)
        return {
            "x_dtype": values.dtype(self.x_dtype, "--x-dtype", CODE_TYPES),
            "w_dtype": w_dtype,
            "x_zero_point": self.x_zero_point,
            "w_zero_point": self.w_zero_point,
            "accumulate": self.accumulate,
            "w_codes": UNSATURATING_WEIGHTS if options.has_peers and w_dtype == INT8 else None,
        }


@dataclass(frozen=True, kw_only=True)
class RequantizeFlags:
    y_dtype: Annotated[str | None, Option(metavar="NAME", help="Any type; by default that of x.")] = None
    bias: Annotated[str | None, Option(metavar="NAME", help="Add a bias: int32 or float32.")] = None
    residual: Annotated[str | None, Option(metavar="NAME", help="Add a residual of this type.")] = None
    activation: ActivationOption = "identity"
    scales: Annotated[str, Option(metavar="NAME=X,..", help=f"Fix any of {', '.join(GIVEN_NUMBERS)}.")] = ""

    def fields(self) -> dict[str, Any]:
        """Those that a RequantizedProduct adds."""
        return {
            "y_dtype": values.optional_dtype(self.y_dtype, "--y-dtype"),
            "bias": values.optional_dtype(self.bias, "--bias", ("int32", "float32")),
            "residual": values.optional_dtype(self.residual, "--residual"),
            "activation": values.activation(self.activation),
            "scales": tuple(
                (name, values.numbers("--scales", text, float if name.endswith("scale") else int)[0])
                for name, text in values.pairs("--scales", self.scales)
            ),
        }


@dataclass(frozen=True, kw_only=True)
class ConversionFlags:
    input_shape: Annotated[str, Option("--input", metavar="SHAPE", help="Any sizes.")]
    axis: Annotated[int | None, Option(metavar="N", help="Give each index along it a scale and a zero point.")] = None
    layout: LayoutOption = "channels_last"

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of a Conversion, but for its types."""
        shape = options.batched(values.shape("--input", self.input_shape)) if self.input_shape else ()
        return {"input": shape, "axis": self.axis, "layout": self.layout, "device": values.device(options.device)}


@dataclass(frozen=True, kw_only=True)
class BatchNormFlags:
    input_shape: Annotated[str, Option("--input", metavar="SHAPE", help="2 to 5 sizes.")]
    axes: Annotated[str | None, Option(metavar="N,..", help="Those reduced; by default all but 1.")] = None
    dtype: Annotated[str, Option(metavar="NAME", help=f"{', '.join(DTYPES)}; for inference also int8.")] = "float32"
    layout: LayoutOption = "channels_last"
    activation: ActivationOption = "identity"
    residual: Annotated[bool, Option("--residual", help="Add a residual.")] = False
    affine: Annotated[bool, Option(help="With a scale and a shift.")] = True
    shift: Annotated[bool | None, Option("--shift/--no-shift", help="If that differs from --affine.")] = None
    eps: Annotated[float, Option(metavar="X", help="Added to the variance.")] = DEFAULT_EPS
    given: Annotated[bool, Option("--given", help="Take the mean and the variance as constants.")] = False

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of a BatchNormWorkload."""
        return {
            "input": options.batched(values.shape("--input", self.input_shape)),
            "axes": None if self.axes is None else values.numbers("--axes", self.axes, int),
            "dtype": values.dtype(self.dtype, allowed=(*DTYPES, "int8")),
            "layout": self.layout,
            "activation": values.activation(self.activation),
            "residual": self.residual,
            "affine": self.affine,
            "shift": self.shift,
            "eps": self.eps,
            "given": self.given,
            "device": values.device(options.device),
        }


@dataclass(frozen=True, kw_only=True)
class PatchFlags(GeometryFlags):
    input_shape: InputOption
    window: Annotated[str, Option(metavar="N,..", help="One size for all axes, or one for each.")]
    order: OrderOption = "gemm"
    dtype: PatchTypeOption = "float32"
    layout: Annotated[str, Option(metavar="NAME", help=f"The image's: {', '.join(im2col.LAYOUTS)}.")] = "channels_last"

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of a PatchWorkload."""
        shape = options.batched(values.shape("--input", self.input_shape))
        window, rank = values.numbers("--window", self.window, int), len(shape) - 2
        return self.geometry(rank) | {
            "input": shape,
            "window": window * rank if len(window) == 1 else window,
            "order": self.order,
            "dtype": values.dtype(self.dtype, allowed=PATCH_TYPES),
            "layout": self.layout,
            "device": values.device(options.device),
        }
