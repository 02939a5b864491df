"""Write ONNX networks to measure: python benchmarks/onnx_networks.py FOLDER [NAME ...]

The `onnx` package ships its networks with constant weights, on which a wrong convolution would pass. They get random
ones here. `trained` is microsoft/resnet-50, exported by PyTorch. `trained-qdq` and `trained-qoperator` are that,
quantized by ONNX Runtime on scikit-learn's two photographs.
"""

import math
import os
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

SHIPPED = Path(onnx.__file__).parent / "backend/test/data/light"
RANDOM = ("resnet50", "squeezenet", "inception_v2", "vgg19", "shufflenet")
TRAINED = ("trained", "trained-qdq", "trained-qoperator")


def with_random_weights(name):
    """Activations keep a moderate size, and the last softmax is left in."""
    model, random = onnx.load(SHIPPED / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    places = {name: (node.op_type, place) for node in graph.node for place, name in enumerate(node.input)}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape, (reader, place) = constants.pop(node.input[0]), places[node.output[0]]
        if len(shape) > 1:
            values = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        else:
            is_factor = (reader == "BatchNormalization" and place in (1, 4)) or node.output[0].endswith("_w_0")
            values = random.uniform(*(0.7, 1.3) if is_factor else (-0.1, 0.1), shape)
        constants[node.output[0]] = values.astype(np.float32)
        graph.node.remove(node)
    stored = [numpy_helper.from_array(values, name) for name, values in constants.items() if name in places]
    graph = onnx.helper.make_graph(graph.node, name, inputs, graph.output, stored)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=7)


def photographs():
    """Crops of them, as the trained model takes them."""
    from sklearn.datasets import load_sample_images

    crops = [
        each[y : y + 224, x : x + 224] for each in load_sample_images().images for y in (0, 200) for x in (0, 200, 400)
    ]
    normalized = (np.array(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2)[:, None], np.float32)


def export_trained(path):
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, input_names=["x"], opset_version=17, dynamo=False)


def quantize(source, target, form, samples, **options):
    """`form` is QDQ or QOperator, and each sample is a dict of inputs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} | options
    quantization.quantize_static(source, target, Samples(), quantization.QuantFormat[form], **options)


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or RANDOM + TRAINED:
        path, trained = Path(folder, f"{name}.onnx"), Path(folder, "trained.onnx")
        if name not in TRAINED:
            onnx.save(with_random_weights(name), path)
        elif not trained.exists():
            export_trained(trained)
        if name in TRAINED[1:]:
            quantize(trained, path, "QDQ" if name.endswith("qdq") else "QOperator", [{"x": x} for x in photographs()])


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
