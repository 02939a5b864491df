"""The options that the commands on layers share, in groups that a command takes whole."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dnnkit.cli import values
from dnnkit.core import checks, settings
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler import peers
from dnnkit.profiler.arrangement import Arrangement
from dnnkit.profiler.measure import Method
from dnnkit.profiler.reports import Report, RunReports
from dnnkit.profiler.reports.page import PageReport, check_writable
from dnnkit.profiler.reports.records import CsvReport, JsonReport
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.rows import Run
from dnnkit.profiler.workload import Layer

run_option = functools.partial(typer.Option, rich_help_panel="Measuring and reporting")
AlgorithmOption = Annotated[str, run_option(metavar="NAMES", help="auto, all, or names with commas.")]
ThreadsOption = Annotated[int | None, run_option(metavar="N", help="CPU threads, for every side.")]


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """Those of every command that takes layers."""

    device: Annotated[str, run_option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu"
    threads: ThreadsOption = None
    batch_size: Annotated[int | None, run_option(metavar="N", help="Replace the batch size.")] = None
    arrays: Annotated[
        str, run_option(metavar="NAME=HOW,..", help="Give arrays another layout or type, or run in place: x=out.")
    ] = ""
    fill: Annotated[str, run_option(metavar="LOW:HIGH", help="Fill the inputs with random integers.")] = ""
    as_json: Annotated[bool, run_option("--json", help="Write one JSON object a line.")] = False

    def __post_init__(self) -> None:
        values.threads(self.threads)
        if self.batch_size is not None:
            checks.integer("--batch-size", self.batch_size, 1)

    def batched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.batch_size or shape[0], *shape[1:])

    def arranged(self, layers: list[Layer]) -> list[Layer]:
        changes, fill = values.pairs("--arrays", self.arrays), values.span("--fill", self.fill)
        return [
            replace(layer, arrangement=Arrangement(layer.arrangement.changes + changes, fill or layer.arrangement.fill))
            for layer in layers
        ]

    @property
    def has_peers(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class RunOptions(LayerOptions):
    algorithm: AlgorithmOption = "auto"
    against: Annotated[
        str | None, run_option(metavar="PEERS", help=f"Race peers: all, or some of {', '.join(peers.LIBRARIES)}.")
    ] = None
    cold: Annotated[bool, run_option("--cold", help="Flush the caches before each timed call.")] = False
    no_time: Annotated[bool, run_option("--no-time", help="Only verify.")] = False
    list_only: Annotated[bool, run_option("--list", help="Only parse, and list the problems.")] = False
    as_csv: Annotated[bool, run_option("--csv", help="Write CSV.")] = False
    html: Annotated[Path | None, run_option(metavar="FILE", help="Also draw the results on a page.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.as_json and self.as_csv:
            raise InvalidArgument("--json and --csv both write to standard output; give one of them")
        for name in self.peer_names:
            checks.one_of("each of --against", name, peers.LIBRARIES)
        if self.html is not None:
            check_writable(self.html)

    @property
    def has_peers(self) -> bool:
        return bool(self.against)

    def method(self, rivals: tuple[peers.Peer, ...]) -> Method:
        return Method(algorithms=values.names(self.algorithm), peers=rivals, timed=not self.no_time, cold=self.cold)

    def tables(self, heading: Sequence[str], layers: Sequence[Layer]) -> Report:
        return TableReport(heading)

    def reports(self, run: Run, for_people: Report) -> Report:
        """All that the options ask for. `for_people` takes standard output unless `--json` or `--csv` does."""
        printed = JsonReport() if self.as_json else CsvReport() if self.as_csv else for_people
        return RunReports(run, *([PageReport(self.html)] if self.html else []), printed)

    @property
    def peer_names(self) -> Sequence[str]:
        """Those that were named, so none for `all`."""
        return () if self.against is None or self.against == "all" else values.names(self.against)


def with_groups(function: Callable[..., int]) -> Callable[..., int]:
    """A command in which a parameter that is a dataclass, as `options` is, stands for its fields.

    It runs under the `--threads` of its `options`.
    """
    own = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}

    @functools.wraps(function)
    def command(**arguments: Any) -> int:
        given = {
            name: group(**{field.name: arguments.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        with settings.config(threads=values.threads(given["options"].threads)):
            return function(**given, **arguments)

    parameters: list[inspect.Parameter] = []
    for parameter in own:
        group = groups.get(parameter.name)
        parameters += inspect.signature(group).parameters.values() if group else [parameter]
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)  # required ones first
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
