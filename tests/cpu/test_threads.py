"""The pool beside Python's threads, PyTorch's threads, fork and exit."""

import weakref
from unittest import mock

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import launch
from dnnkit.ops.conv.cpu.fft_transform import Schedule
from dnnkit.ops.dropout import generators
from tests.cpu.scripts import DRY_CALLS, ONES, run
from tests.effort import THOROUGH

BUSY_TORCH = "import torch; torch.set_num_threads(2); torch.ones(10**6).sum()"

with_and_without_torch = pytest.mark.parametrize("torch", ["", BUSY_TORCH], ids=["pool", "openmp"])


@with_and_without_torch
def test_a_forked_child_gets_workers_of_its_own(torch):
    script = """
        check()
        def child():
            check()
            assert threads.pool.workers == 3 and not threads.pool.omp_parallel
            in_child(check)
        in_child(child)
        check()
    """
    run(torch, ONES, script)


def test_a_forked_child_can_pack_a_tensor():
    run(BUSY_TORCH, ONES, "w = torch.ones(256, 256, 3, 3); in_child(lambda: dk.pack(w))")


def test_a_thread_with_a_small_stack(tmp_path):
    run(ONES, "threading.stack_size(1 << 17); in_threads(check)", DNNKIT_CACHE_DIR=tmp_path)


def test_a_fork_from_before_the_import_is_noticed():
    fork = """
        import os, sys
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] != 0)
    """
    run(BUSY_TORCH, fork, ONES, "check()")


def test_forking_while_another_thread_imports_or_compiles():
    script = """
        compiling = threading.Thread(target=lambda: [check(outputs) for outputs in range(17, 25)])
        compiling.start()
        for outputs in range(30, 34):
            in_child(lambda: check(outputs))
            time.sleep(0.05)
        compiling.join()
    """
    run(ONES, script)


def test_forking_while_other_threads_are_in_a_kernel():
    script = """
        check()
        done = threading.Event()
        def work():
            while not done.is_set():
                check()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            in_child(check)
        done.set()
    """
    run(ONES, script)


def test_a_child_inherits_no_lock_that_another_thread_holds(tmp_path):
    script = """
        from dnnkit.dispatch.tuning import search, store
        from dnnkit.ops.conv.problem import ConvProblem
        check()
        cached = next(each for each in vars(ConvProblem).values() if hasattr(each, "attrname"))
        holding = threading.Event()
        def hold():
            with search._searching, store._writing, threads._preparing, cached.lock:
                holding.set()
                threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        holding.wait()
        def child():
            check(side=33)
            assert dk.find(dk.activate, np.ones(8, "f4"), "relu")[0].seconds
        in_child(child)
    """
    run(ONES, script, DNNKIT_CACHE_DIR=tmp_path)


def test_a_child_may_run_an_onnx_model_that_another_thread_was_preparing():
    pytest.importorskip("onnxruntime")
    script = """
        import dnnkit.onnx
        from tests.onnx_models.common import model_of
        model = dnnkit.onnx.prepare(model_of("y = Relu(x)", "float[n] x", "float[n] y"))
        in_threads(model._lock.acquire, 1)
        in_child(lambda: np.testing.assert_equal(model.run(np.float32([-1, 2]))[0], [0, 2]))
    """
    run(ONES, script)


def test_no_primitive_imports_or_caches_where_a_fork_would_not_wait():
    script = """
        import functools, gc, sys
        from dnnkit.core import forking
        sys.addaudithook(lambda event, what: event != "import" or forking.guard._is_owned() or print(what[0]))
        dry_calls()
        for each in gc.get_objects():
            if type(each) is functools.cached_property and each.func.__module__.startswith("dnnkit"):
                print(each.func)
    """
    assert run(DRY_CALLS, script) == ""


@pytest.mark.parametrize("method", ["spawn", *["forkserver"] * THOROUGH])
def test_a_new_process_takes_packed_weights_and_hands_back_results_and_errors(method):
    script = f"""
        import multiprocessing
        x, w = np.ones((8, 16, 32, 32), "f4"), dk.pack(np.ones((16, 16, 3, 3), "f4"))
        expected = dk.conv(x, w)
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            assert np.array_equal(pool.apply(dk.conv, (x, w)), expected)
            try:
                pool.apply(dk.conv, (x[:, 1:], w))
            except dk.InvalidArgument:
                print("refused")
    """
    assert run(ONES, script) == "refused\n"


@with_and_without_torch
def test_eight_python_threads_from_the_first_call_on(torch, tmp_path):
    run(torch, ONES, "in_threads(lambda: [check() for _ in range(50)])", DNNKIT_CACHE_DIR=tmp_path)


def test_a_plan_keeps_the_table_of_a_thread_that_lost_the_race_to_cache_it():
    generators.xorwow_jumps.cache_clear()
    table = weakref.ref(generators.xorwow_jumps())
    plan = dk.plan(dk.dropout, x := np.ones(12345, np.float32), 0.5, seed=1, generator="xorwow")
    generators.xorwow_jumps.cache_clear()
    assert table() is not None
    assert np.array_equal(plan(x)[1], dk.dropout(x, 0.5, seed=1, generator="xorwow", algorithm="reference")[1])


def test_a_fourier_plan_keeps_the_schedule_that_it_points_into(monkeypatch):
    monkeypatch.setattr(Schedule, "of", staticmethod(Schedule.of.__wrapped__))  # as if it lost every race
    monkeypatch.setattr(launch.Launch, "__init__", launching := mock.Mock(side_effect=InterruptedError))
    x, w = np.ones((1, 8, 23, 29), np.float32), np.ones((8, 8, 3, 3), np.float32)
    for call in ((dk.conv, x, w), (dk.conv_backward_weights, x, x, w.shape)):
        with pytest.raises(InterruptedError):
            dk.plan(*call, padding=1, algorithm="fft")
        work = launching.call_args.args[0]
        assert work.arguments["fft.table"] == work.kept.arguments["fft.table"]


@pytest.mark.skipif(not THOROUGH, reason="compiles a kernel of every primitive")
def test_eight_threads_on_every_primitive_while_plans_and_kernels_are_dropped(tmp_path):
    script = """
        import copy, sys
        from dnnkit.backends.cpu import code
        from dnnkit.dispatch import primitive
        from tests.profiler.calls import CALLS
        primitive.MOST_PLANS = code.MOST_LOADED = 1
        sys.setswitchinterval(1e-5)
        def results():
            found = {}
            for name, (function, args, kwargs) in CALLS.items():
                seed = {"seed": 1} if name == "dropout" else {}
                result = function(*args, **copy.deepcopy(kwargs), **seed)
                found[name] = (result[0] if isinstance(result, tuple) else result).tobytes()
            return found
        together = []
        in_threads(lambda: together.append(results()))
        alone = results()
        assert not (differing := {name for each in together for name in alone if each[name] != alone[name]}), differing
    """
    run(ONES, script, DNNKIT_CACHE_DIR=tmp_path)


def test_threads_that_share_a_plan_get_their_own_results():
    script = """
        x, w = np.ones((2, 16, 20, 20), "f4"), dk.pack(np.ones((16, 16, 3, 3), "f4"))
        with dk.config(threads=3):
            plan = dk.plan(dk.conv, x, w, algorithm="direct")
        def work():
            for value in np.random.default_rng().integers(0, 1000, 300):
                assert np.all(plan(x * np.float32(value), w) == 144 * value)
        in_threads(work)
    """
    run(ONES, script)


def test_pytorchs_team_serves_in_place_of_the_pool_at_the_size_that_was_set():
    script = """
        def in_a_new_thread():
            before = len(os.listdir("/proc/self/task"))
            check(threads=None)
            assert len(os.listdir("/proc/self/task")) <= before
        threads.cores.available = lambda: 4
        torch.set_num_threads(1)
        check(threads=None)
        in_threads(in_a_new_thread, 1)
        check()
        assert threads.pool.omp_parallel and threads.pool.workers == 0
    """
    run(BUSY_TORCH, ONES, script, OMP_NUM_THREADS=4)


def test_idle_workers_sleep_without_waking_and_serve_again():
    script = """
        from dnnkit.backends.cpu.scheduler import ASLEEP
        def activity():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            lines = (line for task in sorted(others) for line in open(f"/proc/self/task/{task}/status"))
            return [line for line in lines if line.startswith("State") or "switches" in line]
        for _ in range(3):
            check()
            while any(worker.mailbox != ASLEEP for worker in threads.pool.worker[:3]):
                time.sleep(0.01)
            time.sleep(0.1)
            while "running" in str(before := activity()):
                time.sleep(0.01)
            time.sleep(0.2)
            assert activity() == before
    """
    run(ONES, script, OPENBLAS_NUM_THREADS=1)


def test_a_process_that_may_start_no_thread_still_compiles_and_runs(tmp_path):
    script = """
        threading.stack_size(1 << 50)
        check()
        assert threads.pool.workers == 0
    """
    run(ONES, script, DNNKIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("outputs", ["itertools.repeat(16)", "itertools.count(17)"], ids=["kernel", "compilation"])
def test_the_process_may_exit_with_work_in_flight(outputs, tmp_path):
    script = f"""
        import itertools
        check()
        threading.Thread(target=lambda: [check(each) for each in {outputs}], daemon=True).start()
        time.sleep(0.05)
    """
    assert run(ONES, script, DNNKIT_CACHE_DIR=tmp_path) == ""


def test_a_destructor_at_exit_may_compile(tmp_path):
    script = """
        import gc, sys
        class Last:
            def __del__(self):
                check(17)
                print(sys.is_finalizing())
        check()
        gc.collect()
        last = Last()
        last.cycle = last
        del last
    """
    assert run(ONES, script, DNNKIT_CACHE_DIR=tmp_path) == "True\n"


def test_an_exit_handler_may_make_the_first_call(tmp_path):
    early = "import atexit; atexit.register(lambda: check() or print('done'))"
    assert run(early, ONES, DNNKIT_CACHE_DIR=tmp_path) == "done\n"
