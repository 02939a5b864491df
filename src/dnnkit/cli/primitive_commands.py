"""The subcommands of `dnnkit profile` that each take one call of a primitive."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from dnnkit.cli import values
from dnnkit.cli.flags import (
    INTEGER_TYPES,
    ActivationOption,
    BatchNormFlags,
    BiasOption,
    BlendOption,
    CodeFlags,
    ConversionFlags,
    ConvFlags,
    DirectionOption,
    DTypeOption,
    IntegerOption,
    LayoutOption,
    PackOption,
    PatchFlags,
    RequantizeFlags,
)
from dnnkit.cli.options import RunOptions
from dnnkit.cli.rnn_commands import rnn_backward
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import PADDING_MODES
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload, TrainingWorkload
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.conv_gradients import BiasGradientWorkload
from dnnkit.profiler.primitives.conv_transpose import TransposedWorkload
from dnnkit.profiler.primitives.directions import directed
from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload
from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.primitives.quantize import DequantizeWorkload, QuantizeWorkload
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.primitives.quantized_matmul import QuantizedMatmulWorkload
from dnnkit.profiler.workload import Layer

_LeftOption = Annotated[str, Option("--input", metavar="SHAPE", help="That of a: any batch sizes, then M,K.")]
_RightOption = Annotated[str, Option(metavar="SHAPE", help="That of b: any batch sizes, then K,N.")]


def conv(
    shape: ConvFlags,
    *,
    direction: DirectionOption = "forward",
    padding_mode: Annotated[str, Option(metavar="NAME", help=f"{', '.join(PADDING_MODES)}.")] = "zeros",
    dtype: DTypeOption = "float32",
    activation: ActivationOption = "identity",
    blend: BlendOption = "1,0",
    bias: BiasOption = False,
    residual: Annotated[bool, Option("--residual", help="Add a residual.")] = False,
    options: RunOptions,
) -> list[Layer]:
    """One convolution, or its gradients. The options describe the forward call."""
    workload = ConvWorkload(
        **shape.fields(options),
        padding_mode=padding_mode,
        bias=bias,
        residual=residual,
        activation=values.activation(activation),
        blend=values.numbers("--blend", blend, float),
        dtype=values.dtype(dtype),
    )
    return _in_directions(Layer("conv", workload), direction, shape.pack)


def conv_transpose(
    shape: ConvFlags,
    *,
    direction: DirectionOption = "forward",
    output_padding: Annotated[str, Option(metavar="N,..", help="As stride: the cells added at the far end.")] = "0",
    dtype: DTypeOption = "float32",
    activation: ActivationOption = "identity",
    blend: BlendOption = "1,0",
    bias: BiasOption = False,
    options: RunOptions,
) -> list[Layer]:
    """One transposed convolution, or its gradients. The options describe the forward call."""
    workload = TransposedWorkload(
        **shape.fields(options),
        output_padding=values.per_axis("--output-padding", output_padding),
        bias=bias,
        activation=values.activation(activation),
        blend=values.numbers("--blend", blend, float),
        dtype=values.dtype(dtype),
    )
    return _in_directions(Layer("conv_transpose", workload), direction, shape.pack)


def _in_directions(forward: Layer, direction: str, pack: bool | None) -> list[Layer]:
    return directed([forward], values.directions(direction), pack_gradients=bool(pack))


def conv_backward_bias(
    *,
    input_shape: Annotated[str, Option("--input", metavar="SHAPE", help="That of dy: N,C and 0 to 3 spatial sizes.")],
    dtype: DTypeOption = "float32",
    layout: LayoutOption = "channels_last",
    blend: BlendOption = "1,0",
    options: RunOptions,
) -> list[Layer]:
    """One gradient of a bias."""
    shape, factors = options.batched(values.shape("--input", input_shape)), values.numbers("--blend", blend, float)
    workload = BiasGradientWorkload(shape, factors, values.dtype(dtype), layout, values.device(options.device))
    return [Layer("conv_backward_bias", workload)]


def quantized_conv(shape: ConvFlags, codes: CodeFlags, output: RequantizeFlags, options: RunOptions) -> list[Layer]:
    """One convolution of 8-bit codes, requantized."""
    workload = QuantizedConvWorkload(**shape.fields(options), **codes.fields(options), **output.fields())
    return [Layer("quantized_conv", workload)]


def integer_conv(shape: ConvFlags, codes: CodeFlags, options: RunOptions) -> list[Layer]:
    """One convolution of 8-bit codes, to int32 sums."""
    return [Layer("integer_conv", IntegerConvWorkload(**shape.fields(options), **codes.fields(options)))]


def matmul(
    *,
    input_shape: _LeftOption,
    weight: _RightOption,
    transposed_input: Annotated[bool, Option("--transposed-input", help="Store a by columns.")] = False,
    transposed_weight: Annotated[bool, Option("--transposed-weight", help="Store b by columns.")] = False,
    dtype: DTypeOption = "float32",
    bias: BiasOption = False,
    activation: ActivationOption = "identity",
    blend: BlendOption = "1,0",
    pack: PackOption = None,
    options: RunOptions,
) -> list[Layer]:
    """One matrix product."""
    workload = MatmulWorkload(
        input=options.batched(values.shape("--input", input_shape)),
        weight=values.shape("--weight", weight),
        dtype=values.dtype(dtype),
        bias=bias,
        activation=values.activation(activation),
        blend=values.numbers("--blend", blend, float),
        transposed_input=transposed_input,
        transposed_weight=transposed_weight,
        pack=not transposed_weight if pack is None else pack,
        device=values.device(options.device),
    )
    return [Layer("matmul", workload)]


def quantized_matmul(
    *,
    input_shape: _LeftOption,
    weight: _RightOption,
    pack: PackOption = None,
    codes: CodeFlags,
    output: RequantizeFlags,
    options: RunOptions,
) -> list[Layer]:
    """One matrix product of 8-bit codes, requantized."""
    shapes = options.batched(values.shape("--input", input_shape)), values.shape("--weight", weight)
    fields = codes.fields(options) | output.fields()
    workload = QuantizedMatmulWorkload(*shapes, pack is not False, values.device(options.device), **fields)
    return [Layer("quantized_matmul", workload)]


def quantize(
    array: ConversionFlags, *, dtype: DTypeOption = "float32", y_dtype: IntegerOption = "uint8", options: RunOptions
) -> list[Layer]:
    """One conversion of real numbers to codes."""
    codes = values.dtype(y_dtype, "--y-dtype", INTEGER_TYPES)
    return [Layer("quantize", QuantizeWorkload(**array.fields(options), input_dtype=values.dtype(dtype), dtype=codes))]


def dequantize(array: ConversionFlags, *, x_dtype: IntegerOption = "uint8", options: RunOptions) -> list[Layer]:
    """One conversion of codes to float32."""
    codes = values.dtype(x_dtype, "--x-dtype", INTEGER_TYPES)
    return [Layer("dequantize", DequantizeWorkload(**array.fields(options), input_dtype=codes))]


def im2col(
    patches: PatchFlags,
    *,
    pad_value: Annotated[float, Option(metavar="X", help="What the padding holds.")] = 0,
    options: RunOptions,
) -> list[Layer]:
    """One copy of an image's patches into columns."""
    return [Layer("im2col", Im2colWorkload(**patches.fields(options), pad_value=pad_value))]


def col2im(patches: PatchFlags, options: RunOptions) -> list[Layer]:
    """One sum of columns into an image, whose shape is --input."""
    return [Layer("col2im", Col2imWorkload(**patches.fields(options)))]


def batch_norm(layer: BatchNormFlags, options: RunOptions) -> list[Layer]:
    """One batch norm that keeps nothing for backward."""
    return [Layer("batch_norm", BatchNormWorkload(**layer.fields(options)))]


def batch_norm_training(
    layer: BatchNormFlags,
    *,
    running: Annotated[bool, Option("--running", help="Update running statistics.")] = False,
    unbiased: Annotated[bool, Option(help="Correct the running variance.")] = True,
    options: RunOptions,
) -> list[Layer]:
    """One forward pass of batch norm in training."""
    workload = TrainingWorkload(**layer.fields(options), running=running, unbiased=unbiased)
    return [Layer("batch_norm_training", workload)]


def batch_norm_backward(
    layer: BatchNormFlags,
    *,
    dy_dtype: Annotated[str | None, Option(metavar="NAME", help="float32, beside a 16-bit --dtype.")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Take the statistics from x again.")] = False,
    parameter_gradients: Annotated[bool, Option(help="Also those of the scale and the shift.")] = True,
    options: RunOptions,
) -> list[Layer]:
    """One backward pass of batch norm. The other options describe its forward pass."""
    if recompute and (layer.given or layer.residual or layer.activation != "identity"):
        raise InvalidArgument(
            "--recompute knows nothing of the forward pass, so not --given, --residual or --activation"
        )
    fields = layer.fields(options)
    fields["dy_dtype"] = values.optional_dtype(dy_dtype, "--dy-dtype", DTYPES)
    workload = BackwardWorkload(**fields, recompute=recompute, parameter_gradients=parameter_gradients)
    return [Layer("batch_norm_backward", workload)]


COMMANDS: tuple[Callable[..., list[Layer]], ...] = (
    conv,
    conv_transpose,
    conv_backward_bias,
    quantized_conv,
    integer_conv,
    matmul,
    quantized_matmul,
    quantize,
    dequantize,
    im2col,
    col2im,
    batch_norm,
    batch_norm_training,
    batch_norm_backward,
    rnn_backward,
)
