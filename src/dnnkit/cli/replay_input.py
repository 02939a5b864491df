"""What `dnnkit replay` and `dnnkit tune` read: arguments, files and standard input."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dnnkit.cli import own_lines, values
from dnnkit.cli.options import LayerOptions, run_option
from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.reports.terminal import printable
from dnnkit.profiler.workload import Layer
from dnnkit.replay import benchdnn, lines
from dnnkit.replay.commands import PROGRAM
from dnnkit.replay.gathering import Gatherer, Tally
from dnnkit.replay.job import Overrides, Remark
from dnnkit.replay.words import pattern

# So that an argument may start as benchdnn's do.
CONTEXT = {"ignore_unknown_options": True}

InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[COMMAND | FILE]...", help="Command lines, logs or batch files; - or none is standard input."
    ),
]
DriverOption = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"benchdnn's, for a batch file: {', '.join(benchdnn.DRIVERS)}.")
]
MatchOption = Annotated[str, typer.Option(metavar="REGEX", help="Only problems with this in their name or their text.")]
DeviceOption = Annotated[str, run_option(metavar="NAME", help="cpu, cuda or cuda:N. By default a line's own, or cpu.")]


@dataclass
class Complaints:
    """Writes each remark as it comes, so that none is held in memory."""

    errors: int = 0

    def __call__(self, remark: Remark) -> None:
        self.errors += remark.is_error
        message = remark.message if len(remark.message) < 600 else f"{remark.message[:300]}...{remark.message[-300:]}"
        sys.stderr.write(f"dnnkit: {printable(f'{remark.source}: {message}')}\n")


def gather(
    inputs: Sequence[str], driver: str | None, match: str, options: LayerOptions, complaints: Complaints
) -> list[Tally]:
    wanted, driver = pattern("--match", match), driver and checks.one_of("--driver", driver, benchdnn.DRIVERS)
    overrides = Overrides(values.device(options.device or "cpu"), options.batch_size, options.has_peers)
    gatherer = Gatherer(overrides, driver, functools.partial(own_lines.jobs_of, options), complaints)
    for opened in _opened(inputs):
        gatherer.read(*opened)
    every = gatherer.tallies
    chosen = [each for each in every if any(map(wanted.search, (each.job.text, *(p.name for p in each.job.parts))))]
    if not chosen and not complaints.errors:
        raise InvalidArgument(f"--match {match!r} is in no problem's name or text" if every else "there is no problem")
    return chosen


def parts_of(tally: Tally, options: LayerOptions, *, alone: bool) -> list[Any]:
    """Layers and refusals. Those that their tool gives no name are told apart by their line."""
    line = "" if alone or tally.job.source else f":{tally.source.rpartition(':')[2]}"
    return [
        replace(*options.arranged([part]), name=part.name + line, repeats=part.repeats * tally.repeats, replayed=True)
        if isinstance(part, Layer)
        else part._replace(name=part.name + line)
        for part in tally.job.parts
    ]


def is_input(argument: str) -> bool:
    return argument == "-" or os.path.exists(argument) or _is_text(argument)


def _is_text(argument: str) -> bool:
    opens_a_batch = any(map(benchdnn.opens_a_batch, [argument, *argument.split()[:1]]))
    return opens_a_batch or bool(PROGRAM.search(argument) or re.search(r"\s-|\n", argument))


def _opened(inputs: Sequence[str]) -> list[tuple[str, Iterator[lines.Line], Path | None]]:
    """Each one's name, its lines and its path. A missing file is refused before any is read."""
    if not inputs and sys.stdin.isatty():
        raise InvalidArgument("give a command line in quotes, a file, or text on standard input")
    if len(inputs) > 1 and _is_text(inputs[0]) and not re.search(r"\s", inputs[0]) and not os.path.isfile(inputs[0]):
        inputs = [shlex.join(inputs) if PROGRAM.search(inputs[0]) else " ".join(inputs)]  # a command without quotes
    opened: list[tuple[str, Iterator[lines.Line], Path | None]] = []
    for number, argument in enumerate(inputs or ["-"], 1):
        if argument == "-":
            opened.append(("<stdin>", lines.lines_of_bytes(sys.stdin.buffer), None))
        elif os.path.exists(argument):
            opened.append((argument, lines.lines_of_file(Path(argument)), Path(argument)))
        elif _is_text(argument):
            opened.append((f"<argument {number}>", lines.lines_of_text(argument), None))
        else:
            kind = "option" if argument.startswith("-") else "file, and no command of a tool that replay reads"
            raise InvalidArgument(f"{argument!r} is no {kind}")
    return opened
