"""The subcommands of `dnnkit profile` that come from the recipes in the primitives' folders."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from typer import Option

from dnnkit.cli import values
from dnnkit.cli.flags import LayoutOption
from dnnkit.cli.options import LayerOptions, RunOptions
from dnnkit.dispatch.recipe import REQUIRED, Flag, Recipe
from dnnkit.profiler.primitives.recipes import RecipeWorkload, recipes
from dnnkit.profiler.workload import Layer


class _Reader(NamedTuple):
    type: type
    metavar: str | None = None
    read: Callable[[str, Any, int], Any] = lambda flag, value, rank: value  # `rank` counts the spatial axes


_READERS = {
    "switch": _Reader(bool),
    "integer": _Reader(int, "N"),
    "number": _Reader(float, "X"),
    "name": _Reader(str, "NAME"),
    "per_axis": _Reader(str, "N,..", lambda flag, text, rank: values.per_axis(flag, text)),
    "numbers": _Reader(str, "X,..", lambda flag, text, rank: values.numbers(flag, text, float)),
    "padding": _Reader(str, "N,..", lambda flag, text, rank: values.padding(text, rank)),
    "activation": _Reader(str, "NAME", lambda flag, text, rank: values.activation(text)),
}


def workload(
    recipe: Recipe, shape: tuple[int, ...], given: dict[str, Any], dtype: str, layout: str, options: LayerOptions
) -> RecipeWorkload:
    """`given` holds any of the recipe's flags, as the command line spells them."""

    def value_of(flag: Flag) -> Any:
        text, spelling = given.get(flag.name, flag.default), f"--{flag.name.replace('_', '-')}"
        return None if text is None else _READERS[flag.kind].read(spelling, text, len(shape) - 2)

    flags = tuple((flag.name, value_of(flag)) for flag in recipe.flags)
    return RecipeWorkload(
        recipe, shape, flags, values.dtype(dtype, allowed=recipe.dtypes), layout, values.device(options.device)
    )


def _command(recipe: Recipe) -> Callable[..., list[Layer]]:
    def layers(*, input_shape: str, dtype: str, layout: str, options: RunOptions, **given: Any) -> list[Layer]:
        shape = options.batched(values.shape("--input", input_shape)) if input_shape else ()
        return [Layer(recipe.name, workload(recipe, shape, given, dtype, layout, options))]

    def parameter(name: str, annotation: Any, default: Any = REQUIRED) -> inspect.Parameter:
        default = inspect.Parameter.empty if default is REQUIRED else default
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)

    def own(flag: Flag) -> inspect.Parameter:
        kind, metavar, _ = _READERS[flag.kind]
        return parameter(flag.name, Annotated[kind, Option(metavar=metavar, help=flag.help)], flag.default)

    parameters = [
        parameter("input_shape", Annotated[str, Option("--input", metavar="SHAPE", help=recipe.input_help)]),
        *map(own, recipe.flags),
        parameter("dtype", Annotated[str, Option(metavar="NAME", help=f"{', '.join(recipe.dtypes)}.")], "float32"),
        parameter("layout", LayoutOption, "channels_last"),
        parameter("options", RunOptions),
    ]
    layers.__name__, layers.__doc__ = recipe.name, recipe.summary
    layers.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return layers


COMMANDS = tuple(map(_command, recipes().values()))
