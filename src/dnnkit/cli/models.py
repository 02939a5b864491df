"""What the commands that take an ONNX model share."""

import importlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from dnnkit.cli import values
from dnnkit.core.errors import InvalidArgument

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)]
ArraysArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="FILE.npy, NAME=FILE.npy or FILE.npz. By default, random data."),
]
ShapeOption = Annotated[
    list[str] | None, typer.Option(metavar="[NAME=]N,C,H,W", help="Of a random input whose sizes are symbolic.")
]


class Opened(NamedTuple):
    model: Any
    inputs: dict[str, Any]

    def distinct_calls(self, key: Any) -> list[tuple[Any, int]]:
        """The first of the model's calls with each key, and how many have it."""
        with self.model.program_for(self.inputs).instance() as instance:
            alike = defaultdict(list)
            for call in instance.calls:
                alike[key(call)].append(call)
        return [(calls[0], len(calls)) for calls in alike.values()]


def names_a_model(arguments: Sequence[str]) -> bool:
    """Whether the arguments of `dnnkit profile` or `tune` are those of its subcommand model, without that word."""
    return bool(arguments) and arguments[0].lower().endswith(".onnx")


def load(name: str) -> Any:
    """A module of dnnkit.onnx. The other commands need neither it nor its package."""
    try:
        return importlib.import_module(f"dnnkit.onnx.{name}")
    except ImportError as error:
        raise InvalidArgument(str(error)) from None


def paths(model: Path, given: list[str] | None) -> list[Path]:
    return [model, *map(load("files").path_in, given or ())]


def open_model(
    path: Path, given: list[str] | None, shapes: list[str] | None, device: str, batch: int | None, seed: int = 0
) -> Opened:
    if given and (shapes or batch):
        raise InvalidArgument("--shape and --batch-size are for random inputs, so they do not go with files")
    model = load("backend").Backend.prepare(path, str(values.device(device)))
    if given:
        return Opened(model, load("files").loaded(given, model.inputs))
    return Opened(model, load("random_inputs").drawn(model.inputs, shapes or (), batch, seed))
