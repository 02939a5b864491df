"""`dnnkit profile`: a subcommand for each primitive and for each suite."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import typer

from dnnkit.cli import primitives, values
from dnnkit.cli.flags import ActivationOption, BiasOption, CodeFlags, LayoutOption, MatchOption, PackOption
from dnnkit.cli.running import RunOptions, profiling_command
from dnnkit.core import checks
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.suites import SUITES, Suite
from dnnkit.profiler.workload import Layer

SUITE_TYPES = (*DTYPES, "int8")

app = typer.Typer()


@app.callback(invoke_without_command=True)
def profile(context: typer.Context) -> None:
    """Verify and time a primitive, or every layer of a suite."""
    if context.invoked_subcommand is None:
        names = ", ".join(str(command.name) for command in app.registered_commands)
        context.fail(f"profile needs a primitive or a suite: {names}")


def _network_command(suite: Suite) -> Callable[..., list[Layer]]:
    def layers(
        *,
        match: MatchOption = "",
        dtype: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(SUITE_TYPES)}.")] = suite.dtype,
        layout: LayoutOption = "channels_last",
        activation: ActivationOption = "relu",
        bias: BiasOption = True,
        pack: PackOption = True,
        codes: CodeFlags,
        options: RunOptions,
    ) -> list[Layer]:
        quantized = checks.one_of("--dtype", dtype, SUITE_TYPES) == "int8"
        if not quantized and codes != CodeFlags():
            raise InvalidArgument(f"the types of codes, zero points and --accumulate need --dtype int8, got {dtype}")
        every = suite.layers(
            options.batch_size or 1,
            dtype=values.dtype("float32" if quantized else dtype),
            layout=layout,
            activation=values.activation(activation),
            bias=bias,
            pack=pack,
            device=values.device(options.device),
        )
        if quantized:
            fields = codes.fields(options)
            every = [replace(layer, workload=QuantizedConvWorkload.like(layer.workload, **fields)) for layer in every]
        return _matching(every, match)

    return layers


def _matching(layers: list[Layer], match: str) -> list[Layer]:
    wanted = values.pattern("--match", match)
    if chosen := [layer for layer in layers if wanted.search(layer.name)]:
        return chosen
    raise InvalidArgument(f"--match {match!r} is in no layer's name; --list shows the names")


for _command in primitives.COMMANDS:
    app.command(_command.__name__, rich_help_panel="Primitives")(profiling_command(_command))
for _name, _suite in SUITES.items():
    app.command(_name, help=f"{_suite.description}.", rich_help_panel="Suites")(
        profiling_command(_network_command(_suite))
    )
