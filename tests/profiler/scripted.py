"""Algorithms for convolution whose estimates, times and faults a test dictates."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import dnnkit as dk
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Kernel
from dnnkit.dispatch.tuning.scratch import Scratch
from dnnkit.ops.conv.api import CONV
from tests.profiler.common import right

X, W = np.ones((1, 4, 6, 6), np.float32), np.ones((4, 4, 3, 3), np.float32)


@dataclass
class Tile:
    algorithm: str
    variant: str
    estimate: float
    seconds: float
    workspace: int = 0
    store: Callable = right  # takes out and the right result


@dataclass
class Script:
    monkeypatch: object
    built: list = field(default_factory=list)
    latest: Tile | None = None

    def install(self, *tiles):
        for name in (names := dict.fromkeys(tile.algorithm for tile in tiles)):
            module = types.SimpleNamespace(
                candidates=lambda problem, settings, name=name: [
                    self._candidate(tile, problem) for tile in tiles if tile.algorithm == name
                ]
            )
            self.monkeypatch.setitem(sys.modules, f"tiles_of_{name}", module)
        scripted = tuple(Algorithm(name, "cpu", f"tiles_of_{name}", transforms=name == "winograd") for name in names)
        self.monkeypatch.setitem(vars(CONV), "algorithms", scripted)
        self.monkeypatch.setattr(Scratch, "time", lambda scratch, call, latest: call() or self.latest.seconds)
        self.monkeypatch.setattr("dnnkit.dispatch.tuning.search.LONG_CALL", np.inf)
        self.monkeypatch.setattr("dnnkit.dispatch.tuning.search.TIME_ALLOWED", {"cpu": 1e6})
        CONV.runners.clear()

    def _candidate(self, tile, problem):
        def run(arrays, addresses):
            self.latest = tile
            tile.store(arrays[-1], CONV.reference(problem, *map(_plain, arrays)))

        def build():
            self.built.append(tile.variant)
            return Kernel(run, tile.workspace)

        return Candidate(tile.variant, tile.estimate, tile.workspace, build)


def _plain(array):
    return array._array if isinstance(array, dk.Packed) else array


# The model has them in the wrong order.
USUAL = (
    Tile("direct", "narrow", 1.0e-3, 4e-3),
    Tile("direct", "wide", 1.1e-3, 3e-3),
    Tile("gemm", "rows", 1.2e-3, 2e-3, workspace=100),
    Tile("winograd", "F4", 1.3e-3, 1e-3, workspace=1000),
)


def chosen(x=X, w=W, **options):
    return dk.plan(dk.conv, x, w, **options).variant
