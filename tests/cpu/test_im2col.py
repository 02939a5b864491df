"""The CPU's im2col and col2im against the reference, with arrays and workspace against guard pages."""

import functools
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.backends.cpu import code, targets
from tests.guarded import guarded_bytes
from tests.im2col_cases import CASES, FEW_CHANNELS, GEMM, GROUPS_OF_4, UNFOLD, check, check_col2im, on_cpu, random_cases

ISAS = [target.name for target in targets.available()]

# Large enough for several boxes, with a short one last.
LARGE = {
    "many_rows": GEMM.but(x=(1, 32, 71, 67)),
    "many_rows_of_groups": GROUPS_OF_4.but(x=(2, 32, 71, 67)),
    "many_planar_rows": UNFOLD.but(x=(1, 19, 95, 67)),
    "many_transposed_rows": GEMM.but(x=(1, 70, 45, 37), image="contiguous"),
    "long_row": UNFOLD.but(x=(1, 19, 2, 9001), stride=(2, 3)),
    "long_row_of_groups": GROUPS_OF_4.but(x=(1, 32, 2, 3001)),
    "long_row_of_few_channels": FEW_CHANNELS.but(x=(1, 3, 3, 50001), stride=(1, 2)),
    "many_channels": GEMM.but(x=(1, 1100, 3, 4)),
    "window_too_wide_to_stage": UNFOLD.but(dilation=2000, padding=2000),
}


@pytest.mark.parametrize("name", CASES)
def test_named_cases(name):
    check(CASES[name])
    check(CASES[name], functools.partial(on_cpu, at_end=False))


@pytest.mark.parametrize("name", LARGE)
def test_large_cases(name):
    with dk.config(threads=3):
        check(LARGE[name])


@pytest.mark.parametrize("isa", ISAS[:-1])
@pytest.mark.parametrize(
    "name",
    [
        *("gemm", "gemm_float16", "gemm_int8", "gemm_from_planar", "groups_of_4_uint8", "groups_of_3_float16"),
        *("unfold", "unfold_cropping", "unfold_bfloat16", "unfold_float64", "unfold_uint8"),
        *("few_channels_float32", "few_channels_int8", "few_channels_cropping"),
    ],
)
def test_other_instruction_sets(name, isa):
    with dk.config(max_isa=isa):
        check(CASES[name])
        check(CASES[name], functools.partial(on_cpu, at_end=False))


@settings(max_examples=settings().max_examples // 2)
@given(random_cases(), st.sampled_from(ISAS), st.integers(1, 3))
def test_random_cases(case, isa, threads):
    with dk.config(max_isa=isa, threads=threads):
        check(case)


@pytest.mark.parametrize("case", [GEMM, UNFOLD], ids=["gemm", "unfold"])
def test_negative_strides(case):
    check(case.but(image="reversed"))
    check(case.but(columns="reversed"))


@pytest.mark.parametrize("name", ["unfold", "unfold_depthwise", "groups_of_4", "gemm_from_planar"])
def test_within_a_small_workspace(name):
    with dk.config(workspace_limit=256):
        check(CASES[name])


@pytest.mark.parametrize("name", ["gemm_int8", "unfold_uint8"])
def test_exact_sums_into_int32(name):
    check_col2im(CASES[name], out_dtype=np.int32)


@pytest.mark.parametrize("case", [GEMM, GROUPS_OF_4, UNFOLD], ids=["gemm", "groups", "unfold"])
def test_a_new_batch_or_image_compiles_nothing(case, monkeypatch):
    check(case)
    monkeypatch.setattr(code, "build", lambda description: pytest.fail(f"compiled {description}"))
    for batch, height, width in [(1, 2, 2), (3, 5, 3), (1, 3, 15), (2, 4, 16), (1, 2, 31), (1, 33, 32), (1, 2, 65)]:
        check(case.but(x=(batch, case.x[1], height, width)))


@pytest.mark.parametrize("order", ["gemm", "unfold"])
def test_the_same_bits_at_every_thread_count(order):
    shape, options, results = (1, 32, 71, 67), {"padding": 1, "order": order}, set()
    columns = dk.im2col(np.zeros(shape, np.float32), 3, **options, algorithm="reference")
    columns[...] = np.random.default_rng(0).standard_normal(columns.shape)
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            results.add(dk.col2im(columns, shape, 3, **options).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("case", [GEMM, GROUPS_OF_4, UNFOLD], ids=["gemm", "groups", "unfold"])
def test_offsets_past_32_bits(case):
    def far_apart(values, layout):
        """The outermost dimension is stretched over memory that is never touched."""
        view, _ = on_cpu(values, layout)
        outer = int(np.argmax(np.multiply(view.strides, np.greater(view.shape, 1))))
        strides = list(view.strides)
        strides[outer] = 2**32 // (view.shape[outer] - 1) // 64 * 64 + 4096
        memory = mmap.mmap(-1, 2**32 + 2**21, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
        far = np.ndarray(view.shape, view.dtype, memory, 0, strides)
        far[...] = values
        return far, far

    check(case, far_apart)


def test_columns_that_repeat_one_patch():
    patch = guarded_bytes(9 * 4 * 4).view(np.float32)
    patch[:] = np.arange(len(patch))
    columns = np.broadcast_to(patch, (1, 2 * 36, len(patch)))
    found, expected = (dk.col2im(columns, (2, 4, 8, 8), 3, algorithm=each) for each in ("direct", "reference"))
    np.testing.assert_array_equal(found, expected)
