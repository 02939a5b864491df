"""The reference of recurrent layers, against PyTorch in float64, ONNX Runtime, and finite differences."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper
from onnxruntime import InferenceSession
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import dnnkit as dk
from dnnkit.ops.rnn.problem import GATES
from tests.rnn_cases import CELLS, Case, draw, forward_arguments, named_gradients

SMALL = Case(steps=4, batch=3, inputs=4, hidden=5, dtype="float64")
STACK = SMALL.but(layers=2, bidirectional=True)
FORMS = {
    "one_layer": SMALL,
    "stacked": STACK.but(layers=3, batch_first=True),
    "packed_sequences": STACK.but(lengths=(2, 4, 1)),
    "no_biases_or_states": STACK.but(biases=(), states=("dh", "dc")),
}


def run_reference(case, values):
    result = dk.rnn(**forward_arguments(case, values), training=True, algorithm="reference")
    gradients = dk.rnn_backward(values["dy"], result.saved, values.get("dh"), values.get("dc"), algorithm="reference")
    return result, named_gradients(gradients)


def torch_module(case):
    kind, more = {"lstm": (torch.nn.LSTM, {}), "gru": (torch.nn.GRU, {})}.get(
        case.cell, (torch.nn.RNN, {"nonlinearity": case.cell})
    )
    options = {"bias": bool(case.biases), "batch_first": case.batch_first, "bidirectional": case.bidirectional}
    return kind(case.inputs, case.hidden, case.layers, **options, **more, dtype=torch.float64)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("cell", GATES)
def test_it_agrees_with_pytorch(cell, form):
    case = form.but(cell=cell)
    values, module = draw(case), torch_module(case)
    leaves = {name: torch.tensor(np.nan_to_num(each), requires_grad=True) for name, each in values.items()}
    for number, own in enumerate(module.all_weights):
        for name, parameter in zip(("w_ih", "w_hh", "b_ih", "b_hh"), own):
            parameter.data, leaves[name, number] = leaves[name, number].data, parameter
    x = pack_padded_sequence(leaves["x"], case.lengths, enforce_sorted=False) if case.lengths else leaves["x"]
    y, last = module(x, (leaves["h0"], leaves["c0"]) if "c0" in leaves else leaves.get("h0"))
    outputs = [pad_packed_sequence(y)[0] if case.lengths else y, *(last if cell == "lstm" else [last])]
    torch.autograd.backward(outputs, [leaves[name].detach() for name in ("dy", "dh", "dc")[: len(outputs)]])

    result, gradients = run_reference(case, values)

    for found, wanted in zip(result, outputs):
        assert_allclose(found, wanted.detach(), rtol=0, atol=1e-13)
    for name in values.keys() - {"dy", "dh", "dc"}:
        assert_allclose(gradients[name], leaves[name].grad, rtol=0, atol=1e-12, err_msg=str(name))


BEYOND_PYTORCH = {
    "peepholes": STACK.but(peepholes=True),
    "reset_first": STACK.but(**CELLS["reset_first"]),
    "skip_input": STACK.but(inputs=5, skip_input=True),
    "skip_input_gru": SMALL.but(inputs=5, skip_input=True, cell="gru"),
    "one_bias": SMALL.but(cell="gru", biases=("b_hh",)),
    "a_length_of_0": STACK.but(lengths=(2, 0, 4)),
    "dropout": STACK.but(layers=3, dropout=0.4, lengths=(2, 3, 4)),
}


@pytest.mark.parametrize("case", BEYOND_PYTORCH.values(), ids=BEYOND_PYTORCH)
def test_gradients_agree_with_finite_differences(case):
    values, random, step = draw(case), np.random.default_rng(1), 1e-6

    def loss(changes):
        result = dk.rnn(**forward_arguments(case, values | changes), training=True, algorithm="reference")
        return sum(np.nansum(each * values[name]) for each, name in zip(result, ("dy", "dh", "dc")) if name in values)

    gradients = run_reference(case, values)[1]

    assert gradients.keys() == values.keys() - {"dy", "dh", "dc"}
    for name, gradient in gradients.items():
        direction = random.normal(size=gradient.shape)
        rise = loss({name: values[name] + step * direction}) - loss({name: values[name] - step * direction})
        assert np.sum(gradient * direction) == pytest.approx(rise / (2 * step), rel=1e-6, abs=1e-8), name


@pytest.mark.parametrize("cell", GATES)
def test_skip_input_is_an_identity_matrix_for_every_gate(cell):
    case = STACK.but(cell=cell, inputs=5, skip_input=True)
    values, identity = draw(case), np.tile(np.eye(5), (GATES[cell], 1))

    linear = run_reference(case.but(skip_input=False), values | {("w_ih", 0): identity, ("w_ih", 1): identity})[0]

    assert_allclose(run_reference(case, values)[0].y, linear.y, rtol=0, atol=1e-15)


@pytest.mark.parametrize("name", ["tanh", "peepholes", "gru", "reset_first"])
def test_converted_weights_agree_with_onnx_runtime(name):
    case, random = SMALL.but(**CELLS[name]), np.random.default_rng(0)
    rows, lengths = GATES[case.cell] * 5, np.array([2, 4, 3], np.int32)
    shapes = {"X": (4, 3, 4), "W": (2, rows, 4), "R": (2, rows, 5), "B": (2, 2 * rows), "P": (2, 15)}
    feed = {key: random.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()} | {"L": lengths}
    inputs = [*"XWRBL", *["", "", "P"] * case.peepholes]
    options = {"linear_before_reset": int(case.linear_before_reset)} if case.cell == "gru" else {}
    kind = case.cell.upper().replace("TANH", "RNN")
    node = helper.make_node(kind, inputs, ["Y"], hidden_size=5, direction="bidirectional", **options)
    feed = {key: feed[key] for key in inputs if key}
    typed = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()
    ]
    graph = helper.make_graph([node], "rnn", typed, [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    (wanted,) = InferenceSession(model.SerializeToString()).run(None, feed)

    weights, peepholes = dk.rnn_weights_from_onnx(*map(feed.get, "WRBP"), cell=case.cell)
    options = case.but(bidirectional=True).options | {"lengths": lengths, "peepholes": peepholes}
    found = dk.rnn(feed["X"], weights, **options, algorithm="reference").y

    assert_allclose(found, wanted.transpose(0, 2, 1, 3).reshape(4, 3, 10), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("cell", "source", "places"),
    [
        ("lstm", "miopen", [0, 1, 3, 2]),
        ("lstm", "onnx", [0, 2, 3, 1]),
        ("lstm", "onednn", [0, 1, 2, 3]),
        ("gru", "miopen", [1, 0, 2]),
        ("relu", "miopen", [0]),
    ],
)
def test_gates_are_reordered_there_and_back(cell, source, places):
    matrix = np.arange(len(places), dtype=np.float32).repeat(6).reshape(-1, 3)

    [(converted, absent)] = dk.reorder_gates([(matrix, None)], cell=cell, source=source)

    assert (converted[::2, 0].tolist(), absent) == (places, None)
    assert_array_equal(dk.reorder_gates(torch.tensor(converted), cell=cell, source="pytorch", target=source), matrix)
