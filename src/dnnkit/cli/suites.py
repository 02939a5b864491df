"""`dnnkit suites`."""

from dnnkit.cli.own_lines import layers_of
from dnnkit.cli.suite_commands import COMMANDS
from dnnkit.profiler.reports.terminal import Column, Terminal


def suites() -> None:
    """List the built-in suites."""
    networks = [layers_of([name]) for name in COMMANDS]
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
