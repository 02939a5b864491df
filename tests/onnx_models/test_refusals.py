import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.onnx import limits, prepare
from tests.onnx_models.common import assert_near, judged, model_of, normal

IMAGE = {"x": normal(1, 2, 4, 4)}
SMALL = model_of(
    "a = Conv<strides=[1, 1]>(x, w) p = MaxPool<kernel_shape=[2, 2]>(a) f = Flatten(p) y = Softmax<axis=1>(f)",
    IMAGE,
    w=(3, 2, 1, 1),
)


def refusal(kind, function, *arguments):
    with pytest.raises(kind) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_every_unsupported_operator_is_named_with_its_node():
    body = "a = Sin(x) b = Sin(a) c = com.microsoft.Nope(b) d = Floor(c) y = Erf(d) unused = Cos(x)"
    message = refusal(dk.Unsupported, prepare, model_of(body, IMAGE))
    assert message.endswith(
        "Sin (nodes 'a', 'b'); com.microsoft.Nope (node 'c'); Floor on other than shapes and constants (node 'd');"
        " Erf (node 'y')"
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(nothing)", "reads 'nothing'"),
        ("y = Relu(x) y = Relu(x)", "a second time"),
        ("z = Relu(x)", "nothing gives the output 'y'"),
        ("y = MaxPool(x)", "kernel_shape"),
        ("y = Conv(x, w)", "Conv (node 'y'): x has 2 channels"),
        ('y = MaxPool<kernel_shape=[2, 2], auto_pad="SOME">(x)', "auto_pad must be one of"),
        ("y = Concat<axis=1>(x, w)", "do not join"),
        ("y = Softmax<axis=4>(x)", "axis 4 is out of range"),
        ("y = Reshape(x, big)", "cannot become"),
        ("y = Gather(x, big)", "pass an axis of size 1"),
        ("y = Add(x, big)", "different types"),
        ("y = ConstantOfShape(big)", "over the limit of 1,073,741,824"),
        (
            "s = Constant<value_ints=[30000, 1]>() a = ConstantOfShape(s) t = Transpose(a) y = Add(a, t)",
            "over the limit",
        ),
        ("s = Constant<value_ints=[30000, 1]>() a = ConstantOfShape(s) t = Transpose(a) y = MatMul(a, t)", "over the"),
    ],
)
def test_an_invalid_graph_gets_one_line_and_allocates_nothing(body, cause):
    tracemalloc.start()
    try:
        assert cause in refusal(dk.InvalidArgument, prepare, model_of(body, IMAGE, w=(3, 5, 1, 1), big=[10**5, 10**5]))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_result_beyond_any_memory():
    model = model_of("y = Expand(x, shape)", IMAGE, shape=[10**7, 10**7, 1, 1, 1, 1])
    assert "the model needs 12,800," in refusal(dk.InvalidArgument, prepare, model)


def test_many_constants_are_limited_together(monkeypatch):
    monkeypatch.setattr(limits, "MOST_FOLDED_BYTES", 5000)
    model = model_of("a = ConstantOfShape(s) b = Neg(a) y = Neg(b)", IMAGE, s=[500])
    assert "limit of 5,000 bytes" in refusal(dk.InvalidArgument, prepare, model)


def test_what_is_valid_but_cannot_run():
    assert "opset 999" in refusal(dk.Unsupported, prepare, model_of("y = Relu(x)", IMAGE, opset=999))
    model = model_of("s = Cast<to=7>(x) y = ConstantOfShape(s)", "float[5000] x")
    assert "follows from the values" in refusal(dk.Unsupported, prepare, model)
    assert "CPU, CUDA or CUDA:N" in refusal(dk.InvalidArgument, prepare, SMALL, "TPU")


def test_a_file_that_is_missing_or_cut_off(tmp_path):
    path, whole = tmp_path / "model.onnx", SMALL.SerializeToString()
    assert "No such file" in refusal(dk.InvalidArgument, prepare, path)
    for length in range(0, len(whole) - 30, 7):
        path.write_bytes(whole[:length])
        assert "model.onnx' " in (message := refusal(dk.InvalidArgument, prepare, path)) and "cut off" in message


@given(
    st.lists(st.tuples(st.integers(0, len(SMALL.SerializeToString()) - 1), st.integers(0, 127)), min_size=1, max_size=2)
)
def test_a_mangled_file_runs_or_is_refused(changes):
    mangled = bytearray(SMALL.SerializeToString())
    for place, byte in changes:
        mangled[place] = byte
    try:
        assert all(isinstance(each, np.ndarray) for each in prepare(bytes(mangled)).run(IMAGE))
    except dk.Error as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"image": IMAGE["x"]}, "there is no input 'image'; the model's inputs are 'x'"),
        ({}, "the input 'x' is missing"),
        ([IMAGE["x"]] * 2, "2 arrays were given"),
        (normal(1, 2, 4, 5), "the input 'x' must have shape (1, 2, 4, 4), got (1, 2, 4, 5)"),
        (IMAGE["x"].astype(float), "the input 'x' must be float32, got float64"),
    ],
)
def test_a_wrong_input(inputs, cause):
    assert cause in refusal(dk.InvalidArgument, prepare(SMALL).run, inputs)


def test_an_index_out_of_range_is_refused_as_it_is_given():
    prepared = prepare(model_of("y = Gather(table, i)", "int64[2] i", table=(5, 3)))
    assert prepared.run(np.int64([-5, 4])).y.shape == (2, 3)
    assert "the input 'i': indices from 0 to 5" in refusal(dk.InvalidArgument, prepared.run, np.int64([0, 5]))


def test_external_data_is_read_only_from_beside_the_model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, model = folder / "model.onnx", onnx.load_from_string(SMALL.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_near(prepare(str(path)).run(IMAGE), judged(SMALL, IMAGE))
    assert "by its path" in refusal(dk.InvalidArgument, prepare, model)

    (tmp_path / "secret").write_bytes(whole := (folder / "weights").read_bytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "short").write_bytes(whole[:-1])
    outside = dict.fromkeys(("../secret", str(tmp_path / "secret"), "link"), "outside the model's folder")
    for location, cause in (outside | {"short": "cut off", "absent": "no such file"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert cause in refusal(dk.InvalidArgument, prepare, path)
