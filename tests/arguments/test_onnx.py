"""`dnnkit.onnx` on odd arguments, and its operators beside ONNX's own schemas."""

import contextlib
import functools
import inspect

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import dnnkit as dk
import dnnkit.onnx
from dnnkit.onnx.operators import OPERATORS, activations, resize, windows
from tests.arguments import odd
from tests.arguments.trials import noting
from tests.onnx_models.common import judged, model_of, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

X = normal(2, 3)
MODEL, NODE = model_of("y = Relu(x)", {"x": X}), onnx.helper.make_node("Relu", ["x"], ["y"])

each_way = pytest.mark.parametrize(
    "run",
    [functools.partial(dnnkit.onnx.run_model, MODEL), functools.partial(dnnkit.onnx.run_node, NODE)],
    ids=["model", "node"],
)


@each_way
def test_any_view_is_an_input(run):
    for kind, change in (odd.VIEWS | {"needs_a_gradient": odd.REFUSED["needs_a_gradient"][0]}).items():
        with noting(kind):
            assert_array_equal(run([change(X)])[0], np.maximum(X, 0))


@each_way
def test_what_is_no_array_is_refused(run):
    for kind in odd.REFUSED.keys() - {"needs_a_gradient", "list", "buffer"}:  # NumPy makes arrays of the last two.
        with noting(kind), pytest.raises(dk.Error):
            run([odd.REFUSED[kind][0](X)])
    for inputs in [], [X, X], [[[1], [1, 2]]], {0: X}:
        with pytest.raises(dk.InvalidArgument):
            run(inputs)


def test_any_other_argument_raises_only_our_errors():
    calls = [
        dnnkit.onnx.prepare,
        dnnkit.onnx.is_compatible,
        dnnkit.onnx.supports_device,
        lambda value: dnnkit.onnx.prepare(MODEL, value),
        lambda value: dnnkit.onnx.run_model(MODEL, value),
        lambda value: dnnkit.onnx.run_node(value, [X]),
        lambda value: dnnkit.onnx.run_node(NODE, value),
        lambda value: dnnkit.onnx.run_node(NODE, [X], opset_version=value),
    ]
    for place, call in enumerate(calls):
        for value in (*odd.VALUES, "a\0b", MODEL.graph):
            with noting(place, value), contextlib.suppress(dk.Error):
                call(value)


def test_run_takes_the_keywords_of_the_interface():
    assert_array_equal(dnnkit.onnx.prepare(MODEL).run(X, anything=1)[0], np.maximum(X, 0))


@pytest.mark.parametrize(("body", "opset"), [("y = Sqrt(x)", 21), ("y = Clip<min = 0.0>(x)", 9)])
def test_infinities(body, opset):
    inputs = {"x": np.array([-np.inf, -4, 0, 4, np.inf], np.float32)}
    model = model_of(body, inputs, opset=opset)
    assert_array_equal(dnnkit.onnx.run_model(model, inputs)[0], judged(model, inputs)[0])


def test_what_trained_by_default_is_refused():
    with pytest.raises(dk.Unsupported, match="Dropout before opset 7"):
        dnnkit.onnx.prepare(model_of("y = Dropout(x)", {"x": X}, opset=6))


def schemas_from_opset_9():
    every = [each for each in onnx.defs.get_all_schemas_with_history() if each.name in OPERATORS and not each.domain]
    replaced = {
        (old.name, old.since_version)
        for old in every
        for new in every
        if old.name == new.name and old.since_version < new.since_version <= 9
    }
    return [each for each in every if (each.name, each.since_version) not in replaced and each.name != "Constant"]


def test_attributes_and_their_defaults_are_those_of_the_schemas():
    # An operator hands the attributes that it does not name to one of these, or else to `windows.geometry`.
    passed_on = {"Resize": resize._Method, **activations.ACTIVATIONS}
    found_later = {"Softmax.axis", "LogSoftmax.axis", "Dropout.ratio", "RNN.activations", "Clip.min", "Clip.max"}
    for schema in schemas_from_opset_9():
        taken = dict(inspect.signature(OPERATORS[schema.name]).parameters)
        if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            taken = dict(inspect.signature(passed_on.get(schema.name, windows.geometry)).parameters) | taken
        for name, attribute in schema.attributes.items():
            with noting(schema.name, schema.since_version, name):
                assert name in taken
                if attribute.default_value.type and f"{schema.name}.{name}" not in found_later:
                    default = onnx.helper.get_attribute_value(attribute.default_value)
                    assert taken[name].default == pytest.approx(default.decode() if type(default) is bytes else default)
