"""Small models from ONNX's text format, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnx.parser

import dnnkit.onnx
from dnnkit.profiler.peers.onnx_runtime import session_of


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(np.float32)


def model_of(body, inputs, outputs="y", opset=21, **constants):
    """`inputs` is a dict of arrays, or their declaration. A constant that is a tuple is the shape of random floats."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f" g ({inputs if isinstance(inputs, str) else ''}) => ({outputs}) {{ {body} }}"
    )
    for name, array in {} if isinstance(inputs, str) else inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    for seed, (name, value) in enumerate(constants.items()):
        array = normal(*value, seed=seed + 1) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def judged(model, inputs):
    return session_of(model.SerializeToString(), x64quantprecision="1").run(None, inputs)


def assert_near(found, expected, tolerance=2e-5):
    assert [(a.shape, a.dtype) for a in found] == [(b.shape, b.dtype) for b in expected]
    for a, b in zip(found, expected):
        assert np.linalg.norm(a.astype(float) - b) <= tolerance * np.linalg.norm(b.astype(float))


def agrees(model, inputs, device="CPU", tolerance=2e-5):
    """Gives the names of the primitives that it called. The second run finds the first one's values in the arena."""
    prepared, expected = dnnkit.onnx.prepare(model, device), judged(model, inputs)
    for _ in range(2):
        assert_near(prepared.run(inputs), expected, tolerance)
    return [step.function.__name__ for step in prepared.program_for(inputs).steps]
