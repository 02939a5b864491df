"""Running a script in a process of its own, which must succeed within a time limit."""

import os
import subprocess
import sys
import textwrap

# The opening of a script.
ONES = """
    import os, signal, threading, time, traceback
    import numpy as np
    import dnnkit as dk
    from dnnkit.backends.cpu import threads

    def check(outputs=16, side=32, threads=4):
        with dk.config(threads=threads, transforms=False):
            assert np.all(dk.conv(np.ones((8, 16, side, side), "f4"), np.ones((outputs, 16, 3, 3), "f4")) == 144)

    def in_child(work):
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)  # so that one that hangs does not outlive the test
                work()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def in_threads(work, count=8):
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(count) as pool:
            for each in [pool.submit(work) for _ in range(count)]:
                each.result()
"""

# The opening of one that goes through a call of every primitive, but neither compiles nor runs a kernel.
DRY_CALLS = """
    from dnnkit.backends.cpu import code, launch
    from tests.profiler.calls import CALLS

    def dry_calls():
        described, nothing = {}, code.Code(b"kernel=0 multiply=0 launch=0 serve=0\\n\\n0")
        code.load = lambda description: described.update({repr(description): description}) or nothing
        launch.Launch.run, launch.threads.prepare = lambda *anything: None, lambda threads: None
        for function, args, kwargs in CALLS.values():
            function(*args, **kwargs)
        return described
"""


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
