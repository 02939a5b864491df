"""Running a module of these tests in a process of its own."""

import os
import subprocess
import sys

from tests.effort import THOROUGH

# Cross-compiling is the slowest of the tests, and sm_80 takes the paths of sm_90 without what is Hopper's.
TARGETS = ["sm_90", "gfx942", *["sm_80"] * THOROUGH]


def run_module(module, *arguments, **variables):
    """Its standard output. It must succeed, and it never runs in Triton's interpreter."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"} | variables
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
