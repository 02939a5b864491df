"""GPU tests under compute-sanitizer: python -m tests.gpu.sanitize [--tools A,B] [--processes N] [pytest's arguments]"""

import argparse
import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import dnnkit

EVERY_KERNEL = ["tests/gpu/test_every_kernel.py::test_each_kernel", "tests/gpu/test_links.py::test_a_link"]

# Each tensor is then an allocation of its own, whose bounds the sanitizer knows.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}


def kernels_in_the_source():
    """A kernel is what waits for the stream, by `begin` or one of the helpers that are named like it."""
    root = Path(dnnkit.__file__).parent
    return {
        ".".join([*path.relative_to(root.parent).with_suffix("").parts, function.name])
        for path in root.rglob("*.py")
        if "gpu" in str(path.relative_to(root))
        for function in ast.parse(path.read_text()).body
        if isinstance(function, ast.FunctionDef) and function.decorator_list and not function.name.startswith("begin")
        if any(isinstance(node, ast.Call) and "begin" in ast.unparse(node.func) for node in ast.walk(function))
    }


def warp_dispatchers():
    """Each kernel that specialises its warps, with the line of its `def`, where Triton puts code of its own.

    There the waiting warps read which part to run, from a byte that the first warps write. Barriers order the two, but
    they stand at different addresses, and racecheck reports a race.
    """
    return {
        (function.name, function.lineno)
        for path in Path(dnnkit.__file__).parent.rglob("*.py")
        if "warp_specialize" in (text := path.read_text())
        for function in ast.parse(text).body
        if isinstance(function, ast.FunctionDef) and "warp_specialize(" in ast.unparse(function)
    }


def findings(output):
    """The first lines of the sanitizer's reports, but for those that racecheck makes of Triton's dispatch."""
    excused = [
        rf"Race reported between Read access at {name}\+\w+ in \w+\.py:{line}$" for name, line in warp_dispatchers()
    ]
    firsts = re.findall(r"(?<!=)={9} (\S.*)", output)
    return [line for line in firsts if not re.search("|".join(["^COMPUTE-SANITIZER$", "SUMMARY", *excused]), line)]


def passes(tool, arguments):
    command = ["compute-sanitizer", "--tool", tool, "--target-processes", "all", "--print-limit", "0"]
    if tool == "racecheck":  # It would spend most of its time on the references' kernels.
        names = sorted({name.rpartition(".")[2] for name in kernels_in_the_source()})
        command += ["--kernel-name", f"regex=^({'|'.join(names)})$"]
    if tool == "memcheck":  # Otherwise a step off one array could land in the next.
        command += ["--padding", "512"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:benchmark", *arguments]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        output = ""
        for line in process.stdout:
            print(line, end="", flush=True)
            output += line
    found, finished = findings(output), "SUMMARY" in output
    print(
        f"{tool}: {len(found)} findings, and the tests {'FAILED' if process.returncode or not finished else 'passed'}"
    )
    return finished and not (found or process.returncode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=lambda text: text.split(","), default="memcheck,racecheck")
    parser.add_argument("--processes", default="8")
    options, tests = parser.parse_known_args()
    verdicts = [passes(tool, ["-n", options.processes, *(tests or EVERY_KERNEL)]) for tool in options.tools]
    sys.exit(not all(verdicts))
