"""The CPU's batch norm against the reference, with arrays and workspace against guard pages."""

import functools
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.backends.cpu import code, targets
from dnnkit.ops.batch_norm.cpu import offers
from tests import activation_cases
from tests.batch_norm_cases import ALGORITHMS, CASES, FUSED, LARGE, PLANAR, check, random_cases, results_of
from tests.batch_norm_pitfalls import Pitfalls, each_algorithm
from tests.im2col_cases import on_cpu

ISAS = [target.name for target in targets.available() if not (target.byte_dot or target.bfloat16_dot)]


class TestPitfalls(Pitfalls):
    place, fetch = staticmethod(on_cpu), staticmethod(np.asarray)


@each_algorithm
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, algorithm):
    check(CASES[name], algorithm)
    check(CASES[name], algorithm, functools.partial(on_cpu, at_end=False))


@each_algorithm
@pytest.mark.parametrize("name", LARGE)
def test_large_cases_give_the_same_bits_at_every_thread_count(name, algorithm):
    check(LARGE[name], algorithm)
    results = set()
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            results.add(
                tuple(each.tobytes() for each in results_of(LARGE[name], algorithm, on_cpu, np.asarray).values())
            )
    assert len(results) == 1


@pytest.mark.parametrize("isa", ISAS[:-1])
@pytest.mark.parametrize("name", ["fused", "planar_bfloat16", "float64", "mixed_types", "spaced", "recomputed"])
def test_other_instruction_sets(name, isa):
    with dk.config(max_isa=isa):
        check(CASES[name])


@settings(max_examples=settings().max_examples // 3)
@given(random_cases(), st.sampled_from(ALGORITHMS), st.sampled_from(ISAS))
def test_random_cases(case, algorithm, isa):
    with dk.config(max_isa=isa):
        check(case, algorithm)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", activation_cases.ACTIVATIONS, ids=repr)
def test_slopes(activation, dtype):
    activation_cases.check_slopes(activation, dtype, np.asarray, np.asarray)


@pytest.mark.parametrize("case", [FUSED.but(x=(3, 48, 5, 6)), PLANAR.but(x=(3, 5, 8, 9), dtype="float16")])
def test_results_stored_past_the_caches(case, monkeypatch):
    monkeypatch.setattr(offers, "_STREAMED_BYTES", 0)
    check(case, place=functools.partial(on_cpu, at_end=False))


@each_algorithm
@pytest.mark.parametrize("case", [FUSED, PLANAR], ids=["channels_last", "planar"])
def test_new_sizes_compile_nothing(case, algorithm, monkeypatch):
    check(case, algorithm)
    monkeypatch.setattr(code, "build", lambda description: pytest.fail(f"compiled {description}"))
    for shape in [(1, 40, 2, 3), (7, 17, 1, 9), (2, 600, 4, 4)]:
        check(case.but(x=shape), algorithm)


@pytest.mark.parametrize("case", [FUSED, PLANAR], ids=["channels_last", "planar"])
def test_offsets_past_32_bits(case):
    def far_apart(values, layout):
        view, _ = on_cpu(values, layout)
        if view.ndim < 2:
            return view, view
        memory = mmap.mmap(-1, 2**32 + 2**21, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
        far = np.ndarray(view.shape, view.dtype, memory, 0, (2**31 + 4096, *view.strides[1:]))
        far[...] = values
        return far, far

    check(case, place=far_apart)
