"""Recipes, and the suite of layers that are bound by memory."""

import subprocess
import sys

import numpy as np
import pytest

import dnnkit as dk

NEW_PRIMITIVE = """
from dataclasses import replace
from dnnkit.dispatch.recipe import BLEND, Flag, Recipe
from dnnkit.ops.softmax.api import SOFTMAX

def attend(x, axis=1, *, algorithm="auto", out=None, blend=None): ...

RECIPES = [Recipe(replace(SOFTMAX, function=attend), "A new one.", (Flag("axis", "per_axis", "1", "Which."), BLEND))]
"""


def test_a_new_folder_is_a_new_subcommand(tmp_path):
    (folder := tmp_path / "attention").mkdir()
    (folder / "__init__.py").touch()
    (folder / "profiling.py").write_text(NEW_PRIMITIVE)
    script = f"import dnnkit.ops; dnnkit.ops.__path__.append({str(tmp_path)!r}); from dnnkit.cli import main; main()"
    command = [sys.executable, "-c", script, "profile", "attend", "--input=3,40", "--axis=0", "--no-time", "--json"]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert '"primitive": "attend"' in done.stdout, done.stderr
    assert '"status": "passed"' in done.stdout


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_the_suite_and_its_peers_pass(dnnkit, layout):
    pytest.importorskip("onnxruntime")
    rows = dnnkit(f"profile layers --batch-size 1 --layout {layout} --against torch,onnxruntime --no-time --json").rows

    assert {row["status"] for row in rows} == {"passed"}
    assert sum(row["name"].endswith(".backward") for row in rows) == 16
    assert {row["peers"][0]["status"] for row in rows} == {"passed"}
    assert "failed" not in {peer["status"] for row in rows for peer in row["peers"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_pool --input 1,1,4,4", "--window"),
        ("max_pool --input 1,1,4,4 --window 2,x", "--window takes integers"),
        ("avg_pool_backward --input 1,1,4,4 --window 5", "do not fit"),
        ("avg_pool --input 1,1,4,4 --window 2 --dtype int8", "--dtype must be one of"),
        ("max_pool_backward --input 1,1,4,4 --window 2 --index-dtype bool", "--index-dtype must be one of"),
        ("dropout --input 5 --p 2 --list", "p must be from 0 to 1"),
        ("softmax --input 5", "axis must be from -1 to 0"),
        ("lrn --input 2,3 --size 3 --blend 1", "blend must be a pair"),
    ],
)
def test_bad_flags_are_named(dnnkit, line, message):
    run = dnnkit(f"profile {line}")

    assert (run.status, run.out) == (2, "")
    assert message in run.err


def test_the_fast_softmax_overflows_and_so_runs_only_by_name(store):
    x = np.float32([[100, 100]])

    assert np.isnan(dk.softmax(x, algorithm="fast")).all()
    assert "only by name" in {each.algorithm: each.why_not for each in dk.find(dk.softmax, x)}["fast"]
    assert dk.softmax(x).tolist() == [[0.5, 0.5]]


def test_indices_of_a_large_global_pooling_are_checked_on_samples(dnnkit):
    (row,) = dnnkit("profile adaptive_max_pool_backward --input 8,2048,7,7 --no-time --json").rows

    assert row["status"] == "passed"
