"""`dnnkit run`, and `profile` and `tune` on a model."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dnnkit.onnx
from dnnkit.cli import main
from dnnkit.dispatch.find import subject_of
from tests.onnx_models.common import assert_near, judged, model_of, normal
from tests.profiler.conftest import brief_timing, store, untouched_process  # noqa: F401

MODEL = model_of(
    "a = Conv(x, w) r = Relu(a) e = Conv(r, w) f = Relu(e) file = Concat<axis=1>(r, f) y = Mul(file, gain)",
    "float[N, 8, H, 6] x, float[1] gain",
    "y, file",
    w=(8, 8, 1, 1),
)
INPUTS = {"x": normal(2, 8, 5, 6), "gain": normal(1)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "my model.onnx")
    np.save("x.npy", np.asfortranarray(INPUTS["x"].astype(">f4")))
    np.save("gain.npy", INPUTS["gain"])
    np.savez_compressed("both.npz", **INPUTS)


def command(name, line):
    return main([name, "my model.onnx", *shlex.split(line)])


@pytest.mark.parametrize("inputs", ["x.npy gain.npy", "gain=gain.npy x.npy", "both.npz"])
def test_run_saves_and_summarises_the_outputs(inputs, capsys):
    assert command("run", inputs) == 0
    saved, expected = np.load("outputs.npz"), judged(MODEL, INPUTS)
    assert_near([saved["y"], saved["file"]], expected)
    assert f"{expected[0].max():.4g}" in capsys.readouterr().out


def test_random_inputs_follow_their_seed():
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert command("run", f"--shape x=3,8,2,6 --seed {seed} --output {name}.npz") == 0
    a, b, c = (np.load(f"{name}.npz")["y"] for name in "abc")
    assert a.shape == (3, 16, 2, 6) and np.array_equal(a, b) and not np.array_equal(a, c)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give an array or --shape"),
        ("--shape 1,9,2,6", "must have shape ('N', 8, 'H', 6)"),
        ("--shape z=1", "--shape takes"),
        ("--shape 99999,8,99999,6", "over the limit"),
        ("x.npy", "'gain' is missing"),
        ("x.npy gain.npy gain.npy", "too many"),
        ("x.npy g=gain.npy", "no input 'g'"),
        ("absent.npy", "No such file"),
        ("cut.npy gain.npy", "cut off"),
        ("'my model.onnx'", "no .npy or .npz"),
        ("both.npz --output y.npy", "must be a .npz"),
        ("x=x.npy gain.npy --output x.npy", "would overwrite"),
        ("both.npz --output nowhere/y.npz", "folder that exists"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(line, cause, capsys):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert command("run", line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["my model.onnx", "both.npz"], "would overwrite"), (["absent.onnx"], "absent.onnx")],
    ids=["an_input", "no_model"],
)
def test_profile_leaves_the_file_of_its_page_alone_when_it_refuses(arguments, cause, capsys):
    before = Path("both.npz").read_bytes()
    assert main(["profile", *arguments, "--html", "both.npz"]) == 2
    assert cause in capsys.readouterr().err and Path("both.npz").read_bytes() == before


def test_it_needs_no_pytorch():
    script = "import sys; sys.modules['torch'] = None; from dnnkit.cli import main; sys.exit(main(sys.argv[1:]))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, "run", "my model.onnx", "both.npz"], env=environment, check=True)
    assert Path("outputs.npz").exists()


def test_profile_times_the_whole_model_and_each_layer(capsys):
    assert (
        command("profile", "both.npz --against onnxruntime,openvino --threads 1 --match conv --json --html p.html") == 0
    )
    whole, layer = map(json.loads, capsys.readouterr().out.splitlines())
    assert (whole["primitive"], layer["primitive"], layer["repeats"]) == ("model", "conv", 2)
    for row in (whole, layer):
        assert row["status"] == "passed" and row["ratio"] == row["peer_seconds"] / row["seconds"]
        assert {each["peer"] for each in row["peers"] if each["seconds"]} == {"onnxruntime", "openvino"}
    assert "The whole model" in (page := Path("p.html").read_text()) and "2 calls, by" in page
    assert main(["profile", *shlex.split(whole["problem"]), "--no-time"]) == 0
    assert "The whole model: dnnkit passed" in capsys.readouterr().out


@pytest.mark.usefixtures("store")
def test_tune_stores_a_winner_for_every_call_as_the_model_makes_it():
    assert command("tune", "both.npz --seconds 0.01") == 0
    with dnnkit.onnx.prepare(MODEL).program_for(INPUTS).instance() as instance:
        assert all(
            subject_of(call.function, call.arguments, call.keywords)[0].stored_choices() for call in instance.calls
        )
