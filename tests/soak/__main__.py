"""Seeded random problems for every primitive, on watched memory. `python -m tests.soak --help` has the options."""

import argparse
import faulthandler
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections import Counter

import pytest

from dnnkit.backends.cpu import targets
from dnnkit.core.spec import Device
from tests import guarded
from tests.soak.draw import FAMILY, Draw
from tests.soak.problems import DRAWERS
from tests.soak.seeds import Outcome, run_drawn

HANG = 300  # seconds


def parse(arguments):
    names, isas = [each.__name__ for each in DRAWERS], [each.name for each in targets.available()]
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="how many problems to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing after this time")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--every", type=int, default=1, help=f"the step between seeds; {FAMILY} share their kernels")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu", help="without a card, Triton's interpreter")
    parser.add_argument("--scale", type=float, default=1.0, help="of batches and images; the interpreter wants 0.05")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PRIMITIVE")
    parser.add_argument("--isa", nargs="+", choices=isas, default=isas)
    parser.add_argument("--variants", nargs="+", default=[], metavar="WORD", help="run only those named with one")
    parser.add_argument("--verbose", action="store_true", help="print each problem before it runs")
    options = parser.parse_args(arguments)
    options.repeat = [parser.prog, "--count 1 --processes 1 --verbose"]
    for name in ("device", "scale", "only", "isa", "variants"):  # They change what a seed draws.
        if (value := getattr(options, name)) != parser.get_default(name):
            options.repeat += [f"--{name}", *(value if isinstance(value, list) else [str(value)])]
    return options


def work(connection, options):
    """Runs the seeds that it is sent, and answers with an outcome for each."""
    faulthandler.enable()
    patch = pytest.MonkeyPatch()
    guarded.guard_workspaces(patch)
    if options.device == "gpu":
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or each process would keep gigabytes of a card
        from tests.gpu import conftest

        conftest.use_a_gpu(patch)
    functions = [each for each in DRAWERS if each.__name__ in options.only]
    announce = (lambda text: print(text, flush=True)) if options.verbose else lambda text: None
    while (seeds := connection.recv()) is not None:
        for seed in seeds:
            signal.alarm(HANG)
            draw = Draw(seed, Device(options.device), options.scale)
            connection.send(run_drawn(draw, functions, options.isa, announce, options.variants))
        signal.alarm(0)


class Worker:
    """A process with some seeds to run. If it dies, another takes those after the one that killed it."""

    def __init__(self, options):
        self._options, self.seeds = options, []
        self._start()

    def _start(self):
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=work, args=(theirs, self._options))
        self._process.daemon = True
        self._process.start()
        theirs.close()

    def fileno(self):
        return self._connection.fileno()

    def give(self, seeds):
        self.seeds = list(seeds)
        self._connection.send(self.seeds)

    def outcome(self):
        seed = self.seeds.pop(0)
        try:
            return self._connection.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode
        self._start()
        self.give(self.seeds)
        how = signal.Signals(-code).name if code < 0 else f"status {code}"
        return Outcome(seed, (), "the process hung" if how == "SIGALRM" else f"the process ended with {how}")

    def end(self):
        self._connection.send(None)
        self._process.join()


def outcomes(options):
    """A family goes to one process, so that its kernels compile once."""
    seeds = range(options.first, options.first + options.count * options.every, options.every)
    families = ([*members] for _, members in itertools.groupby(seeds, lambda seed: seed // FAMILY))
    deadline, workers = time.monotonic() + options.seconds, [Worker(options) for _ in range(options.processes)]
    while True:
        for worker in workers:
            if not worker.seeds and time.monotonic() < deadline:
                worker.give(next(families, []))
        if not (busy := [worker for worker in workers if worker.seeds]):
            break
        for worker in multiprocessing.connection.wait(busy):
            yield worker.outcome()
    for worker in workers:
        worker.end()


def main(arguments=None):
    options, start, kernels, faults = parse(arguments), time.monotonic(), Counter(), Counter()
    for seed, kernel, fault in outcomes(options):
        if not (kernel or fault):
            continue
        kernels[kernel] += 1
        faults[seed // FAMILY] += bool(fault)
        if fault and faults[seed // FAMILY] == 1:  # The rest of its family would mostly say the same.
            print(f"seed {seed}: {fault}\n  repeat with: {' '.join(options.repeat)} --first {seed}\n", flush=True)
        if kernels.total() % 10_000 == 0:
            print(f"{kernels.total()} problems in {time.monotonic() - start:.0f} s", flush=True)
    for place in range(4):
        counts = Counter(kernel[place] for kernel in kernels.elements() if kernel)
        print(", ".join(f"{name or 'plain'} {count}" for name, count in counts.most_common()), end="\n\n")
    seconds = time.monotonic() - start
    print(f"{kernels.total()} problems from seed {options.first} in {seconds:.0f} s: {faults.total()} faults")
    return int(faults.total() > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="dnnkit-soak-") as cache:
        os.environ.setdefault("DNNKIT_CACHE_DIR", cache)  # Thousands of odd kernels would push out the user's own.
        sys.exit(main())
