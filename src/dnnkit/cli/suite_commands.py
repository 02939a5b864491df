"""The subcommands of `dnnkit profile` that each take every layer of a suite."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from dnnkit.cli import recipe_commands, rnn_commands, values
from dnnkit.cli.flags import (
    PATCH_TYPES,
    ActivationOption,
    BiasOption,
    CodeFlags,
    DirectionOption,
    DTypeOption,
    LayoutOption,
    MatchOption,
    OrderOption,
    PackOption,
    PatchTypeOption,
)
from dnnkit.cli.options import AlgorithmOption, RunOptions, ThreadsOption, run_option
from dnnkit.core import checks
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.measure import Method
from dnnkit.profiler.peers import Peer
from dnnkit.profiler.primitives.directions import directed
from dnnkit.profiler.primitives.im2col import PatchWorkload
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.primitives.recipes import recipes
from dnnkit.profiler.reports import Report
from dnnkit.profiler.reports.fbgemm_table import FUSED, UNFUSED, FbgemmTable
from dnnkit.profiler.suites import SUITES, Suite, fbgemm_benchmark, linear, normalization, patches, recurrent
from dnnkit.profiler.suites import layers as other_layers
from dnnkit.profiler.workload import Layer

NETWORK_TYPES = (*DTYPES, "int8")


def _network(suite: Suite) -> Callable[..., list[Layer]]:
    def layers(
        *,
        match: MatchOption = "",
        direction: DirectionOption = "forward",
        dtype: Annotated[str, Option(metavar="NAME", help=f"{', '.join(NETWORK_TYPES)}.")] = suite.dtype,
        layout: LayoutOption = "channels_last",
        activation: ActivationOption = "relu",
        bias: BiasOption = True,
        pack: PackOption = None,
        codes: CodeFlags,
        options: RunOptions,
    ) -> list[Layer]:
        quantized = checks.one_of("--dtype", dtype, NETWORK_TYPES) == "int8"
        if not quantized and codes != CodeFlags():
            raise InvalidArgument(f"the types of codes, zero points and --accumulate need --dtype int8, got {dtype}")
        directions = values.directions(direction)
        if quantized and directions != ("forward",):
            raise InvalidArgument(f"--direction {direction} needs a floating --dtype, got int8")
        every: list[Any] = suite.layers(
            options.batch_size or 1,
            dtype=values.dtype("float32" if quantized else dtype),
            layout=layout,
            activation=values.activation(activation),
            bias=bias,
            pack=pack is not False,
            device=values.device(options.device),
        )
        if quantized:
            fields = codes.fields(options)
            every = [replace(each, workload=QuantizedConvWorkload.serving(each.workload, **fields)) for each in every]
        else:
            every = directed(every, directions, pack_gradients=bool(pack))
        return values.matching(every, match)

    return layers


def _patches(direction: type[PatchWorkload]) -> Callable[..., list[Layer]]:
    def layers(
        *,
        match: MatchOption = "",
        dtype: PatchTypeOption = "float32",
        order: OrderOption = "gemm",
        layout: Annotated[str | None, Option(metavar="NAME", help="By default, the one that suits the order.")] = None,
        options: RunOptions,
    ) -> list[Layer]:
        every = patches.layers(
            direction,
            options.batch_size or 1,
            dtype=values.dtype(dtype, allowed=PATCH_TYPES),
            order=order,
            layout=layout or ("contiguous" if order == "unfold" else "channels_last"),
            device=values.device(options.device),
        )
        return values.matching(every, match)

    return layers


def _batch_norms(
    *,
    match: MatchOption = "",
    dtype: DTypeOption = "float32",
    layout: LayoutOption = "channels_last",
    activation: ActivationOption = "relu",
    residual: Annotated[bool, Option(help="Add a residual.")] = True,
    options: RunOptions,
) -> list[Layer]:
    every = normalization.layers(
        options.batch_size or normalization.BATCH,
        dtype=values.dtype(dtype),
        layout=layout,
        activation=values.activation(activation),
        residual=residual,
        device=values.device(options.device),
    )
    return values.matching(every, match)


def _memory_bound_layers(
    *,
    match: MatchOption = "",
    dtype: DTypeOption = "float32",
    layout: LayoutOption = "channels_last",
    options: RunOptions,
) -> list[Layer]:
    def layer(entry: other_layers.Entry) -> Layer:
        shape = (entry.rows * (options.batch_size or other_layers.BATCH), *entry.sample)
        recipe = recipes()[entry.primitive]
        return Layer(entry.name, recipe_commands.workload(recipe, shape, entry.flags, dtype, layout, options))

    return values.matching(list(map(layer, other_layers.ENTRIES)), match)


def _linear_layers(
    *, match: MatchOption = "", dtype: DTypeOption = "float32", pack: PackOption = None, options: RunOptions
) -> list[Layer]:
    fields = {"dtype": values.dtype(dtype), "pack": pack is not False, "device": values.device(options.device)}
    return values.matching(linear.layers(options.batch_size, **fields), match)


@dataclass(frozen=True, kw_only=True)
class FbgemmOptions(RunOptions):
    """The defaults are the conditions of FBGEMM's benchmark."""

    algorithm: AlgorithmOption = f"{FUSED},{UNFUSED}"
    threads: ThreadsOption = 1
    cold: Annotated[bool, run_option("--cold/--warm", help="Flush the caches before each timed call.")] = True
    breakdown: Annotated[
        bool, run_option("--breakdown", help="Split the time into im2col, packing, kernel and postprocessing.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.breakdown and (self.no_time or values.device(self.device).kind != "cpu"):
            raise InvalidArgument("--breakdown times CPU kernels, so it takes neither --no-time nor another --device")

    def method(self, rivals: tuple[Peer, ...]) -> Method:
        return replace(super().method(rivals), breakdown=self.breakdown)

    def tables(self, heading: Sequence[str], layers: Sequence[Layer]) -> Report:
        return FbgemmTable(heading, layers)


def _fbgemm_benchmark(
    *,
    match: MatchOption = "",
    accumulate: Annotated[str, Option(metavar="NAMES", help="int16, int32, or both.")] = "int16,int32",
    options: FbgemmOptions,
) -> list[Layer]:
    every = fbgemm_benchmark.layers(values.names(accumulate), options.batch_size, values.device(options.device))
    return values.matching(every, match)


# Each one's description, and the function that makes its layers.
COMMANDS: dict[str, tuple[str, Callable[..., list[Layer]]]] = {
    **{name: (suite.description, _network(suite)) for name, suite in SUITES.items()},
    "fbgemm-im2col": (fbgemm_benchmark.DESCRIPTION, _fbgemm_benchmark),
    **{name: (patches.description(direction), _patches(direction)) for name, direction in patches.DIRECTIONS.items()},
    "batch-norm": (normalization.DESCRIPTION, _batch_norms),
    "layers": (other_layers.DESCRIPTION, _memory_bound_layers),
    "rnn": (f"{recurrent.DESCRIPTION}; or with --input, one network", rnn_commands.rnn),
    "linear-layers": (linear.DESCRIPTION, _linear_layers),
}
