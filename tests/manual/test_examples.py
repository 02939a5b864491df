"""Every example in the manual works.

A page's Python blocks are one program, in which the CPU stands in for a missing card. Its command lines are one
session. One that needs a missing card stops once its problems are parsed and checked, and so does a long one unless the
profile is thorough.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import dnnkit as dk
from dnnkit.cli import main, suite_commands
from dnnkit.core.spec import CPU
from dnnkit.profiler.benches import open_bench
from tests.effort import THOROUGH
from tests.gpu.subprocesses import run_module
from tests.manual.pages import PAGES, blocks, command_lines
from tests.manual.public import ROOT
from tests.onnx_models.common import model_of, normal
from tests.profiler.conftest import brief_timing, store, untouched_process  # noqa: F401
from tests.profiler.test_saved import FORMAT_1

HAS_CARD = torch.cuda.is_available()
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # as torchrun sets them
LONG = {"tune", "--against", "--algorithm", *suite_commands.COMMANDS}

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    """A working folder with the files that the manual takes its reader to have."""
    monkeypatch.chdir(tmp_path)
    np.save("input.npy", x := normal(1, 8, 6, 6))
    onnx.save(model_of("c = Conv(x, w) y = Relu(c)", {"x": x}, w=(8, 8, 3, 3)), "model.onnx")
    Path("train.log").write_text("MIOpenDriver conv -n 2 -c 8 -H 6 -W 6 -k 8 -F 1\n")
    Path("inputs/conv").mkdir(parents=True)
    Path("inputs/conv/shapes_resnet_50").write_text('mb50ic64ih56oc64kh1ph0n"res2a_branch2a"\n')
    for name in ("cpu.jsonl", "gpu.jsonl"):
        shutil.copy(FORMAT_1, name)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks(text, "python")])
def test_the_python_runs(page, monkeypatch):
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    program = ""
    for above, block in blocks(PAGES[page], "python"):
        program += "\n" * (above - program.count("\n")) + block  # so that a traceback has the page's line numbers
    if "import triton" in program:  # which cannot compile beside the interpreter
        Path("example.py").write_text(program)
        run_module("example")
    else:
        exec(compile(program if HAS_CARD else program.replace('"cuda"', '"cpu"'), ROOT / page, "exec"), {})


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if command_lines(text)])
def test_the_commands_run(page, monkeypatch, capsys):
    for line in command_lines(PAGES[page]):
        line, _, target = re.sub(r" +#.*", "", line).partition(" > ")
        piped = ""
        for words in map(shlex.split, line.split(" | ")):
            if "dnnkit" in words:
                with monkeypatch.context() as patch:
                    patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
                    status, (piped, complaints) = run(words, patch), capsys.readouterr()
                regressed = status == 1 and "--fail-on-regression" in words  # which the machine's noise decides
                assert status == 0 or regressed, f"{line}\n{complaints}"
            else:
                piped = subprocess.run(words, input=piped, capture_output=True, text=True, check=True).stdout
        Path(target or os.devnull).write_text(piped)


def run(words, patch):
    variables, arguments = words[: words.index("dnnkit")], words[words.index("dnnkit") + 1 :]
    if ("cuda" in arguments and not HAS_CARD) or (LONG.intersection(arguments) and not THOROUGH):
        if arguments[0] == "tune":  # which has no --list
            patch.setattr("dnnkit.cli.tune.open_bench", lambda device: open_bench(CPU))
            patch.setattr("dnnkit.cli.tune._tune_each", lambda *ignored: 0)
        else:
            arguments.append("--list")
    with dk.config(**dict(each.removeprefix("DNNKIT_").lower().split("=") for each in variables)):
        return main(arguments)
