"""Writing results out."""

from typing import Protocol

from dnnkit.profiler.rows import Row
from dnnkit.profiler.workload import Layer


class Report(Protocol):
    def add(self, layer: Layer, rows: list[Row]) -> None:
        """Take a layer's results as soon as they exist."""

    def finish(self) -> None:
        """Called once, even after an interruption."""
