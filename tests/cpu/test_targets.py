"""Kernels for processors that this machine is not."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import code, targets
from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.compiler import compile_module
from dnnkit.backends.cpu.linker import link
from dnnkit.backends.cpu.scheduler import Scheduler
from dnnkit.backends.cpu.values import F32
from dnnkit.core.dtypes import ALL_DTYPES, DTYPES
from dnnkit.ops.conv.cpu import tiled
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.quantized.cpu import kernel as integer
from tests.quantized_cases import CASES, draw_call

ROOT = Path(__file__).parents[2]
EMULATED_PYTHON = Path(os.environ.get("EMULATOR", ROOT / ".venv/emulator")) / "python"
TARGETS = [target for family in targets.FAMILIES.values() for target in family]


def targets_of(dtype):
    chosen = [target for target in TARGETS if target.serves(ALL_DTYPES[dtype])]
    return [pytest.param(target, dtype, id=f"{target.architecture}-{target.name}-{dtype}") for target in chosen]


@pytest.mark.parametrize(("target", "dtype"), [each for dtype in DTYPES for each in targets_of(dtype)])
def test_no_kernel_has_an_undefined_symbol(target, dtype):
    activation = {"float16": "gelu", "bfloat16": "mish", "float32": "tanh", "float64": "power"}[dtype]
    x, w = (np.ones(shape, DTYPES[dtype].numpy) for shape in ((1, 6, 5, 5), (6, 6, 3, 3)))
    problem = dk.plan(dk.conv, x, w, padding=1, activation=activation, algorithm="reference").problem
    layer = Layer.of(problem)._replace(target=target)
    dense = next(tiled.kernels(layer, patches=False))
    for kernel in (dense, dense.packing(problem.w)):
        assert b"kernel=" in code.build(kernel)  # which links it


@pytest.mark.parametrize(("target", "dtype"), targets_of("uint8"))
def test_no_integer_kernel_has_an_undefined_symbol(target, dtype, monkeypatch):
    monkeypatch.setattr(targets, "current", lambda dtype: target)
    for name in ("groups_residual", "saturating_with_outliers", "to_float16"):
        function, arrays, named = draw_call(CASES[name].but(residual=None))
        problem = dk.plan(function, *arrays, **named, algorithm="reference").problem
        assert b"kernel=" in code.build(integer.kernels(problem, patches=True)[-1])


@pytest.mark.parametrize("architecture", targets.FAMILIES)
def test_the_scheduler_has_no_undefined_symbol(architecture):
    assert b"launch=" in code.build(Scheduler(targets.FAMILIES[architecture][0]))


def test_the_linker_refuses_an_undefined_symbol():
    b = Builder(Module(targets.baseline()), "kernel", [F32], F32)
    b.give(b.math("sin", b.parameters[0]))
    with pytest.raises(RuntimeError, match="undefined symbol sinf"):
        link(compile_module(b.module))


def test_bfloat16_uses_the_dot_product_where_there_is_one():
    x, w = (np.ones(shape, DTYPES["bfloat16"].numpy) for shape in ((1, 3, 5, 5), (32, 3, 3, 3)))
    layer = Layer.of(dk.plan(dk.conv, x, w, algorithm="reference").problem)
    for target in TARGETS:
        text = next(tiled.kernels(layer._replace(target=target), patches=False)).generate().text()
        assert ("dpbf16ps" in text or "bfdot" in text) == target.bfloat16_dot


def test_an_instruction_set_of_the_other_architecture_is_refused():
    foreign = "neon" if targets.baseline().architecture == "x86_64" else "avx2"
    with dk.config(max_isa=foreign), pytest.raises(dk.InvalidArgument, match=f"max_isa.*{foreign}"):
        dk.conv(np.ones((1, 1, 3)), np.ones((1, 1, 1)))


@pytest.mark.skipif(not EMULATED_PYTHON.exists(), reason="`make test` installs the emulator, on Debian")
@pytest.mark.long
def test_the_other_architecture_under_an_emulator():
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}
    command = [EMULATED_PYTHON, "-m", "tests.emulated.cases"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split()[0] in set(targets.FAMILIES) - {targets.baseline().architecture}
