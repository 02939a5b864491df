"""Other libraries in the process keep their results and their settings, whichever is loaded first."""

import importlib.util

import pytest

from tests.cpu.scripts import run
from tests.effort import THOROUGH

INSTALLED = [name for name in ("torch", "numba", "onnxruntime") if importlib.util.find_spec(name)]

pytestmark = pytest.mark.skipif(not INSTALLED, reason="needs PyTorch, Numba or ONNX Runtime")
each_group = pytest.mark.parametrize("names", [INSTALLED, *[[name] for name in INSTALLED] * THOROUGH], ids="+".join)

THEIRS = """
    from tests.cpu import neighbours
    calls = [getattr(neighbours, name)() for name in {}]
    for call in calls:
        call()
"""
OURS = """
    from tests.cpu import neighbours
    ours = neighbours.dnnkit()
    ours()
"""
IN_TURN_AND_AT_ONCE = """
    import numpy as np
    import dnnkit as dk
    from concurrent.futures import ThreadPoolExecutor
    def compile_and_run(threads):
        with dk.config(threads=threads, flush_subnormals=True):
            assert np.all(dk.conv(np.ones((8, 16, 32, 32), "f4"), np.ones((threads, 16, 1, 1), "f4")) == 16)
    for call in [*calls, lambda: compile_and_run(3), ours] * 2:
        call()
    with ThreadPoolExecutor(2) as pool:
        compiling = pool.submit(lambda: [compile_and_run(threads) for threads in (2, 4)])
        neighbours.shared_state()  # in which Numba compiles
        while not compiling.done():
            for call in calls:
                call()
        compiling.result()
"""
NOTE = "before = neighbours.shared_state()"
COMPARE = """
    after = neighbours.shared_state()
    assert after == before, [name for name in before if after[name] != before[name]]
"""


@each_group
def test_loaded_before_us(names, tmp_path):
    run(THEIRS.format(names), NOTE, OURS, IN_TURN_AND_AT_ONCE, COMPARE, DNNKIT_CACHE_DIR=tmp_path)


@pytest.mark.skipif(not THOROUGH, reason="loads them all again")
@each_group
def test_loaded_after_us(names, tmp_path):
    alone = "from tests.cpu import neighbours", NOTE, OURS, COMPARE
    run(*alone, THEIRS.format(names), NOTE, IN_TURN_AND_AT_ONCE, COMPARE, DNNKIT_CACHE_DIR=tmp_path)


@pytest.mark.skipif("numba" not in INSTALLED, reason="needs Numba")
def test_numba_compiles_the_same_code_as_without_us(tmp_path):
    show = "from tests.cpu import neighbours; import numba; print(neighbours.shared_state()['numba'])"
    assert run(OURS, show, DNNKIT_CACHE_DIR=tmp_path) == run(show)
