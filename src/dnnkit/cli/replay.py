"""`dnnkit replay`."""

import functools
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dnnkit.cli import replay_input, values
from dnnkit.cli.options import RunOptions, run_option, with_groups
from dnnkit.cli.replay_input import Complaints, DeviceOption, DriverOption, InputsArgument, MatchOption
from dnnkit.cli.running import BAD_INPUT, CHECK_FAILED, heading, load_peers
from dnnkit.core import checks, settings
from dnnkit.core.errors import InvalidArgument
from dnnkit.dispatch.primitive import Primitive
from dnnkit.profiler.benches import Bench, open_bench
from dnnkit.profiler.measure import listed, measure
from dnnkit.profiler.peers import Peer
from dnnkit.profiler.provenance import describe_run
from dnnkit.profiler.reports import Report, RunReports
from dnnkit.profiler.reports.listing import ListReport
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.reports.streamed import StreamedTable
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.rows import Row, Run
from dnnkit.profiler.workload import Layer
from dnnkit.replay import arrays
from dnnkit.replay.gathering import Tally
from dnnkit.replay.job import Job, Refusal, Remark
from dnnkit.replay.native import NativeLines, winners


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(RunOptions):
    device: DeviceOption = ""
    algorithm: Annotated[
        str, run_option(metavar="NAMES", help="auto, all, or names with commas. By default a line's own, or auto.")
    ] = ""
    format: Annotated[str, run_option(metavar="NAME", help="table, or native for each tool's own lines.")] = "table"
    dump_dir: Annotated[Path, Option(metavar="FOLDER", help="Where ckProfiler's --dumpout writes.")] = Path()

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.one_of("--format", self.format, ("table", "native")) == "native" and (self.as_json or self.as_csv):
            raise InvalidArgument("--format native, --json and --csv all write to standard output; give one of them")
        if os.path.exists(self.dump_dir) and not os.path.isdir(self.dump_dir):
            raise InvalidArgument(f"--dump-dir {self.dump_dir} is not a folder")


@with_groups
def replay(
    inputs: InputsArgument = None, *, driver: DriverOption = None, match: MatchOption = "", options: ReplayOptions
) -> int:
    """Verify and time the problems of ckProfiler, MIOpenDriver, benchdnn and dnnkit itself."""
    inputs, complaints = inputs or [], Complaints()
    files = [argument for argument in inputs if os.path.isfile(argument)]
    values.check_apart("--html", options.html, files)
    tallies = replay_input.gather(inputs, driver, match, options, complaints)
    title = tallies[0].job.text if len(tallies) == 1 else f"replay of {', '.join(files) or 'command lines'}"
    failed = bool(tallies) and _Replay(title, tallies, options, complaints).run()
    return BAD_INPUT if complaints.errors else CHECK_FAILED * failed


class _Replay:
    def __init__(self, title: str, tallies: list[Tally], options: ReplayOptions, complaints: Complaints) -> None:
        self._title, self._options, self._complaints = title, options, complaints
        self._work = [(each, replay_input.parts_of(each, options, alone=len(tallies) == 1)) for each in tallies]
        self._layers = [part for _, parts in self._work for part in parts if isinstance(part, Layer)]
        self._options_for, self._bench = functools.cache(self._merged), functools.cache(self._open_bench)
        self._peers, self._run_on = functools.cache(load_peers), functools.cache(self._describe)
        primitives = {layer.workload.primitive for layer in self._layers}
        for name in values.names(options.algorithm) if options.algorithm and primitives else ():
            if not any(_takes(primitive, name) for primitive in primitives):
                known = {each for primitive in primitives for each in primitive.algorithm_names}
                checks.one_of("each of --algorithm", name, ("auto", "all", *sorted(known)))

    def run(self) -> bool:
        """Whether a check failed."""
        options, native, failed = self._options, NativeLines(), False
        first = next((self._of(tally.job, part) for tally, parts in self._work for part in parts), options)
        this_run = self._run_on(first.device, first.list_only)
        report = options.reports(this_run, self._for_people(this_run))
        try:
            for done, (tally, parts) in enumerate(self._work):
                try:
                    with working_on(parts[0].name, done, len(self._work), quiet=options.list_only):
                        results = [self._rows(tally, part) for part in parts]
                    for rows in results:
                        report.add(rows)
                    every = [row for rows in results for row in rows]
                    failed |= any(row.status == "failed" for row in every)
                    if options.format == "native":
                        native.add(tally.job, every)
                    self._show_arrays(tally.job, parts[0], winners(every)[0])
                except (InvalidArgument, MemoryError) as error:
                    self._complaints(Remark(str(error) or "out of memory", source=tally.source))
        finally:
            report.finish()
            native.finish()
        return failed

    def _for_people(self, run: Run) -> Report:
        if self._options.format == "native":
            return RunReports(run)
        if self._options.list_only:
            return ListReport()
        lines = heading(run, self._rivals(self._options.device or self._first_device), cold=self._options.cold)
        if len(self._work) == 1:
            return TableReport(lines)
        names = [part.name for _, parts in self._work for part in parts]
        return StreamedTable(lines, names, [layer.workload.sketch for layer in self._layers])

    def _rows(self, tally: Tally, part: Layer | Refusal) -> list[Row]:
        job, options = tally.job, self._of(tally.job, part)
        if isinstance(part, Refusal):
            fields: dict[str, Any] = {"primitive": part.primitive, "problem": part.text, "name": part.name}
            rows = [Row(**fields, repeats=tally.repeats, algorithm="", status="unsupported", reason=part.reason)]
        else:
            with settings.config(
                threads=values.threads(options.threads),
                transforms=settings.current().transforms and (job.transforms or bool(self._options.algorithm)),
            ):
                rows = self._measure(part, options)
        for row in rows:
            row.source, row.original, row.note = tally.source, job.text, job.note
            row.run = self._run_on(options.device, self._options.list_only)
        return rows

    def _measure(self, layer: Layer, options: ReplayOptions) -> list[Row]:
        asked, workload = values.names(options.algorithm), layer.workload
        if not (algorithms := tuple(name for name in asked if _takes(workload.primitive, name))):
            reason = f"{workload.primitive_name} has no algorithm {' or '.join(asked)}"
            if not self._options.algorithm:
                raise InvalidArgument(reason)
            return [replace(listed(layer, asked), status="unsupported", reason=reason)]
        if options.list_only:
            return [listed(layer, algorithms)]
        method = options.method(self._peers(options.against, options.device, workload.primitive_name))
        return measure(layer, self._bench(options.device, options.threads), replace(method, algorithms=algorithms))

    def _show_arrays(self, job: Job, layer: Layer, row: Row) -> None:
        if row.status not in ("passed", "failed") or not (job.dumps or job.prints_arrays):
            return
        options = self._of(job, layer)
        bench = self._bench(options.device, options.threads)
        if job.dumps:
            arrays.dump(layer, bench, row.algorithm, job.dumps, options.dump_dir)
        for line in arrays.printed(layer, bench, row.algorithm) if job.prints_arrays else ():
            print(line, file=sys.stderr if options.as_json or options.as_csv else sys.stdout)

    @property
    def _first_device(self) -> str:
        return str(self._layers[0].workload.problem.out.device) if self._layers else self._options.device or "cpu"

    def _of(self, job: Job, part: Layer | Refusal) -> ReplayOptions:
        device = str(part.workload.problem.out.device) if isinstance(part, Layer) else self._first_device
        return self._options_for(job.options, device)

    def _merged(self, own: tuple[tuple[str, Any], ...], device: str) -> ReplayOptions:
        """An option of the command holds over a line's."""
        given: dict[str, Any] = {
            name: getattr(self._options, name) or value for name, value in (("algorithm", "auto"), *own)
        }
        return replace(self._options, **given, device=device)

    def _open_bench(self, device: str, threads: int | None) -> Bench:
        """`threads`, which the settings already hold, only keeps the cached benches apart."""
        try:
            return open_bench(values.device(device))
        except InvalidArgument as error:
            hint = "" if self._options.device else f"; a line asks for {device}, and --device cpu would run it here"
            raise InvalidArgument(f"{error}{hint}") from None

    def _rivals(self, device: str) -> list[Peer]:
        primitives = dict.fromkeys(layer.workload.primitive_name for layer in self._layers)
        return [peer for name in primitives for peer in self._peers(self._options.against, device, name)]

    def _describe(self, device: str, list_only: bool) -> Run:
        each = [self._of(tally.job, parts[0]) for tally, parts in self._work]
        algorithms = list(dict.fromkeys(options.algorithm for options in each))
        if list_only:
            return describe_run(self._title, algorithms)
        bench, timed = self._bench(device, self._options.threads), not all(options.no_time for options in each)
        return describe_run(self._title, algorithms, bench, self._rivals(device), timed=timed)


def _takes(primitive: Primitive, algorithm: str) -> bool:
    """Whether `dnnkit profile` would take that name for it."""
    return primitive.own_name(algorithm) in ("auto", "all", *primitive.algorithm_names)
