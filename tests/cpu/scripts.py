"""Running a script in a process of its own, which must succeed within a time limit."""

import os
import subprocess
import sys
import textwrap


def start(*parts, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    """Its output."""
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run(*parts, **variables):
    return finish(start(*parts, **variables))
