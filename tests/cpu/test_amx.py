"""The kernels on AMX: on the unit itself where the host has one, and otherwise with its instructions emulated."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.backends.cpu import amx, code, targets
from dnnkit.core.dtypes import BFLOAT16, FLOAT32
from dnnkit.ops.conv.cpu import amx_tiled
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.strips import strip_count
from dnnkit.ops.quantized.cpu import amx_kernel
from tests import conv_cases, quantized_cases
from tests.conv_gradient_cases import check_data
from tests.cpu.emulated_amx import EmulatedUnit
from tests.cpu.test_quantized import LARGE, each_variant
from tests.cpu.variants import check_variants, results_of_variants
from tests.effort import THOROUGH

AMX = targets.FAMILIES["x86_64"][-1]
IN_PLACE = {"x": (2, 64, 7, 9), "w": (40, 64, 1, 1), "padding": 0}
INTEGERS = {name: case for name, case in (quantized_cases.CASES | LARGE).items() if "accumulate" not in case.options}
FLOATS = {name: case.but(dtype="bfloat16") for name, case in conv_cases.CASES.items()}
FLOATS = {name: case for name, case in FLOATS.items() if case.w[1] % 2 == 0 or case.w[1] == case.x[1]}
INTEGERS["in_place"], FLOATS["in_place"] = (cases["whole_tiles"].but(**IN_PLACE) for cases in (INTEGERS, FLOATS))
SHAPES = ["in_place", "partial_tiles", "one_output_past_a_block", "odd_channels", "stem", "unequal_strides"]


@pytest.fixture(scope="module")
def emulated_target():
    """Its name keeps its kernels apart from all others in the caches."""
    return targets.current(FLOAT32)._replace(name="emulated amx", amx=True)


@pytest.fixture
def unit(emulated_target, monkeypatch):
    if AMX not in targets.available():
        monkeypatch.setattr(amx, "Unit", EmulatedUnit)
        monkeypatch.setattr(targets, "current", lambda dtype=None: emulated_target)
    with dk.config(max_isa="amx", threads=3):
        yield


def on_amx(offers):
    """The cheapest, or all if thorough. An offer ends in its variant, or in that and its candidate."""
    found = [offer for offer in offers if any(str(part).endswith(" amx") for part in offer[:3])]
    assert found
    return found if THOROUGH else found[:1]


@pytest.mark.parametrize(
    "name", INTEGERS if THOROUGH else [*SHAPES, "dense_asymmetric", "groups_asymmetric", "dense_signed", "many_rows"]
)
def test_integers(name, unit):
    quantized_cases.check(INTEGERS[name], each_variant(on_amx))


@pytest.mark.parametrize("name", FLOATS if THOROUGH else [*SHAPES, "three_dimensions", "groups_of_8_strided"])
def test_bfloat16(name, unit):
    check_variants(FLOATS[name], on_amx)


@pytest.mark.parametrize("name", ["partial_tiles", "unequal_strides"] + ["pointwise_strided", "dilated"] * THOROUGH)
def test_the_data_gradient(name, unit):
    check_variants(FLOATS[name], on_amx, check_data)


def test_a_nan_reaches_only_the_windows_that_hold_it(unit):
    x, w = (dk.channels_last(np.ones(shape, BFLOAT16.numpy)) for shape in ((1, 3, 9, 9), (16, 3, 3, 3)))
    x[0, 0, 4, 4], expected = np.nan, np.full((1, 16, 7, 7), 27.0)
    expected[..., 2:5, 2:5] = np.nan
    for y in results_of_variants(x, w, pick=on_amx).values():
        np.testing.assert_array_equal(y.astype(float), expected)


@given(st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 40)), st.integers(1, 3), st.integers(0, 40))
def test_the_cost_model_counts_the_strips(box, spacing, gap):
    row = box[3] * spacing + gap
    steps, count, start = (box[1] * box[2] * row, box[2] * row, row, spacing), 0, None
    for offset in np.indices(box).reshape(4, -1).T @ steps:
        if start is None or offset not in range(start, start + amx.ROWS * spacing, spacing):
            count, start = count + 1, offset
    assert strip_count(box, steps) == count


def test_the_real_instructions_compile_and_link(monkeypatch):
    function, arrays, named = quantized_cases.draw_call(quantized_cases.BASE)
    integers = dk.plan(function, *arrays, **named, algorithm="reference").problem
    floats = dk.plan(dk.conv, *(each.astype(BFLOAT16.numpy) for each in arrays[:2]), algorithm="reference").problem
    monkeypatch.setattr(targets, "current", lambda dtype: AMX)
    for instruction, kernels in (
        ("tdpbusd", amx_kernel.kernels(integers, patches=False)),
        ("tdpbf16ps", amx_tiled.kernels(floats, Layer.of(floats), patches=False)),
    ):
        assert instruction in kernels[-1].generate().text()
        assert b"kernel=" in code.build(kernels[-1])
