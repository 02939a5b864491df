"""The attributes and the old opsets that ONNX's node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import dnnkit.onnx
from tests.onnx_models.common import agrees, assert_near, model_of, normal

IMAGE = {"x": normal(2, 4, 7, 6)}
AUTO_PADS = [f'auto_pad="{name}"' for name in ("VALID", "SAME_UPPER", "SAME_LOWER")]


@pytest.mark.parametrize("padding", [*AUTO_PADS, "pads=[0, 1, 2, 1]"])
@pytest.mark.parametrize(
    "node",
    [
        "Conv<{}, strides=[2, 1], group=2>(x, w, b)",
        "ConvTranspose<{}, strides=[2, 1], group=2>(x, w, b)",
        "ConvTranspose<{}, strides=[2, 2], output_padding=[1, 0], dilations=[1, 2], group=2>(x, w)",
        "MaxPool<{}, kernel_shape=[3, 2], strides=[2, 1]>(x)",
        "AveragePool<{}, kernel_shape=[3, 2], strides=[2, 1], count_include_pad=1>(x)",
    ],
)
def test_padding(node, padding):
    agrees(model_of(f"y = {node.format(padding)}", IMAGE, w=(4, 2, 3, 2), b=(4,)), IMAGE)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (21, "y = ConvTranspose<output_shape=[14, 11], strides=[2, 2], group=2>(x, w)"),
        (21, "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)"),
        (21, "v, y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], storage_order=1>(x)"),
        (21, "t = Transpose<perm=[0, 2, 3, 1]>(x) y = Gemm<alpha=2.0, beta=0.5, transA=1>(m, m, b)"),
        (21, "p = Constant<value_ints=[0, -1, 2, 1, 0, 1, -3, 0]>() y = Pad(x, p)"),
        (21, 'p = Constant<value_ints=[0, 0, 2, 1, 0, 0, 0, 3]>() y = Pad<mode="reflect">(x, p)'),
        (9, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5>(x)"),
        (9, "p = Pad<pads=[0, 0, 1, -2, 0, 0, 3, 0]>(x) y = Conv<group=2, pads=[1, 1, 1, 1]>(p, w)"),
        (9, "p = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.0>(x) y = Conv<group=2>(p, w)"),
        (21, "y = AveragePool<kernel_shape=[99, 2], strides=[99, 2], ceil_mode=1, count_include_pad=1>(x)"),
        (9, "y = Slice<starts=[1, -3], ends=[100, -1], axes=[1, 3]>(x)"),
        (9, "a, y = Split<axis=1, split=[1, 3]>(x)"),
        (9, "y = Clip<min=-0.5>(x)"),
        (9, "y = Softmax<axis=2>(x)"),
        (9, "y = LogSoftmax(x)"),
        (9, "m0 = ReduceMean<axes=[0, 2]>(x) s = Squeeze<axes=[0]>(m0) y = Unsqueeze<axes=[3]>(s)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (10, "y = Resize(x, down)"),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, roi, up)',
        ),
        (21, 'u = Cast<to=2>(x) y = Resize(u, "", up)'),
    ],
)
def test_forms_of_an_operator(opset, body):
    scales = {"roi": np.float32([]), "up": np.float32([1, 1, 2, 1.5]), "down": np.float32([1, 1, 0.6, 0.7])}
    inputs = {"x": abs(IMAGE["x"]) * 9 if "Cast" in body else IMAGE["x"]}
    agrees(model_of(body, inputs, opset=opset, w=(4, 2, 3, 2), m=(3, 4), b=(4,), **scales), inputs)


def test_an_old_batch_norm_trains_if_it_has_further_outputs():
    x, body = IMAGE["x"], "y, a, b, c, d = BatchNormalization(x, ones, ones, ones, ones)"
    expected = (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5) + 1
    assert_near(dnnkit.onnx.run_model(model_of(body, IMAGE, opset=9, ones=np.ones(4, np.float32)), x), [expected])


def test_an_exporters_arithmetic_on_shapes():
    body = """s = Shape(x) n = ReduceProd(s) half = Div(n, two) odd = Mod(half, two) is = Equal(odd, two)
        rows = Where(is, half, two) last = Neg(one) new = Concat<axis=0>(rows, last) r = Reshape(x, new)
        zero = Constant<value_int=0>() step = Constant<value_int=3>() end = Constant<value_int=9>()
        i = Range(zero, end, step) y = Gather<axis=1>(r, i)"""
    assert agrees(model_of(body, IMAGE, one=[1], two=[2]), IMAGE) == ["resample"]


CELLS = [
    ("RNN", 'activations=["Relu", "Relu"]'),
    ("RNN", 'activations=["ScaledTanh", "Affine"], activation_alpha=[0.7, 0.4], activation_beta=[1.3, 0.1]'),
    ("RNN", 'activations=["Softsign", "ThresholdedRelu"], activation_alpha=[0.25]'),
    ("GRU", "linear_before_reset=1"),
    ("GRU", "clip=0.8"),
    (
        "GRU",
        'linear_before_reset=1, activations=["HardSigmoid", "Elu", "Sigmoid", "Softplus"], activation_alpha=[0.3, 0.9]',
    ),
    ("LSTM", "input_forget=0"),
    ("LSTM", "input_forget=1, clip=1.5"),
]


@pytest.mark.parametrize(
    ("cell", "attributes", "direction"),
    [
        *((*cell, "bidirectional") for cell in CELLS),
        ("LSTM", "input_forget=0", "reverse"),
        ("GRU", "clip=1.0", "forward"),
    ],
)
def test_recurrent_layers(cell, attributes, direction):
    count, rows = 1 + (direction == "bidirectional"), 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    more, outputs = (", h, p", "y, yh, yc") if cell == "LSTM" else ("", "y, yh")
    body = f'{outputs} = {cell}<hidden_size=3, direction="{direction}", {attributes}>(x, w, r, b, lengths, h{more})'
    inputs = {"x": normal(4, 3, 5), "lengths": np.int32([2, 4, 1]), "h": normal(count, 3, 3)}
    weights = {"w": (count, rows, 5), "r": (count, rows, 3), "b": (count, 2 * rows), "p": (count, 9)}
    called = agrees(model_of(body, inputs, outputs, **weights), inputs, tolerance=1e-4)
    is_usual = attributes in (CELLS[0][1], CELLS[3][1], CELLS[6][1]) and direction != "reverse"
    assert ("rnn" in called) == is_usual


def test_dropout_in_training_follows_its_mask():
    x, constants = normal(40, 50), {"ratio": np.float32(0.25), "trains": True}
    y, mask = dnnkit.onnx.run_model(model_of("y, m = Dropout(x, ratio, trains)", {"x": x}, "y, m", **constants), x)
    assert 0.7 < mask.mean() < 0.8
    assert_near([y], [x * mask / np.float32(0.75)])


@pytest.mark.parametrize(("axis", "block"), list(itertools.product((0, -1), (2, 4))))
def test_a_last_block_of_codes_may_be_short(axis, block):
    x, shape = normal(6, 7), [6, 7]
    shape[axis] = -(-shape[axis] // block)
    constants = {"s": abs(normal(*shape)) / 20 + 0.01, "z": (normal(*shape) * 3).astype(np.int8)}
    blocks = f"<axis={axis}, block_size={block}>"
    model = model_of(
        f"q = QuantizeLinear{blocks}(x, s, z) y = DequantizeLinear{blocks}(q, s, z)", {"x": x}, **constants
    )
    assert_near(dnnkit.onnx.run_model(model, x), ReferenceEvaluator(model).run(None, {"x": x}), 0)
