"""`dnnkit run`."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from dnnkit.cli import models, values
from dnnkit.cli.models import ArraysArgument, ModelArgument, ShapeOption
from dnnkit.core import settings
from dnnkit.core.command_lines import listed
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.reports.terminal import Column, Terminal


def run(
    model: ModelArgument,
    inputs: ArraysArgument = None,
    output: Annotated[Path, Option(metavar="FILE", help="A .npz, or a .npy for one output.")] = Path("outputs.npz"),
    shape: ShapeOption = None,
    batch_size: Annotated[int | None, Option(metavar="N", min=1, help="Of random inputs.")] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="Of random inputs.")] = 0,
    device: Annotated[str, Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, Option(metavar="N", help="CPU threads.")] = None,
) -> None:
    """Run an ONNX model, save its outputs and summarise them."""
    files = models.load("files")
    values.check_apart("--output", output, models.paths(model, inputs))
    if output.is_dir() or not output.parent.is_dir():
        raise InvalidArgument(f"--output {output} must be a file, in a folder that exists")
    with settings.config(threads=values.threads(threads)):
        start = time.perf_counter()
        prepared, arrays = models.open_model(model, inputs, shape, device, batch_size, seed)
        if output.suffix == ".npy" and len(prepared.outputs) > 1:
            raise InvalidArgument(f"the model has {len(prepared.outputs)} outputs, so --output must be a .npz")
        outputs = dict(zip(prepared.outputs, prepared.run(arrays)))
        seconds = time.perf_counter() - start
    files.save(output, outputs)

    terminal = Terminal()
    _print_arrays(terminal, "input" if inputs else "random input", arrays)
    _print_arrays(terminal, "output", outputs)
    terminal.line(f"Prepared and run in {seconds:.2f} s on {device}. The outputs are in {output}.")


def _print_arrays(terminal: Terminal, heading: str, arrays: dict[str, np.ndarray]) -> None:
    def spelled(statistic: str) -> list[str]:
        with np.errstate(all="ignore"):
            return [f"{getattr(each.astype(float), statistic)():.4g}" if each.size else "" for each in arrays.values()]

    places = [listed(np.unravel_index(x.argmax(), x.shape)) if x.size else "" for x in arrays.values()]
    if arrays:
        terminal.table(
            [
                Column(heading, list(arrays), numeric=False),
                Column("type", [each.dtype.name for each in arrays.values()], numeric=False),
                Column("shape", [listed(each.shape) for each in arrays.values()], numeric=False),
                *(Column(statistic, spelled(statistic)) for statistic in ("min", "mean", "max")),
                Column("max at", places, numeric=False),
            ]
        )
        terminal.line()
