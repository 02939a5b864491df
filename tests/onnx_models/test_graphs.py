"""Fusing, views and the arena, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
import dnnkit.onnx
from dnnkit.onnx import model as prepared_models
from tests.onnx_models.common import agrees, assert_near, judged, model_of, normal

IMAGE = {"x": normal(2, 8, 5, 6)}
CONSTANTS = {
    **{
        "w": (8, 8, 1, 1),
        "b": (8,),
        "c": (8, 1, 1),
        "row": (6,),
        "rim": [0, 0, 1, 0, 0, 0, 2, 3],
        "m": (6, 6),
        "up": (8, 4, 2, 2),
    },
    **{"v": abs(normal(8)) + 0.5, "low": np.float32(0), "high": np.float32(6)},
}

FUSED = {
    "a = Conv(x, w) n = BatchNormalization(a, b, b, b, v) s = Mul(c, n) t = Sub(s, c) y = Clip(t, low, high)": "conv",
    "a = ConvTranspose<group=2>(x, up, b) n = BatchNormalization(a, v, b, b, v) y = Relu(n)": "conv_transpose",
    "a = Conv(x, w) e = Conv(x, w, b) s = Add(a, e) i = Identity(s) d = Dropout(i) y = Relu(d)": "conv conv",
    "a = Conv(x, w) g = Sigmoid(a) y = Mul(a, g)": "conv",
    "a = Conv(x, w) g = HardSigmoid<alpha=0.16666667>(a) y = Mul(g, a)": "conv",
    "a = Conv(x, w) r = Relu(a) n = BatchNormalization(r, b, b, b, v) s = Div(n, c) y = Elu(s)": "conv batch_norm",
    "a = Conv(x, w) e = Conv(a, w) k = Concat<axis=1>(a, e) p = Relu(k) y = Concat<axis=1>(k, p)": "conv conv activate",
    "p = Pad(x, rim, low) a = Conv<pads=[1, 0, 0, 1]>(p, w) y = Relu(a)": "conv",
    "e = Conv(x, w) a = Conv(e, w) s = Add(a, e) n = BatchNormalization(s, b, b, b, v) y = Mul(n, c)": (
        "conv conv batch_norm"
    ),
    # What must not fuse, or must wait for its residual.
    "a = Conv(x, w) r = Relu(a) y = Add(a, r)": "conv activate arithmetic",
    "a = Conv(x, w) y = Add(a, a)": "conv arithmetic",
    "a = Conv(x, w) y = Sub(c, a)": "conv arithmetic",
    "a = Conv(x, w) y = Mul(a, row)": "conv arithmetic",
    "a = Conv(x, w) s = Add(a, row) y = Tanh(s)": "conv arithmetic",
    "a = Conv(x, w) t = Tanh(x) s = Add(t, a) y = Mul(s, c)": "activate conv arithmetic",
    "a = MatMul(x, m) s = Add(row, a) y = Gelu(s)": "matmul",
}


@pytest.mark.parametrize("body", FUSED)
def test_what_is_fused(body):
    called = agrees(model_of(body, IMAGE, **CONSTANTS), IMAGE)
    assert [name for name in called if name != "copy"] == FUSED[body].split()
    assert called.count("copy") <= 2  # into channels-last, and back


def test_an_output_is_not_fused_away_or_overwritten():
    body = "a = Conv(x, w) r = Relu(a) y = Tanh(r) z = Identity(x) k = Identity(b)"
    agrees(model_of(body, IMAGE, "y, a, r, z, k", **CONSTANTS), IMAGE)


def test_a_residual_of_a_higher_rank_moves_the_channels():
    inputs = {"x": normal(8, 8, 5, 6), "r": normal(2, 1, 1, 1, 1)}
    body = "a = Conv(x, w) s = Add(a, r) n = BatchNormalization(s, b, b, b, v) y = Mul(n, c)"
    agrees(model_of(body, inputs, **CONSTANTS), inputs)


def test_a_chain_of_layers_takes_two_places():
    body = " ".join(f"t{i + 1} = Conv(t{i}, w)" for i in range(9))
    prepared = dnnkit.onnx.prepare(model_of(body, {"t0": IMAGE["x"]}, "t9", **CONSTANTS))
    assert prepared.program_for(IMAGE["x"]).arena_bytes == 2 * 2048


KINDS = "Conv", "Relu", "Add", "Concat", "Concat", "Transpose", "Reshape", "Slice", "Pad", "Expand"


@st.composite
def graphs(draw):
    """Each node reads earlier values, so that views, copies and results in place meet in every order."""
    shapes, lines, constants = {"x": (2, 8, 2, 3)}, [], {"w": (8, 8, 1, 1)}

    def integers(*values):
        constants[name := f"k{len(constants)}"] = np.int64(values)
        return name

    for index in range(draw(st.integers(2, 10))):
        x = draw(st.sampled_from(list(shapes)[::-1]))
        shape, axis = list(shapes[x]), draw(st.integers(0, 3))
        twin = draw(st.sampled_from([name for name in shapes if shapes[name] == shapes[x]]))
        order, step = draw(st.permutations(range(4))), draw(st.sampled_from([1, 2, -1]))
        match draw(st.sampled_from(KINDS)):
            case "Conv" if shape[1] == 8:
                node = f"Conv({x}, w)"
            case "Add":
                node = f"Add({x}, {twin})"
            case "Concat":
                node, shape[axis] = f"Concat<axis={axis}>({twin}, {x})", 2 * shape[axis]
            case "Transpose":
                node, shape = f"Transpose<perm={list(order)}>({x})", [shape[each] for each in order]
            case "Reshape":
                shape = [shape[each] for each in order]
                shape[:2] = shape[:2] if step == 1 else (1, shape[0] * shape[1])
                node = f"Reshape({x}, {integers(*shape)})"
            case "Slice":
                start, end = (-1, -99) if step < 0 else (shape[axis] // 3, 99)
                node = f"Slice({x}, {', '.join(map(integers, (start, end, axis, step)))})"
                shape[axis] = len(range(shape[axis])[start:end:step])
            case "Pad":
                node, shape[axis] = f'Pad({x}, {integers(1, 0)}, "", {integers(axis)})', shape[axis] + 1
            case "Expand":
                shape = [size if size > 1 else 2 for size in shape]
                node = f"Expand({x}, {integers(*shape)})"
            case _:
                node = f"Relu({x})"
        lines.append(f"t{index} = {node}")
        shapes[f"t{index}"] = tuple(shape)
    outputs = {list(shapes)[-1], *draw(st.lists(st.sampled_from(list(shapes)[1:]), max_size=2))}
    return " ".join(lines), ", ".join(sorted(outputs)), constants


@given(graphs())
def test_random_graphs(graph):
    (body, outputs, constants), inputs = graph, {"x": normal(2, 8, 2, 3)}
    agrees(model_of(body, inputs, outputs, **constants), inputs)


SYMBOLIC = model_of(
    "a = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(a) s = Add(r, x) p = GlobalAveragePool(s) y = Flatten(p)",
    "float[N, 8, H, W] x",
    w=(8, 8, 3, 3),
)


def test_one_model_serves_many_shapes_and_threads(monkeypatch):
    monkeypatch.setattr(prepared_models, "MOST_PROGRAMS", 2)
    prepared = dnnkit.onnx.prepare(SYMBOLIC)
    images = [normal(1 + seed % 2, 8, 9, 4 + seed % 3, seed=seed) for seed in range(6)]
    order = np.random.default_rng(0).integers(len(images), size=120)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda index: prepared.run(images[index]), order))
    expected = [judged(SYMBOLIC, {"x": x}) for x in images]
    for outputs, index in zip(found, order):
        assert_near(outputs, expected[index])
    assert prepared.run(images[0][:0])["y"].shape == (0, 8)


def test_the_backends_interface():
    x, before = IMAGE["x"], SYMBOLIC.SerializeToString()
    assert dnnkit.onnx.supports_device("CPU") and not dnnkit.onnx.supports_device("CUDA:99")
    assert dnnkit.onnx.is_compatible(SYMBOLIC) and not dnnkit.onnx.is_compatible(model_of("y = Sin(x)", IMAGE))
    for model, inputs in (SYMBOLIC, [x]), (before, {"x": np.asfortranarray(x)}):
        with dk.config(threads=1, transforms=False):
            assert_near(dnnkit.onnx.run_model(model, inputs), judged(SYMBOLIC, IMAGE))
    assert SYMBOLIC.SerializeToString() == before
    assert_near(dnnkit.onnx.run_node(onnx.helper.make_node("Abs", ["x"], ["y"]), [x]), [abs(x)], 0)


def test_an_input_that_is_a_shape_may_change():
    prepared = dnnkit.onnx.prepare(model_of("y = Reshape(x, s)", "float[6] x, int64[2] s"))
    assert [prepared.run([normal(6), np.int64(s)]).y.shape for s in ((2, 3), (3, -1), (2, 3))] == [
        (2, 3),
        (3, 2),
        (2, 3),
    ]


def test_local_functions_and_sparse_constants():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "own": 1]> g (float[3] x) => (float[3] y) { y = own.twice(x, s) }
        <domain: "own", opset_import: ["": 21]> twice (a, b) => (c) { d = Add(a, b) c = Add(d, b) }"""
    )
    parts = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([1])), ("s", "at"))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    assert dnnkit.onnx.run_model(model, np.ones(3, np.float32)).y.tolist() == [1, 11, 1]
