"""ONNX's own node tests, for the operators that dnnkit has."""

import functools
import warnings

import numpy as np
import onnx
import pytest

import dnnkit as dk
import dnnkit.onnx
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.onnx.operators import OPERATORS, SHAPE_ARITHMETIC

NEED_ONNXS_RANDOM_STREAM = {f"test_training_dropout{a}{b}" for a in ("", "_default") for b in ("", "_mask")}

# These expect other values before onnx 1.24.
REVISED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    *(f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")),
}
SHAPES_ONLY = NEED_ONNXS_RANDOM_STREAM | (
    REVISED if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24) else set()
)


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases()
    ours = OPERATORS.keys() - SHAPE_ARITHMETIC
    return [case for case in every if ours.issuperset(node.op_type for node in case.model.graph.node)]


def lacks_a_type(case):
    types = [each.type.tensor_type.elem_type for each in (*case.model.graph.input, *case.model.graph.output)]
    return not all(code and np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)).name in ARRAY_DTYPES for code in types)


def check(case, device):
    if lacks_a_type(case):
        with pytest.raises(dk.Unsupported, match=r"no kernel takes|is no tensor"):
            dnnkit.onnx.run_model(case.model, _arrays(case.data_sets[0][0]), device)
        return
    prepared = dnnkit.onnx.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for found, expected in zip(prepared.run(_arrays(inputs)), _arrays(outputs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if case.name not in SHAPES_ONLY:
                rtol = max(case.rtol, 2**-6 * (found.dtype.name == "bfloat16"))  # as in ONNX's runner
                np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def check_all(some, device="CPU"):
    """Collecting them takes seconds, so they are not tests of their own."""
    faults = {}
    for case in some:
        try:
            check(case, device)
        except (Exception, pytest.fail.Exception) as fault:
            faults[case.name] = " ".join(repr(fault).split())[:300]
    assert some and not faults


def _arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]
