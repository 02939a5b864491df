"""Matrix products to test on every device, and the check that each goes through."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.activation import as_activation
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import LAYOUTS, on_cpu, relative_error


@dataclass(frozen=True)
class Case:
    a: tuple[int, ...]
    b: tuple[int, ...]
    dtype: str = "float32"
    a_layout: str = "contiguous"  # of conv_cases.LAYOUTS
    b_layout: str = "contiguous"
    out_layout: str = "contiguous"
    bias: str | None = "contiguous"  # a layout, or "wide" for the type of the sums
    packed: bool = False
    activation: Any = None
    blend: tuple[float, float] | None = None

    but = replace


BASE = Case((64, 64), (64, 128))
ROW = BASE.but(a=(1, 64))
BATCH = BASE.but(a=(3, 20, 24), b=(3, 24, 40))

CASES = {
    "whole_tiles": BASE,
    "partial_tiles": BASE.but(a=(67, 45), b=(45, 131)),
    "one_element": BASE.but(a=(1, 1), b=(1, 1)),
    "one_term": BASE.but(a=(33, 1), b=(1, 70)),
    "one_column": BASE.but(b=(64, 1)),
    "deep_sums": BASE.but(a=(18, 1100), b=(1100, 24)),
    "no_terms": BASE.but(a=(5, 0), b=(0, 7), activation="relu"),
    "no_terms_packed": BASE.but(a=(1, 0), b=(0, 7), packed=True, blend=(2.0, 0.5)),
    "no_rows": BASE.but(a=(0, 64)),
    "no_columns": BASE.but(b=(64, 0)),
    "one_row": ROW,
    "one_row_packed": ROW.but(a=(1, 300), b=(300, 77), packed=True),
    "one_row_by_transposed": ROW.but(a=(1, 131), b=(131, 37), b_layout="transposed"),
    "one_deep_row": ROW.but(a=(1, 2100), b=(2100, 24), activation="relu"),
    "one_spaced_row": ROW.but(a_layout="spaced", b_layout="spaced", out_layout="spaced", blend=(2.0, 0.5)),
    "few_rows": BASE.but(a=(3, 64), packed=True),
    "vector_by_matrix": BASE.but(a=(64,)),
    "matrix_by_vector": BASE.but(b=(64,)),
    "vector_by_vector": BASE.but(a=(70,), b=(70,)),
    "vector_by_batch": BATCH.but(a=(24,)),
    "batch_by_packed_vector": BATCH.but(b=(24,), packed=True),
    "batch": BATCH,
    "batch_packed": BATCH.but(packed=True),
    "batch_of_rows": BATCH.but(a=(3, 1, 24)),
    "batch_shares_b": BATCH.but(b=(24, 40)),
    "batch_with_gaps_shares_b": BATCH.but(b=(24, 40), a_layout="channel_slice", packed=True),
    "batch_shares_a": BATCH.but(a=(20, 24)),
    "batch_broadcasts_both_ways": BATCH.but(a=(2, 1, 5, 24), b=(3, 24, 40), packed=True),
    "batch_of_many_dimensions": BATCH.but(a=(2, 1, 2, 1, 2, 3, 8), b=(2, 1, 2, 1, 8, 5), out_layout="transposed"),
    "empty_batch": BATCH.but(a=(0, 20, 24), b=(1, 24, 40)),
    "packed": BASE.but(packed=True),
    "packed_from_transposed": BASE.but(a=(67, 45), b=(45, 131), b_layout="transposed", packed=True),
    "no_bias": BASE.but(bias=None),
    "spaced_bias": BASE.but(bias="spaced"),
    "blend": BASE.but(a=(35, 64), blend=(0.5, -2.0), activation="relu"),
    "blend_without_old_values": BASE.but(blend=(3.0, 0.0)),
    "activation_with_a_parameter": BASE.but(activation=dk.Activation("elu", 0.5)),
    **{
        f"{operand}_{layout}": BASE.but(a=(40, 48), b=(48, 72), **{f"{operand}_layout": layout})
        for operand in ("a", "b", "out")
        for layout in ("transposed", "channel_slice", "spaced")
    },
    **{
        f"{name}_{dtype}": case.but(dtype=dtype, activation="relu")
        for dtype in ("float16", "bfloat16", "float64")
        for name, case in {
            "packed": BASE.but(packed=True, bias="wide"),
            "odd": BASE.but(a=(19, 45), b=(45, 23), blend=(2.0, 0.5)),
            "one_row": ROW,
        }.items()
    },
}


@st.composite
def random_cases(draw):
    rows, terms, columns = (draw(st.sampled_from((1, 2, 7, 16, 17, 40, 64, 130))) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    def operand(*matrix):
        own = [draw(st.sampled_from((size, 1))) for size in batch[draw(st.integers(0, len(batch))) :]]
        return (*own, *matrix) if draw(st.integers(0, 7)) else (terms,)

    layouts = st.sampled_from(("contiguous", *LAYOUTS))
    return Case(
        operand(rows, terms),
        operand(terms, columns),
        draw(st.sampled_from(("float32", *DTYPES))),
        *(draw(layouts) for _ in range(3)),
        bias=draw(st.sampled_from((None, "contiguous", "spaced", "wide"))),
        packed=draw(st.booleans()),
        activation=draw(st.sampled_from((None, "relu", "gelu", "tanh"))),
        blend=draw(st.sampled_from((None, None, (0.5, 0.0), (-1.0, 2.0)))),
    )


def check(case, run=dk.matmul, place=on_cpu, fetch=np.asarray, **options):
    """Run `case` into a NaN-filled output, and compare it with NumPy's product in float64.

    `place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back.
    """
    random, dtype = np.random.default_rng(0), DTYPES[case.dtype]
    a = random.standard_normal(case.a).astype(dtype.numpy)
    b = (random.standard_normal(case.b) / max(case.a[-1], 1) ** 0.5).astype(dtype.numpy)
    columns = case.b[-1] if len(case.b) > 1 else 1
    bias = random.standard_normal(columns).astype((dtype.accumulator if case.bias == "wide" else dtype).numpy)

    total = np.asarray(a.astype(np.float64) @ b.astype(np.float64))
    if case.bias:
        total = total + bias.astype(np.float64).reshape(case.b[1:][-1:])
    alpha, beta = case.blend or (1, 0)
    old = np.asarray(random.standard_normal(total.shape) if beta else np.full(total.shape, np.nan)).astype(dtype.numpy)
    want = alpha * as_activation(case.activation).reference(total) + (beta * old.astype(np.float64) if beta else 0)

    out, storage = place(old, case.out_layout)
    weights = place(b, case.b_layout)[0]
    operands = place(a, case.a_layout)[0], dk.pack(weights) if case.packed else weights
    bias = place(bias, case.bias)[0] if case.bias else None
    assert run(*operands, bias, activation=case.activation, blend=case.blend, out=out, **options) is out

    assert relative_error(fetch(out), want) <= dtype.tolerance
    assert np.count_nonzero(~np.isnan(fetch(storage))) == want.size, "a store fell outside the result"
