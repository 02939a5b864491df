"""`dnnkit profile`: a subcommand for each primitive and for each suite."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from dnnkit.cli import values
from dnnkit.cli.running import RunOptions, profiling_command
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import PADDING_MODES
from dnnkit.profiler.primitives.conv import LAYOUTS, ConvWorkload
from dnnkit.profiler.suites import SUITES, Suite
from dnnkit.profiler.workload import Layer

DTypeOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(DTYPES)}.")]
LayoutOption = Annotated[str, Option(metavar="NAME", help=f"{', '.join(LAYOUTS)}.")]
ActivationOption = Annotated[str, Option(metavar="NAME", help="With any parameters after colons: leaky_relu:0.2.")]
BiasOption = Annotated[bool, Option(help="Add a bias.")]
PackOption = Annotated[bool, Option(help="Pack the weights ahead of the timed call.")]

app = typer.Typer()


@app.callback(invoke_without_command=True)
def profile(context: typer.Context) -> None:
    """Verify and time a primitive, or every layer of a suite."""
    if context.invoked_subcommand is None:
        context.fail(f"profile needs a primitive (conv) or a suite ({', '.join(SUITES)})")


@app.command(rich_help_panel="Primitives")
@profiling_command
def conv(
    options: RunOptions,
    *,
    input_shape: Annotated[str, Option("--input", metavar="SHAPE", help="N,C and 1 to 3 spatial sizes.")],
    weight: Annotated[str, Option(metavar="SHAPE", help="K,C/groups and the window.")],
    stride: Annotated[str, Option(metavar="N,..", help="One for all axes, or one for each.")] = "1",
    padding: Annotated[str, Option(metavar="N,..", help="As stride, with N or BEFORE:AFTER; same; valid.")] = "0",
    dilation: Annotated[str, Option(metavar="N,..", help="As stride.")] = "1",
    groups: Annotated[int, Option(metavar="N", help="Groups of channels.")] = 1,
    padding_mode: Annotated[str, Option(metavar="NAME", help=f"{', '.join(PADDING_MODES)}.")] = "zeros",
    dtype: DTypeOption = "float32",
    layout: LayoutOption = "channels_last",
    activation: ActivationOption = "identity",
    blend: Annotated[str, Option(metavar="A,B", help="Write A * result + B * out.")] = "1,0",
    bias: BiasOption = False,
    residual: Annotated[bool, Option("--residual", help="Add a residual.")] = False,
    pack: PackOption = True,
) -> list[Layer]:
    """One forward convolution."""
    batch, *sizes = values.shape("--input", input_shape)
    workload = ConvWorkload(
        (options.batch_size or batch, *sizes),
        values.shape("--weight", weight),
        stride=values.per_axis("--stride", stride),
        padding=values.padding(padding, rank=len(sizes) - 1),
        dilation=values.per_axis("--dilation", dilation),
        groups=groups,
        padding_mode=padding_mode,
        bias=bias,
        residual=residual,
        activation=values.activation(activation),
        blend=values.numbers("--blend", blend, float),
        dtype=values.dtype(dtype),
        layout=layout,
        pack=pack,
        device=values.device(options.device),
    )
    return [Layer("conv", workload)]


def _suite_command(suite: Suite) -> Callable[..., int]:
    @profiling_command
    def layers(
        options: RunOptions,
        *,
        match: Annotated[str, Option(metavar="REGEX", help="Only layers with this in their names: 3x3s1.")] = "",
        dtype: DTypeOption = "float32",
        layout: LayoutOption = "channels_last",
        activation: ActivationOption = "relu",
        bias: BiasOption = True,
        pack: PackOption = True,
    ) -> list[Layer]:
        wanted = values.pattern("--match", match)
        every = suite.layers(
            options.batch_size or 1,
            dtype=values.dtype(dtype),
            layout=layout,
            activation=values.activation(activation),
            bias=bias,
            pack=pack,
            device=values.device(options.device),
        )
        if chosen := [layer for layer in every if wanted.search(layer.name)]:
            return chosen
        raise InvalidArgument(f"--match {match!r} is in no layer's name; --list shows the names")

    return layers


for _name, _suite in SUITES.items():
    app.command(_name, help=f"{_suite.description}.", rich_help_panel="Suites")(_suite_command(_suite))
