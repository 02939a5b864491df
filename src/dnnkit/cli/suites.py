"""`dnnkit suites`."""

from dnnkit.cli.running import RunOptions
from dnnkit.cli.suite_commands import COMMANDS, memory_bound_layers
from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.suites import SUITES, fbgemm_benchmark, normalization, patches, recurrent


def suites() -> None:
    """List the built-in suites."""
    by_name = {name: suite.layers() for name, suite in SUITES.items()} | {"fbgemm-im2col": fbgemm_benchmark.layers()}
    by_name |= {name: patches.layers(direction) for name, direction in patches.DIRECTIONS.items()}
    by_name["batch-norm"] = normalization.layers()
    by_name["layers"] = memory_bound_layers(options=RunOptions())
    by_name |= {"rnn": recurrent.layers(), "linear-layers": recurrent.matmul_layers()}
    networks = [by_name[name] for name in COMMANDS]
    operations = [sum(layer.repeats * layer.workload.problem.operations for layer in layers) for layers in networks]
    Terminal().table(
        [
            Column("suite", list(COMMANDS), numeric=False),
            Column("contents", [description for description, _ in COMMANDS.values()], numeric=False),
            Column("layers", [str(sum(layer.repeats for layer in layers)) for layers in networks]),
            Column("distinct", [str(len(layers)) for layers in networks]),
            Column("GFLOP", [f"{count / 1e9:.2f}" for count in operations]),
        ]
    )
