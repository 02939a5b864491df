"""Whether dnnkit slows PyTorch, Numba or ONNX Runtime in the same process.

Run it as `python -m benchmarks.neighbours` on a quiet machine. Only the neighbour's call is timed, in processes of its
own, with dnnkit absent, idle after a call, or called before each. `again` repeats the first, to show the noise.
"""

import importlib.util
import statistics
import subprocess
import sys
import time

from tests.cpu import neighbours

NAMES = ("torch", "numba", "onnxruntime")
COMPANY = ("absent", "again", "idle", "in turn")
SECONDS, ROUNDS = 0.5, 3


def median_seconds(name, company):
    theirs = getattr(neighbours, name)()
    ours = neighbours.dnnkit() if company in ("idle", "in turn") else theirs
    theirs(), ours()
    times, deadline = [], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        if company == "in turn":
            ours()
        start = time.perf_counter()
        theirs()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_new_process(name, company):
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.neighbours", name, company]))


if __name__ == "__main__" and len(sys.argv) == 3:
    print(median_seconds(*sys.argv[1:]))
elif __name__ == "__main__":
    print(f"{'':14}{'alone, us':>10}" + "".join(f"{company:>10}" for company in COMPANY[1:]))
    for name in filter(importlib.util.find_spec, NAMES):
        rounds = [[in_new_process(name, company) for company in COMPANY] for _ in range(ROUNDS)]
        alone, *beside = map(min, zip(*rounds))
        print(f"{name:14}{1e6 * alone:10.0f}" + "".join(f"{each / alone:9.2f}x" for each in beside), flush=True)
