"""`dnnkit suites`."""

from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.suites import SUITES


def suites() -> None:
    """List the built-in suites."""
    networks = [suite.layers() for suite in SUITES.values()]
    operations = [sum(layer.repeats * layer.workload.problem.operations for layer in layers) for layers in networks]
    Terminal().table(
        [
            Column("suite", list(SUITES), numeric=False),
            Column("network", [suite.description for suite in SUITES.values()], numeric=False),
            Column("layers", [str(sum(layer.repeats for layer in layers)) for layers in networks]),
            Column("distinct", [str(len(layers)) for layers in networks]),
            Column("GFLOP", [f"{count / 1e9:.2f}" for count in operations]),
        ]
    )
