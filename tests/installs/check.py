"""Install dnnkit in each way that a user may, and use it there: python -m tests.installs.check [CHECK ...]

Each check has a fresh environment outside the checkout, with nothing else on its PATH, and so no compiler.
It installs the last commit, not the working tree. PyTorch is held to the tests' version, as each other takes gigabytes.
"""

import functools
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
TORCH = next(each for each in EXTRAS["test"] if each.startswith("torch=="))

# A use of each extra, as Python's arguments.
USES = {
    "torch": [
        "-c",
        """
import torch, dnnkit.torch
model, x = torch.nn.Conv2d(3, 8, 3), torch.randn(2, 3, 9, 9)
expected = model(x)
torch.testing.assert_close(torch.compile(model, backend="dnnkit")(x), expected)
torch.testing.assert_close(dnnkit.torch.accelerate(model)(x), expected)
""",
    ],
    "onnx": [
        "-c",
        """
import numpy, onnx, dnnkit.onnx
(y,) = dnnkit.onnx.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [numpy.float32([-1, 2])])
assert y.tolist() == [0, 2]
""",
    ],
    "gpu": ["-c", "import dnnkit.ops.conv.gpu.implicit_gemm, dnnkit.profiler.benches.gpu"],
    "peers": [
        "-c",
        """
import json, subprocess
rows = subprocess.check_output("dnnkit profile resnet50 --match res5b.reduce --against all --json".split())
passed = {each["peer"] for each in json.loads(rows)["peers"] if each["status"] == "passed"}
assert passed == {"torch", "onnxruntime", "openvino"}, passed
""",
    ],
    "examples": [str(ROOT / "examples/train_digits.py"), "--epochs", "1"],
}

# Those that lean most on each dependency.
TESTS = [
    *("test_interface.py", "cpu/test_targets.py", "cpu/test_numbers.py"),  # NumPy, llvmlite and ml_dtypes
    *("profiler/test_command_line.py", "profiler/test_reports.py"),  # Typer and Rich
    *("onnx_models/test_graphs.py", "onnx_models/test_refusals.py"),
    "profiler/test_peers.py",
    "gpu/test_compile.py::test_a_kernel_of_each_kind_compiles_for_sm_80",
]


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        venv.create(self.bin.parent, with_pip=True)

    def pip(self, *arguments):
        subprocess.run([self.bin / "python", "-Im", "pip", "--quiet", *arguments], cwd=self.folder, check=True)

    def install(self, *requirements, pins=()):
        (self.folder / "pins.txt").write_text("\n".join([TORCH, *pins]))
        self.pip("install", "--no-compile", "--constraint", "pins.txt", *requirements)

    def install_wheel(self, *extras, pins=()):
        self.pip("wheel", "--no-deps", f"git+{ROOT.as_uri()}")
        (wheel,) = self.folder.glob("*.whl")
        self.install("--only-binary", ":all:", f"{wheel}[{','.join(extras)}]" if extras else wheel, pins=pins)

    def run(self, program, *arguments, status=0):
        """All that it printed."""
        variables = {"PATH": str(self.bin), "HOME": str(self.folder), "OMP_NUM_THREADS": "1"}
        done = subprocess.run([program, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def use_without_extras(self):
        assert "23 of 23 layers" in self.run("dnnkit", "profile", "resnet50", "--html", "page.html")
        assert "--against" in self.run("dnnkit", "replay", "--help")
        assert "dnnkit[torch]" in self.run("python", "-c", "import dnnkit.torch", status=1)
        assert "dnnkit[onnx]" in self.run("dnnkit", "run", "model.onnx", status=2)
        assert "dnnkit[gpu]" in self.run("dnnkit", "profile", "resnet50", "--device", "cuda", status=2)
        assert "dnnkit[peers]" in self.run("dnnkit", "info")

    def test(self, pins):
        self.install_wheel("gpu", "onnx", "peers", pins=pins)
        self.install("pytest", "hypothesis", pins=pins)
        print(self.run("dnnkit", "info"), flush=True)
        options = "-q", "--tb=short", "-p", "no:cacheprovider", "-o", f"pythonpath={ROOT}"  # which leaves out src
        print(self.run("pytest", *options, *(f"{ROOT}/tests/{test}" for test in TESTS)).splitlines()[-1])


def wheel(environment):
    environment.install_wheel()
    environment.use_without_extras()


def git(environment):
    environment.install(f"git+{ROOT.as_uri()}")
    environment.use_without_extras()


def extra(name, environment):
    environment.install_wheel(name)
    environment.run("python", *USES[name])


def lowest(environment):
    declared = [*PROJECT["dependencies"], *(each for name in USES for each in EXTRAS[name])]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for each in declared)
    environment.test([f"{bound[1]}=={bound[2]}" for bound in bounds if bound and bound[1] != "torch"])


def newest(environment):
    environment.test([])


CHECKS = {
    "wheel": wheel,
    "git": git,
    **{name: functools.partial(extra, name) for name in USES},
    "lowest": lowest,
    "newest": newest,
}

if __name__ == "__main__":
    for name, check in [(name, CHECKS[name]) for name in sys.argv[1:] or CHECKS]:
        with tempfile.TemporaryDirectory(prefix="dnnkit-install-") as folder:
            check(Environment(Path(folder)))
        print(f"{name}: passed", flush=True)
