"""`dnnkit tune`: a subcommand for each primitive and for each suite."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

from dnnkit.cli import values
from dnnkit.cli.layer_commands import layer_app
from dnnkit.cli.running import LayerOptions, run_option
from dnnkit.core.errors import InvalidArgument
from dnnkit.dispatch.tuning import location, store
from dnnkit.profiler.benches import open_bench
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.reports.tuning_table import print_winners
from dnnkit.profiler.tuning import tune
from dnnkit.profiler.workload import Layer


@dataclass(frozen=True, kw_only=True)
class TuneOptions(LayerOptions):
    algorithm: Annotated[str, run_option(metavar="NAME", help="Try only this one's variants, and so pin it.")] = "auto"
    seconds: Annotated[float | None, run_option(metavar="X", help="For each layer; by default, as dk.find.")] = None
    dry_run: Annotated[bool, run_option("--dry-run", help="Compare, but store nothing.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seconds is not None and not self.seconds > 0:
            raise InvalidArgument(f"--seconds must be positive, got {self.seconds}")


def _run(title: str, layers: list[Layer], options: TuneOptions) -> int:
    for layer in layers:
        layer.workload.primitive.algorithm_named(options.algorithm)
        layer.workload.problem.command_line()  # which checks every problem before anything is written
    bench, rows = open_bench(values.device(options.device)), []
    if not options.dry_run:
        store.add([])  # A store that cannot take the winners says so before they are searched for.
    try:
        for done, layer in enumerate(layers):
            with working_on(layer.name, done, len(layers)):
                rows.append(tune(layer, bench, options.algorithm, options.seconds, keep=not options.dry_run))
            if options.as_json:
                print(json.dumps(asdict(rows[-1]), allow_nan=False), flush=True)
    finally:
        if rows and not options.as_json:
            terminal = Terminal()
            terminal.line(f"{title} on {bench.description}", "bold")
            print_winners(rows, terminal)
            stored = 0 if options.dry_run else sum(row.seconds is not None for row in rows)
            terminal.line(f"{stored} stored in {location.path()}" if stored else "Nothing was stored.")
    return int(any(row.status == "failed" for row in rows))


app = layer_app(
    "tune", "Find and store the fastest kernel for a primitive, or for each layer of a suite.", _run, TuneOptions
)
