"""Whole networks, with random weights, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from benchmarks.onnx_networks import quantize, with_random_weights
from tests.effort import THOROUGH
from tests.onnx_models.common import agrees, model_of, normal


def logits_of(name):
    """The last softmax would hide an error."""
    model = with_random_weights(name)
    if (last := model.graph.node[-1]).op_type == "Softmax":
        last.op_type = "Identity"
    return model, {model.graph.input[0].name: normal(1, 3, 224, 224)}


@pytest.mark.parametrize(
    "name", ["resnet50", "squeezenet", "shufflenet", *["inception_v2", "vgg19", "densenet121"] * THOROUGH]
)
def test_the_networks_that_onnx_ships(name):
    called = agrees(*logits_of(name))
    assert "arithmetic" not in called and (name == "shufflenet" or called.count("copy") <= 2)


def quantized(folder, form, **options):
    body = """a = Conv<pads=[1, 1, 1, 1]>(x, first, b) r = Relu(a) p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        d = Conv<group=8, pads=[1, 1, 1, 1]>(p, deep, b) s = Add(d, p) t = Relu(s) g = Sigmoid(t) m = Mul(g, t)
        l = LeakyRelu(d) c = Concat<axis=1>(m, l) v = AveragePool<kernel_shape=[2, 2]>(c) u = GlobalAveragePool(v)
        f = Flatten(u) h = Gemm<transB=1>(f, dense, b) k = MatMul(h, last) y = Softmax(k)"""
    samples = [{"x": normal(2, 3, 12, 12, seed=seed)} for seed in range(3)]
    weights = {"first": (8, 3, 3, 3), "deep": (8, 1, 3, 3), "dense": (8, 16), "last": normal(8, 5) / 50, "b": (8,)}
    model = model_of(body, samples[0], "float[2, 8] h, float[2, 5] y", **weights)
    del model.opset_import[1]
    onnx.save(model, folder / "float.onnx")
    quantize(folder / "float.onnx", folder / "codes.onnx", form, samples, **options)
    return onnx.load(folder / "codes.onnx"), samples[0]


@pytest.mark.parametrize(
    ("form", "options"),
    [("QDQ", {}), ("QDQ", {"activation_type": QuantType.QInt8, "per_channel": False}), ("QOperator", {})],
    ids=str,
)
def test_both_forms_of_quantized_model_run_on_codes(form, options, tmp_path):
    called = agrees(*quantized(tmp_path, form, **options), tolerance=1e-2)  # which is less than one code in ten
    assert [called.count(f"quantized_{name}") for name in ("conv", "add", "matmul")] == [2, 1, 2]
    assert not {"conv", "matmul"} & set(called) and called[called.index("max_pool") - 1] == "quantized_conv"


def test_a_rounding_between_a_convolution_and_its_residual_is_kept():
    def rounded(name, scale):
        return f" {name}q = QuantizeLinear({name}, {scale}, z) {name}d = DequantizeLinear({name}q, {scale}, z) "

    body = rounded("x", "fine") + "wd = DequantizeLinear(w, fine) a = Conv(xd, wd, b)" + rounded("a", "coarse")
    body += "s = Add(ad, xd) r = Relu(s)" + rounded("r", "fine") + "y = Conv(rd, wd)"
    scales = {"fine": np.float32(1 / 32), "coarse": np.float32(2), "z": np.uint8(128)}
    inputs = {"x": normal(1, 8, 4, 4)}
    model = model_of(body, inputs, w=(normal(8, 8, 1, 1) * 12).astype(np.int8), b=np.ones(8, np.float32), **scales)
    assert agrees(model, inputs, tolerance=0).count("quantized_conv") == 2
