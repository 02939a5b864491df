"""A small set of cases, for the Python of the other architecture. That shows values, and nothing of speed."""

import platform

import numpy as np

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from tests import batch_norm_cases, im2col_cases, layer_cases, matmul_cases, quantize_cases, quantized_cases, rnn_cases
from tests.conv_cases import BASE, CASES, check
from tests.conv_gradient_cases import GRADIENT_CASES, check_bias, check_data, check_transposed, check_weights


def check_call(function, *arguments, **options):
    found, expected = (function(*arguments, **options, algorithm=name) for name in ("auto", "reference"))
    for pair in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(*pair, rtol=2e-5, atol=1e-6)


print(platform.machine())
if platform.machine() == "aarch64":
    targets._host_has = lambda name: True  # the emulator has them all, but shows the host's /proc/cpuinfo

with dk.config(threads=3):
    check(BASE.but(x=(2, 32, 20, 21), activation="gelu"), algorithm="direct")
    check(CASES["contiguous_with_tails"], algorithm="winograd")
    check(CASES["stem"], algorithm="implicit_gemm")
    for name in ("depthwise_tail", "groups_of_2", "dense_float16", "odd_channels_bfloat16", "pointwise_float64"):
        check(CASES[name], algorithm="direct")
    for check_gradient in (check_data, check_weights):
        check_gradient(GRADIENT_CASES["groups_of_4_strided"], algorithm="direct")
        check_gradient(CASES["odd_channels"], algorithm="fft")
    check_weights(CASES["dense_bfloat16"], algorithm="implicit_gemm")
    check_weights(CASES["partial_tiles"], algorithm="winograd")
    check_bias(CASES["odd_channels"])
    with dk.config(max_isa="portable"):
        check(CASES["dense_float16"], algorithm="direct")
        quantized_cases.check(quantized_cases.CASES["groups_signed"])
    for name in ("stem_residual", "groups_unsigned_weights", "saturating_with_outliers"):
        quantized_cases.check(quantized_cases.CASES[name])
    for name in ("few_channels_float32", "unfold_uint8"):
        im2col_cases.check(im2col_cases.CASES[name])
    for name in ("mixed_types", "planar_beside_channels_last"):
        batch_norm_cases.check(batch_norm_cases.CASES[name], "single_pass")
    for case in (layer_cases.MAX, layer_cases.AVG, layer_cases.SOFTMAX, layer_cases.LRN, layer_cases.DROPOUT):
        layer_cases.check(case.but(layout="contiguous", dtype="float16"))
    for name in ("odd_float16", "one_row_by_transposed"):
        matmul_cases.check(matmul_cases.CASES[name])
    rnn_cases.check(rnn_cases.CASES["gru_bfloat16"])

    for direction in ("forward", "data", "weights"):
        check_transposed(GRADIENT_CASES["groups_of_4_strided"], direction=direction, algorithm="direct")
    layer_cases.check(layer_cases.ACTIVATE)
    layer_cases.check(layer_cases.SOFTMAX.but(function="log_softmax"))
    for name in ("max_global", "avg_global"):
        layer_cases.check(layer_cases.POOLS[name])
    quantize_cases.check(quantize_cases.Case(quantize_cases.IMAGES, axis=1))

    random = np.random.default_rng(0)
    x, codes = random.standard_normal((3, 5, 7), np.float32), random.integers(0, 256, (9, 9), np.uint8)
    scaling = {"a_scale": 0.02, "a_zero_point": 120, "b_scale": 0.03, "b_zero_point": 128, "y_zero_point": 128}
    check_call(dk.batch_norm_statistics, x)
    check_call(dk.batch_norm_backward_sums, x * x, x, dk.BatchNormSaved(x[0, :, 0], x[1, :, 0] ** 2))
    check_call(dk.quantized_matmul, codes, codes, **scaling, y_scale=0.3)
    check_call(quantized_add, codes, codes[::-1], **scaling, y_scale=0.05)
    check_call(arithmetic, x, x[0], "divide")
    check_call(copy, x, dtype="float16")
    check_call(resample, x, np.array([[0, 1], [4, 2]]), x[0, :2, :2], axis=1)

for primitive in PRIMITIVES.values():
    assert {runner.algorithm for runner in primitive.runners.values()} - {"reference"}, primitive.function

x, w = np.ones((1, 1, 1), np.float32), np.full((1, 1, 1), 1e-40, np.float32)
with dk.config(flush_subnormals=True):
    assert not dk.conv(x, w).any()
assert dk.conv(x, w) == w
