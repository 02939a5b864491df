"""What can be said of an install without a package index. `make installs` does the rest."""

import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

import dnnkit as dk
from dnnkit.cli import main
from dnnkit.core.settings import Settings
from dnnkit.core.spec import Device
from dnnkit.dispatch.choose import survey
from dnnkit.ops.conv.api import CONV
from tests.installs.check import EXTRAS, ROOT, USES


@pytest.fixture
def without(monkeypatch):
    def hide(package):
        monkeypatch.setitem(sys.modules, package, None)
        for name in [name for name in sys.modules if name.startswith(f"dnnkit.{package}")]:
            monkeypatch.delitem(sys.modules, name)

    return hide


def test_the_wheel_is_whole_and_runs_with_no_compiler_and_no_extra(tmp_path):
    source, installed = tmp_path / "checkout", tmp_path / "installed"
    shutil.copytree(ROOT / "src/dnnkit", source / "src/dnnkit", ignore=shutil.ignore_patterns("__pycache__"))
    files = {str(path.relative_to(source / "src")) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(tmp_path / f"dnnkit-{dk.__version__}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if name.startswith("dnnkit/")} == files
        wheel.extractall(installed)

    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'triton', 'onnx']))"
    program = f"{hide}; import dnnkit.cli; print(dnnkit.__file__); sys.exit(dnnkit.cli.main())"
    command = [sys.executable, "-c", program, "profile", "resnet50", "--match", "res5b.reduce", "--no-time"]
    variables = os.environ | {"PATH": "", "PYTHONPATH": str(installed), "DNNKIT_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(installed)) and "passed" in done.stdout


def test_make_installs_tries_every_extra():
    assert USES.keys() == EXTRAS.keys() - {"test"}


@pytest.mark.parametrize("extra", ["torch", "onnx"])
def test_an_import_names_its_extra(extra, without):
    without(extra)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {extra};.*'dnnkit\[{extra}\]'"):
        __import__(f"dnnkit.{extra}")


@pytest.mark.parametrize(
    ("package", "line", "extra"),
    [
        ("onnx", "run model.onnx", "onnx"),
        ("onnx", "profile model.onnx", "onnx"),
        ("onnx", "tune model.onnx", "onnx"),
        ("torch", "profile resnet50 --device cuda", "gpu"),
        ("triton", "tune resnet50 --device cuda", "gpu"),
        ("triton", "run model.onnx --device cuda", "gpu"),
    ],
)
def test_a_command_names_its_extra(package, line, extra, without, capsys):
    without(package)

    assert main(line.split()) == 2
    assert f"needs {package}; install the extra with: pip install 'dnnkit[{extra}]'" in capsys.readouterr().err


def test_a_call_on_a_gpu_names_the_extra_without_triton(without):
    problem = SimpleNamespace(out=SimpleNamespace(device=Device("gpu")))
    without("triton")
    with pytest.raises(dk.Unsupported, match=r"needs triton;.*'dnnkit\[gpu\]'"):
        survey(CONV.algorithms, "auto", problem, Settings())


def test_another_librarys_array_on_a_gpu_names_the_extra_without_pytorch(without):
    class OnACard:
        def __dlpack_device__(self):
            return 2, 0

    without("torch")
    with pytest.raises(dk.Error, match=r"needs torch;.*'dnnkit\[gpu\]'"):
        dk.activate(OnACard(), "relu")
