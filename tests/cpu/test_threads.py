"""The pool beside Python's threads, PyTorch's threads and fork. Each test has a process of its own."""

import pytest

from dnnkit.backends.cpu import threads
from tests.cpu.scripts import run

ONES = """
    import os, threading, time
    import numpy as np
    import dnnkit as dk
    from dnnkit.backends.cpu import threads

    def check(outputs=16):
        with dk.config(threads=4, transforms=False):
            assert np.all(dk.conv(np.ones((8, 16, 32, 32), "f4"), np.ones((outputs, 16, 3, 3), "f4")) == 144)

    def in_child(work):
        if (child := os.fork()) == 0:
            try:
                work()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def in_threads(work, count=8):
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(count) as pool:
            for each in [pool.submit(work) for _ in range(count)]:
                each.result()
"""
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


def test_a_thread_with_a_small_stack():
    run(ONES, "check(); threading.stack_size(1 << 17); in_threads(check)")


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


@with_and_without_torch
def test_eight_python_threads_from_the_first_call_on(torch, tmp_path):
    run(torch, ONES, "in_threads(lambda: [check() for _ in range(50)])", DNNKIT_CACHE_DIR=tmp_path)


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


def test_pytorchs_team_serves_in_place_of_the_pool():
    run(BUSY_TORCH, ONES, "check(); assert threads.pool.omp_parallel and threads.pool.workers == 0")


def test_idle_workers_sleep_and_wake_again():
    script = """
        from dnnkit.backends.cpu.scheduler import ASLEEP
        for _ in range(3):
            check()
            while any(worker.mailbox != ASLEEP for worker in threads.pool.worker[:3]):
                time.sleep(0.01)
    """
    run(ONES, script)


def test_the_process_may_exit_during_a_call():
    run(ONES, "check(); threading.Thread(target=lambda: [check() for _ in range(10**6)], daemon=True).start()")


def test_affinity_limits_the_default():
    run(ONES, "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); assert threads.count() == 1")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 1024),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1024),
        ({}, 1024),
    ],
)
def test_a_containers_quota(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads._quota(str(tmp_path)) == cores
