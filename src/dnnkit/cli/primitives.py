"""The subcommands of `dnnkit profile` that each take one call of a primitive."""

from typing import Annotated

from typer import Option

from dnnkit.cli import values
from dnnkit.cli.flags import ActivationOption, BiasOption, CodeFlags, ConvFlags, DTypeOption, RequantizeFlags
from dnnkit.cli.running import RunOptions
from dnnkit.core.geometry import PADDING_MODES
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.workload import Layer


def conv(
    shape: ConvFlags,
    *,
    padding_mode: Annotated[str, Option(metavar="NAME", help=f"{', '.join(PADDING_MODES)}.")] = "zeros",
    dtype: DTypeOption = "float32",
    activation: ActivationOption = "identity",
    blend: Annotated[str, Option(metavar="A,B", help="Write A * result + B * out.")] = "1,0",
    bias: BiasOption = False,
    residual: Annotated[bool, Option("--residual", help="Add a residual.")] = False,
    options: RunOptions,
) -> list[Layer]:
    """One forward convolution."""
    workload = ConvWorkload(
        **shape.fields(options),
        padding_mode=padding_mode,
        bias=bias,
        residual=residual,
        activation=values.activation(activation),
        blend=values.numbers("--blend", blend, float),
        dtype=values.dtype(dtype),
    )
    return [Layer("conv", workload)]


def quantized_conv(shape: ConvFlags, codes: CodeFlags, output: RequantizeFlags, options: RunOptions) -> list[Layer]:
    """One convolution of 8-bit codes, requantized."""
    workload = QuantizedConvWorkload(**shape.fields(options), **codes.fields(options), **output.fields())
    return [Layer("quantized_conv", workload)]


def integer_conv(shape: ConvFlags, codes: CodeFlags, options: RunOptions) -> list[Layer]:
    """One convolution of 8-bit codes, to int32 sums."""
    return [Layer("integer_conv", IntegerConvWorkload(**shape.fields(options), **codes.fields(options)))]


COMMANDS = (conv, quantized_conv, integer_conv)
