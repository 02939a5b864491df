import json
import shlex
import sys
import types
from collections import OrderedDict
from dataclasses import dataclass

import pytest

from dnnkit.cli import main
from dnnkit.core.arrays import to_numpy
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Kernel
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.ops.conv.api import CONV
from dnnkit.profiler import peers
from dnnkit.profiler.benches import cpu
from dnnkit.profiler.peers import isa
from tests.profiler.scripted import USUAL, Script


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def dnnkit(capsys):
    """Runs a command line in this process."""

    def run(line):
        status = main(shlex.split(line))
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    for duration in ("WARM_UP", "TURN", "PROBE", "LONGEST_SETTLING"):
        monkeypatch.setattr(cpu, duration, 0)


@pytest.fixture(autouse=True)
def untouched_process(monkeypatch):
    """Racing a peer sets variables, PyTorch's threads and malloc's policy, which other tests must not inherit."""
    monkeypatch.setattr(isa, "X86_CEILINGS", dict.fromkeys(isa.X86_CEILINGS, ()))
    if not peers.why_missing("torch"):
        monkeypatch.setattr("dnnkit.profiler.peers.pytorch._keep_freed_memory", lambda: None)
        monkeypatch.setattr("torch.set_num_threads", lambda count: None)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The path of a tuning store that does not exist yet. No plan from before or from it outlives the test."""
    monkeypatch.setenv("DNNKIT_CACHE_DIR", str(tmp_path / "cache"))
    for primitive in PRIMITIVES.values():
        monkeypatch.setitem(vars(primitive), "runners", OrderedDict())
    return tmp_path / "cache" / "tuning.json"


@pytest.fixture
def algorithms(monkeypatch):
    """Replaces a primitive's algorithms, cheapest first. Each is given as a reason to decline, or as `store(out, y)`,
    which gets the right result to store or to spoil."""

    def install(primitive=CONV, **behaviours):
        prefix = f"scripted_{primitive.function.__name__}"
        for cost, (name, behaviour) in enumerate(behaviours.items()):
            monkeypatch.setitem(sys.modules, f"{prefix}_{name}", scripted_algorithm(primitive, behaviour, cost))
        scripted = tuple(Algorithm(name, "cpu", f"{prefix}_{name}") for name in behaviours)
        monkeypatch.setitem(vars(primitive), "algorithms", scripted)
        monkeypatch.setitem(vars(primitive), "runners", OrderedDict())

    return install


def scripted_algorithm(primitive, behaviour, cost):
    def candidates(problem, settings):
        def run(arrays, addresses):
            behaviour(arrays[-1], primitive.reference(problem, *(a if a is None else to_numpy(a) for a in arrays)))

        return [Candidate("scripted", cost, 0, lambda: Kernel(run, 0))]

    reason = behaviour if isinstance(behaviour, str) else None
    return types.SimpleNamespace(candidates=candidates, why_not=lambda problem, settings: reason)


@pytest.fixture
def script(store, monkeypatch):
    """An empty store, and the usual scripted tiles in place of convolution's kernels."""
    script = Script(monkeypatch)
    script.install(*USUAL)
    return script
