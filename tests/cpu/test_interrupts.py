"""Ctrl-C reaches the caller, and afterwards the process still works, from any thread."""

import json
import signal

import pytest

from tests.cpu.scripts import ONES, run, start
from tests.effort import THOROUGH

CTRL_C = """
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def interrupted(work):
        try:
            work()
        except KeyboardInterrupt:
            return True
"""
STALLED_COMPILER = """
    from dnnkit.backends.cpu import compiler
    check()
    compile_module, go_on = compiler.compile_module, threading.Event()
    def stalled(module):
        compiler.compile_module = compile_module
        ctrl_c()
        go_on.wait()
        print("compiled", bool(compile_module(module)))
        return compile_module(module)
    compiler.compile_module = stalled
    assert interrupted(lambda: check(17))
    go_on.set()
"""


@pytest.mark.parametrize("then", ["in_threads(lambda: check(17))", ""], ids=["the_call_again", "exit"])
def test_during_a_compilation_which_ends_by_itself(then, tmp_path):
    assert run(ONES, CTRL_C, STALLED_COMPILER, then, DNNKIT_CACHE_DIR=tmp_path) == "compiled True\n"


@pytest.mark.parametrize("seed", range(10 if THOROUGH else 1))
def test_at_random_moments_of_first_calls(seed, tmp_path):
    script = f"""
        import random
        random.seed({seed})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def attempt(outputs, seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            check(outputs, threads=2 + outputs)
            signal.setitimer(signal.ITIMER_REAL, 0)
        count = 0
        for outputs in range(1, 5):
            seconds = 1e-4
            while interrupted(lambda: attempt(outputs, 1e-6 + seconds * random.random())):
                seconds, count = seconds * 1.1, count + 1
        assert count > 20 and dk.core.settings.chosen.get() is None
        in_threads(lambda: check(20), 2)
    """
    assert run(ONES, CTRL_C, script, DNNKIT_CACHE_DIR=tmp_path) == ""


def test_during_a_kernel_which_ends_first():
    script = """
        x, w, out = np.ones((16, 64, 66, 66), "f4"), np.ones((64, 64, 3, 3), "f4"), np.zeros((16, 64, 64, 64), "f4")
        with dk.config(threads=3):
            plan = dk.plan(dk.conv, x, w := dk.pack(w), out=out, algorithm="direct")
        def once_it_writes():
            while not out[0, 0, 0, 0]:
                time.sleep(1e-4)
            ctrl_c()
        def work():
            threading.Thread(target=once_it_writes).start()
            while True:
                plan(x, w, out=out)
        assert interrupted(work) and np.all(out == 576)
        in_threads(check, 2)
    """
    run(ONES, CTRL_C, script)


def test_while_workers_start_none_gets_a_second_thread():
    script = """
        start = threads._python.PyThread_start_new_thread
        def start_and_stop(*arguments):
            threads._python.PyThread_start_new_thread = start
            start(*arguments)
            raise KeyboardInterrupt
        threads._python.PyThread_start_new_thread = start_and_stop
        assert interrupted(check)
        assert threads.pool.workers == 1
        check()
    """
    run(ONES, CTRL_C, script)


def test_during_a_search_which_stores_nothing(tmp_path):
    script = """
        from dnnkit.dispatch.tuning import scratch, store
        find = lambda: dk.find(dk.activate, np.ones(8, "f4"), "relu")
        timed, scratch.Scratch.time = scratch.Scratch.time, lambda *anything: [ctrl_c(), time.sleep(60)]
        assert interrupted(find) and not store.current().entries
        scratch.Scratch.time = timed
        in_threads(find, 1)
        assert len(store.read().entries) == 1
    """
    run(ONES, CTRL_C, script, DNNKIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("command", ["profile", "tune"])
def test_the_command_line_ends_quietly_and_keeps_what_it_had(command, tmp_path):
    arguments = [command, "resnet50", "--json", *["--seconds", "0.01"] * (command == "tune")]
    script = f"import sys; from dnnkit.cli import main; sys.exit(main({arguments}))"
    with start(ONES, CTRL_C, script, DNNKIT_CACHE_DIR=tmp_path) as process:
        first = next(line for line in process.stdout if not line.startswith("["))  # past the lines of progress
        process.send_signal(signal.SIGINT)
        rows = [json.loads(line) for line in (first, *process.stdout) if not line.startswith("[")]
    assert process.returncode == 130
    assert {row["status"] for row in rows} == {"passed"}
    if command == "tune":
        assert len(json.loads((tmp_path / "tuning.json").read_text())["entries"]) >= len(rows)
