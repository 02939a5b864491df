"""`dnnkit profile`."""

import shlex
from dataclasses import replace

from dnnkit.cli import models, own_lines, replay_input, values
from dnnkit.cli.layer_commands import layer_app
from dnnkit.cli.models import ArraysArgument, ModelArgument, ShapeOption
from dnnkit.cli.options import RunOptions, with_groups
from dnnkit.cli.running import run
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler import peers
from dnnkit.profiler.benches import open_bench
from dnnkit.profiler.reports.progress import working_on
from dnnkit.replay.words import pattern

app = layer_app("profile", "Verify and time a primitive, every layer of a suite, or an ONNX model.", run)


@app.command(rich_help_panel="Files")
@with_groups
def model(
    path: ModelArgument,
    inputs: ArraysArgument = None,
    *,
    shape: ShapeOption = None,
    match: replay_input.MatchOption = "",
    options: RunOptions,
) -> int:
    """An ONNX model, whole and layer by layer. The word model may be left out."""
    from dnnkit.profiler.models import CONFIGURATIONS, measure_model  # so that other commands start without it

    wanted, device = pattern("--match", match), values.device(options.device)
    if options.arrays or options.fill or options.algorithm not in ("auto", "all"):
        raise InvalidArgument("a model has layers of many kinds, so it takes no --arrays, --fill or named --algorithm")
    values.check_apart("--html", options.html, models.paths(path, inputs))
    opened, layers = models.open_model(path, inputs, shape, options.device, options.batch_size), []
    for call, count in opened.distinct_calls(lambda call: call.problem.command_line()):
        if wanted.search(line := call.problem.command_line()) or wanted.search(call.node.name):
            (layer,) = own_lines.layers_of(shlex.split(line))
            layers.append(replace(layer, name=call.node.name, repeats=count))
    if options.list_only:
        return run(str(path), layers, options)

    names = [name for name in CONFIGURATIONS if options.against == "all" or name in options.peer_names]
    rivals = [name for name in names if device.kind == "cpu" and not peers.why_missing(name)]
    peers.isa.hold()
    with working_on("whole model", 0, 1):
        whole = measure_model(
            path, *opened, device, rivals, open_bench(device), timed=not options.no_time, cold=options.cold
        )
    return run(str(path), layers, options, whole)
