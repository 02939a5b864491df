"""Bad input, and the rules for every primitive, on the five integer primitives."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.cpu import code
from dnnkit.dispatch.runner import MOST_BINDINGS
from tests.arguments.libraries import Foreign

CHANNELS = 6


class Call(NamedTuple):
    function: Any
    arrays: dict[str, np.ndarray]  # in the order of the function's arguments
    named: dict[str, Any]
    per_channel: str  # a parameter that is an array

    def __call__(self, **changes):
        return self.function(**self.arrays | self.named | changes)

    def plan(self, **changes):
        return dk.plan(self.function, **self.arrays | self.named | changes)

    def reference(self, **changes):
        return self(**changes, algorithm="reference")

    @property
    def first(self):
        return next(iter(self.arrays.items()))


def make_call(name):
    random = np.random.default_rng(0)
    x, w = (
        random.integers(0, 256, (2, CHANNELS, 5, 5), np.uint8),
        random.integers(-128, 128, (CHANNELS, 3, 1, 1), np.int8),
    )
    scale, zero_point = np.linspace(0.01, 0.02, CHANNELS), np.arange(CHANNELS)
    along = {"scale": scale, "zero_point": zero_point, "axis": 1}
    sums = {"groups": 2, "x_zero_point": 120, "w_zero_point": zero_point}
    result = {"y_scale": 0.1, "y_zero_point": 100, "residual_scale": 0.1, "residual_zero_point": 9}
    product = {"a_scale": 0.02, "a_zero_point": 120, "b_scale": scale, "b_zero_point": zero_point}
    arrays, named, per_channel = {
        "quantize": ({"x": x / np.float32(99)}, along | {"dtype": "uint8"}, "scale"),
        "dequantize": ({"q": x}, along, "scale"),
        "integer_conv": ({"x": x, "w": w}, sums, "w_zero_point"),
        "quantized_conv": ({"x": x, "w": w}, sums | result | {"x_scale": 0.02, "w_scale": scale}, "w_scale"),
        "quantized_matmul": ({"a": x, "b": w.reshape(3, CHANNELS)[[0, 1, 2, 0, 1]]}, product | result, "b_scale"),
    }[name]
    return Call(getattr(dk, name), arrays, named, per_channel)


NAMES = ("quantize", "dequantize", "integer_conv", "quantized_conv", "quantized_matmul")


def parameters_called(kind):
    return [(name, key) for name in NAMES for key in make_call(name).named if key.endswith(kind)]


@pytest.fixture(params=NAMES)
def call(request):
    return make_call(request.param)


def assert_refused(call, message, **changes):
    """By a call that has run before, by the reference and by a plan, and with nothing written."""
    out = call()
    call(out=out)
    out[...] = 77
    for attempt in (call, call.reference, call.plan):
        with pytest.raises(dk.InvalidArgument, match=message):
            attempt(**changes, out=out)
    assert (out == 77).all()


# Bad input


@pytest.mark.parametrize("bad", [0, 0.0, -1.0, np.nan, np.inf, 1e39, 1e-40, "1", True, 1j])
@pytest.mark.parametrize(("name", "scale"), parameters_called("scale"))
def test_a_scale_must_be_positive_and_finite(name, scale, bad):
    assert_refused(make_call(name), f"^{scale} must be (a )?positive", **{scale: bad})


@pytest.mark.parametrize("bad", [256, -129, 2**32, 2**70, 1.5, np.nan, "0", True])
@pytest.mark.parametrize(("name", "zero_point"), parameters_called("zero_point"))
def test_a_zero_point_must_be_of_its_arrays_type(name, zero_point, bad):
    assert_refused(make_call(name), f"^{zero_point} must be (from|an integer)", **{zero_point: bad})


@pytest.mark.parametrize("shape", [(0,), (4,), (CHANNELS + 1,), (2, 3)])
@pytest.mark.parametrize(("name", "parameter"), parameters_called("scale") + parameters_called("zero_point"))
def test_a_parameter_must_have_the_right_length(name, parameter, shape):
    assert_refused(make_call(name), f"^{parameter} must be one value", **{parameter: np.ones(shape, int)})


def test_one_bad_value_among_the_channels_is_found(call):
    values = call.named[call.per_channel].copy()
    values[-1] = -200
    assert_refused(call, f"^{call.per_channel} must be .* got -200", **{call.per_channel: values})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("quantize", {"dtype": "float32"}, "dtype must be one of uint8, int8, int32"),
        ("quantize", {"dtype": None}, "dtype must be one of"),
        ("quantize", {"dtype": "int8"}, "out has type uint8, but the result has type int8"),
        ("quantize", {"axis": 4}, "axis must be at most 3"),
        ("quantize", {"axis": True}, "axis must be an integer"),
        ("quantize", {"axis": None}, "scale must be one value; got shape"),
        ("quantize", {"scale": None}, "scale must be a positive number"),
        ("dequantize", {"axis": -5}, "axis must be at least -4"),
        ("dequantize", {"zero_point": -1}, "zero_point must be from 0 to 255 for uint8"),
        ("dequantize", {"q": np.zeros((), np.uint8)}, "axis must be None, since q has no dimensions"),
        ("integer_conv", {"w_zero_point": 128}, "w_zero_point must be from -128 to 127 for int8"),
        ("integer_conv", {"accumulate": "int8"}, "accumulate must be one of"),
        ("integer_conv", {"accumulate": "int16", "w": np.zeros((6, 3, 1, 1), np.uint8)}, "uint8 x and int8 w"),
        ("quantized_conv", {"y_scale": None}, "y_scale must be given"),
        ("quantized_conv", {"x_scale": None}, "x_scale must be a positive number"),
        ("quantized_conv", {"y_dtype": "int16"}, "y_dtype must be one of"),
        ("quantized_conv", {"bias": np.zeros(CHANNELS)}, "bias has type float64"),
        ("quantized_conv", {"x_scale": 1e-30, "w_scale": 1e-30}, r"x_scale \* w_scale must be positive"),
        ("quantized_conv", {"residual": np.zeros((2, 6, 5, 5), np.int8), "residual_scale": None}, "residual_scale"),
        ("quantized_matmul", {"a_scale": 1e30, "y_scale": 1e-30}, r"a_scale \* b_scale / y_scale must be positive"),
        ("quantized_matmul", {"y_scale": None}, "y_scale must be given"),
        ("quantized_matmul", {"activation": "rectifier"}, "activation"),
    ],
)
def test_a_bad_argument_is_named(name, changes, message):
    assert_refused(make_call(name), message, **changes)


def test_an_array_of_the_wrong_type_is_named(call):
    for name, array in call.arrays.items():
        assert_refused(call, f"^{name} has type", **{name: array.astype("int8" if array.dtype.kind == "f" else "f4")})
        assert_refused(call, f"^{name} must be", **{name: None})
        assert_refused(call, f"^{name} must be", **{name: array.tolist()})


@pytest.mark.parametrize("name", ["integer_conv", "quantized_conv", "quantized_matmul"])
def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(name):
    def total(terms, zero_point=0):
        x, w = np.full((1, terms, 1), 255, np.uint8), np.full((1, terms, 1), -128, np.int8)
        scaling = {} if name == "integer_conv" else {"x_scale": 1, "w_scale": 1, "y_dtype": "float32"}
        return getattr(dk, name)(x.mT if "matmul" in name else x, w, x_zero_point=0, w_zero_point=zero_point, **scaling)

    assert total(65_793).item() == -65_793 * 255 * 128
    for too_long in ((65_794,), (65_793, 1)):
        with pytest.raises(dk.InvalidArgument, match=f"could pass int32: {'b' if 'matmul' in name else 'w'} of shape"):
            total(*too_long)


# Arrays


@pytest.mark.parametrize("kind", [torch.from_numpy, Foreign])
def test_the_first_argument_decides_the_kind_of_the_result(call, kind):
    name, array = call.first
    y = call(**{name: kind(array)})
    assert type(y) is type(kind(array))
    assert_array_equal(np.from_dlpack(y), call.reference(), strict=True)


def test_an_empty_batch_gives_an_empty_result_and_is_still_checked(call):
    name, array = call.first
    assert call(**{name: array[:0]}).shape == (0, *call().shape[1:])
    with pytest.raises(dk.InvalidArgument, match=call.per_channel):
        call(**{name: array[:0], call.per_channel: -200})


def test_out_may_be_a_view_and_its_version_rises(call):
    want = torch.from_numpy(call.reference())
    whole = torch.zeros((*want.shape, 2), dtype=want.dtype)
    out = whole[..., 1]
    assert call(out=out) is out and whole._version > 0
    assert torch.equal(out, want) and not whole[..., 0].any()


def test_out_is_checked_on_every_call(call):
    (name, array), want = call.first, call.reference()
    memory = np.zeros(array.nbytes + want.nbytes, np.uint8)
    inside = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    apart, over = (memory[at : at + want.nbytes].view(want.dtype).reshape(want.shape) for at in (array.nbytes, 0))
    call(**{name: inside}, out=apart)
    with pytest.raises(dk.InvalidArgument, match=f"out overlaps {name}"):
        call(**{name: inside}, out=over)
    apart.flags.writeable = False
    for out, message in ((apart, "is read-only"), (want[:1], "must have shape"), (want.astype("f8"), "has type")):
        with pytest.raises(dk.InvalidArgument, match=f"out {message}"):
            call(**{name: inside}, out=out)


def test_a_tensor_that_needs_a_gradient_is_refused():
    with pytest.raises(dk.InvalidArgument, match="x requires a gradient"):
        dk.quantize(torch.ones(3, requires_grad=True), 1, 0, "int8")


def test_a_named_algorithm_is_never_swapped(call):
    assert call.plan(algorithm="direct").algorithm == "direct" and call.plan().algorithm != "reference"
    with pytest.raises(dk.Error, match="winograd"):
        call(algorithm="winograd")


# Parameters


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda values: np.repeat(values, 2)[::2]])
def test_a_parameter_changed_in_place_is_read_and_checked_again(call, kind):
    values = kind(call.named[call.per_channel].tolist())
    before = call(**{call.per_channel: values})
    values[1] *= 3
    after = call(**{call.per_channel: values})
    assert_array_equal(after, call.reference(**{call.per_channel: np.asarray(values).tolist()}))
    assert (before != after).any()
    values[1] = -200
    assert_refused(call, call.per_channel, **{call.per_channel: values})


def test_a_remembered_parameter_does_not_follow_its_array(call):
    name, values = call.per_channel, call.named[call.per_channel]
    mine = (values * 5).astype(np.float32 if "scale" in name else np.int32)
    same, want = mine.copy(), call(**{name: mine})
    mine *= 2
    assert_array_equal(call(**{name: same}), want)


@pytest.mark.parametrize(
    "half",
    [np.float16(0.5), np.array(0.5), [0.5], torch.tensor(0.5, requires_grad=True), torch.tensor([0.5]).bfloat16()],
)
def test_one_value_may_come_in_any_form(half):
    assert dk.quantize(np.float32([1, 2]), half, torch.tensor(3), torch.int8).tolist() == [5, 7]


def test_weights_may_have_parameters_for_each_group():
    call = make_call("quantized_conv")
    each_group = {"w_scale": [0.01, 0.03], "w_zero_point": [-3, 4]}
    assert_array_equal(call(**each_group), call(**{key: np.repeat(value, 3) for key, value in each_group.items()}))


def test_new_values_compile_nothing(call, monkeypatch):
    call()
    monkeypatch.setattr(code, "load", lambda kernel: pytest.fail(f"{kernel} was loaded"))
    for step in range(MOST_BINDINGS + 5):
        changes = {key: step for key in call.named if key.endswith("zero_point")}
        changes |= {key: value * (1 + step / 9) for key, value in call.named.items() if key.endswith("scale")}
        assert_array_equal(call(**changes), call.reference(**changes))


def test_threads_with_different_parameters_do_not_mix(call):
    plan = call.plan()

    def run(factor):
        changes = {call.per_channel: call.named[call.per_channel] * factor}
        want = call.reference(**changes)
        return all((y == want).all() for _ in range(30) for y in (call(**changes), plan(**call.arrays, **changes)))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(1, 5)))


# Plans


def test_a_plan_keeps_a_copy_of_its_parameters_which_one_call_may_replace(call):
    plan, want, values = call.plan(), call.reference(), call.named[call.per_channel]
    values *= 2
    assert plan.output_shape == want.shape and call.function.__name__ in repr(plan)
    assert_array_equal(plan(*call.arrays.values(), **{call.per_channel: values}), call.reference())
    assert_array_equal(plan(*call.arrays.values()), want)
    assert_array_equal(plan(*map(torch.from_numpy, call.arrays.values())), want)
    with pytest.raises(dk.InvalidArgument, match=call.per_channel):
        plan(*call.arrays.values(), **{call.per_channel: -200})


def test_a_plan_takes_parameters_in_the_places_where_its_function_does():
    x = np.float32([1, 2])
    plan = dk.plan(dk.quantize, x, 0.5, 1, "int8")
    assert [y.tolist() for y in (plan(x), plan(x, 0.25), plan(x, 0.25, 0))] == [[3, 5], [5, 9], [4, 8]]
    with pytest.raises(dk.InvalidArgument, match="scale was given both by position and by name"):
        plan(x, 0.5, scale=0.5)
    with pytest.raises(dk.InvalidArgument, match="got 4 by position"):
        plan(x, 0.5, 1, "uint8")


def test_a_plan_refuses_other_arrays_and_options(call):
    plan, (name, array) = call.plan(), call.first
    with pytest.raises(dk.InvalidArgument, match=f"{name} was planned as"):
        plan(**call.arrays | {name: array[:1]})
    with pytest.raises(dk.InvalidArgument, match="takes only its arrays"):
        plan(**call.arrays, algorithm="direct")


# The manual


def test_the_manuals_code_runs():
    page = (Path(__file__).parents[1] / "docs" / "quantization.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["y_codes"].dtype == np.uint8 and 0 < names["error"] < 0.02


@pytest.mark.parametrize("bits", [2, 4, 7])
def test_saturation_starts_where_the_manual_says(bits):
    def saturates(terms):
        x, w = np.full((1, terms, 1), 255, np.uint8), np.full((1, terms, 1), -(2 ** (bits - 1)), np.int8)
        sums = dk.integer_conv(x, dk.pack(w, outlier_bits=bits), accumulate="int16", algorithm="reference")
        return sums.item() != 255 * int(w.sum())

    assert saturates(2 ** (8 - bits) + 1) and not saturates(2 ** (8 - bits))
