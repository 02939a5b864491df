"""Pooling, softmax, activations, LRN and dropout on the CPU."""

import contextlib
import itertools
import mmap
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from dnnkit.backends.cpu import code, elementwise, targets
from dnnkit.dispatch import primitive
from dnnkit.ops import cpu_offers
from dnnkit.ops.dropout.cpu import drawing
from dnnkit.ops.lrn.cpu import direct as lrn
from dnnkit.ops.pool.cpu import direct as pool
from dnnkit.ops.pool.cpu import scatter
from dnnkit.ops.softmax.cpu import accurate as softmax
from tests import layer_cases
from tests.conv_cases import on_cpu
from tests.cpu.variants import ISAS
from tests.layer_cases import check
from tests.layer_pitfalls import Pitfalls

FAMILIES = {
    "pool": layer_cases.POOLS,
    "softmax": layer_cases.SOFTMAXES,
    "activate": layer_cases.ACTIVATES,
    "lrn": layer_cases.LRNS,
    "dropout": layer_cases.DROPOUTS,
}
CASES = {f"{family}-{name}": case for family, cases in FAMILIES.items() for name, case in cases.items()}
# Between them they meet every kind of kernel, and what differs between instruction sets.
SPREAD = [
    *("pool-max_float16", "pool-max_float32_planar", "pool-avg_bfloat16_planar", "pool-max_uneven_planar"),
    *("softmax-softmax_float16", "softmax-log_softmax_rows_of_1000", "activate-silu_spaced", "lrn-across_float32"),
    *("dropout-philox_across_a_carry", "dropout-xorwow_far_ahead_planar"),
]


class TestPitfalls(Pitfalls):
    fetch = staticmethod(np.asarray)

    def put(self, values, layout):
        return on_cpu(values, layout)[0]


def forget_plans():
    for each in primitive.PRIMITIVES.values():
        each.runners.clear()


@contextlib.contextmanager
def tiny_tasks():
    """So that small arrays have borders between tasks on every axis, and are stored past the caches."""
    sizes = {
        elementwise: {"_TASK": 256, "STREAMED_BYTES": 0, "_STREAMED_RUN": 128},
        drawing: {"_TILES": {"philox": (1024, 64), "xorwow": (2048, 64)}},
        lrn: {"_TILE": 64, "_BORDERS_A_BLOCK": 1},
        pool: {"_TASK": 300},
        scatter: {"_TASK": 300},
        softmax: {"_TASK": 128, "_ROUND": 4},
    }
    with contextlib.ExitStack() as stack:
        for module, changes in sizes.items():
            stack.enter_context(mock.patch.multiple(module, **changes))
        stack.enter_context(mock.patch.object(cpu_offers, "threads_within", lambda *limits: 3))
        yield


def check_variants(case, place=on_cpu):
    survey, counts = primitive.survey, [1]
    for rank in itertools.takewhile(lambda rank: rank < max(counts), itertools.count()):

        def ranked(*arguments, rank=rank, **named):
            offers, reasons = survey(*arguments, **named)
            counts.append(len(offers))
            return [offers[rank % len(offers)]], reasons

        forget_plans()
        with mock.patch.object(primitive, "survey", ranked):
            check(case, place)
    forget_plans()


def at_the_start(values, layout):
    return on_cpu(values, layout, at_end=not values.size)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_case_between_guard_pages(case):
    check(case)
    with tiny_tasks():
        check_variants(case, at_the_start)


@pytest.mark.parametrize("family", ["pools", "softmaxes", "lrns", "dropouts"])
def test_random_cases(family):
    @settings(max_examples=settings.default.max_examples // 6)
    @given(getattr(layer_cases, family)())
    def run(case):
        with tiny_tasks():
            check_variants(case)

    run()


@pytest.mark.parametrize("isa", [name for name in ISAS if name in ("portable", "avx2")])
@pytest.mark.parametrize("name", SPREAD)
def test_narrower_instruction_sets(name, isa):
    with dk.config(max_isa=isa):
        check_variants(CASES[name])


@pytest.mark.parametrize(
    "target", [targets.FAMILIES["x86_64"][3], targets.FAMILIES["aarch64"][1]], ids=["avx512", "neon"]
)
def test_kernels_for_other_processors_link(target, monkeypatch):
    x, built = np.ones((2, 20, 6, 6), np.float16), []
    monkeypatch.setattr(targets, "current", lambda dtype: target)
    monkeypatch.setattr(cpu_offers, "Launch", lambda work, *_: built.append(code.build(work.kernel)) or mock.Mock())
    for function, *arguments in ((dk.max_pool, 2), (dk.log_softmax,), (dk.lrn, 3), (dk.dropout, 0.5)):
        dk.plan(function, x, *arguments)
    forget_plans()
    assert [b"kernel=" in each for each in built] == [True] * 4


def calls(x):
    """Of everything whose result has the shape of `x`."""
    same = {"stride": 1, "padding": "same"}
    indices = dk.max_pool(x, 3, return_indices=True, **same).indices
    yield dk.max_pool, (x, 3), same
    yield dk.max_pool_backward, (x, indices, x.shape, 3), same
    yield dk.avg_pool, (x, 3), same
    yield dk.avg_pool_backward, (x, x.shape, 3), same
    yield dk.softmax, (x, (1, 2, 3)), {}
    yield dk.log_softmax_backward, (x, x), {}
    yield dk.activate, (x, "gelu"), {}
    yield dk.lrn_backward, (x, x, 3), {"region": "within"}
    yield dk.dropout, (x, 0.5), {"seed": 3}


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_the_bits_depend_on_neither_threads_nor_addresses(layout):
    x = on_cpu(np.random.default_rng(0).standard_normal((2, 19, 70, 61), np.float32), layout)[0]
    for function, arguments, options in calls(x):
        results = []
        for threads in (1, 2, 3):
            results.append(np.ndarray(x.shape, x.dtype, np.empty(x.size + 3, x.dtype), 4 * threads, x.strides))
            with dk.config(threads=threads):
                function(*arguments, out=results[-1], **options)
        assert_array_equal(results[1:], results[:-1], function.__name__)


def test_samples_more_than_2_to_the_31_elements_apart():
    x, apart = np.random.default_rng(0).standard_normal((2, 4, 6, 6), np.float32), 4 * (2**31 + 64)
    untouched = mmap.mmap(-1, apart + 2**16, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    far_x, far_out = (np.ndarray(x.shape, x.dtype, untouched, at, (apart, *x.strides[1:])) for at in (0, 2**15))
    far_x[...] = x
    for (function, near, options), (_, far, _) in zip(calls(x), calls(far_x)):
        function(*far, out=far_out, **options)
        function(*near, out=(expected := np.empty_like(x)), **options)
        assert_allclose(far_out, expected, atol=1e-6, err_msg=function.__name__)


def test_an_index_past_2_to_the_31():
    """Rows overlap, so that a plane of 2 ** 32 cells takes 128 KB. Its last cell is in no other row."""
    memory = np.zeros(2**17 - 1, np.uint8)
    memory[-1] = 7
    x = np.lib.stride_tricks.as_strided(memory, (1, 1, 2**16, 2**16), (0, 0, 1, 1))
    y, indices = dk.max_pool(x, 2, stride=(2**16 - 2, 2), return_indices=True)
    assert (y.sum(), y[0, 0, -1, -1], indices[0, 0, -1, -1], indices[0, 0, 1, 0]) == (7, 7, 2**32 - 1, 2**32 - 2**17)


def test_a_stride_and_a_dilation_near_2_to_the_31():
    huge, x = 2**31 - 1, np.float32([[[1, 2, 3]]])
    geometry = {"stride": huge, "dilation": huge, "padding": [(huge, huge)]}
    y, indices = dk.max_pool(x, 3, return_indices=True, **geometry)
    assert (y.item(), indices.item(), dk.avg_pool(x, 3, count_padding=False, **geometry).item()) == (1, 0, 1)
    assert dk.max_pool_backward(y, indices, x.shape, 3, **geometry).tolist() == [[[1, 0, 0]]]


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_the_workspace_does_not_grow_with_the_tensor(layout):
    def planned(size):
        x = np.empty((size // 64, 16, size, size), np.float32)
        x = x.reshape(-1, size, size, 16).transpose(0, 3, 1, 2) if layout == "channels_last" else x
        every = ((dk.avg_pool, x, 3), (dk.softmax, x, (1, 2, 3)), (dk.lrn_backward, x, x, 5), (dk.dropout, x, 0.5))
        with dk.config(threads=1):
            return [dk.plan(*call).workspace_bytes for call in every]

    assert max(planned(1024)) <= 1 << 20


def test_a_workspace_limit_of_zero_refuses_no_common_layer():
    x = dk.channels_last(np.ones((2, 64, 56, 56), np.float16))
    with dk.config(workspace_limit=0):
        assert {
            dk.plan(function, *arguments, **options).workspace_bytes for function, arguments, options in calls(x)
        } == {0}
