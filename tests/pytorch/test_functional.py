"""Eager calls of `dnnkit.torch.functional`, against PyTorch's own operations."""

import inspect
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dnnkit as dk
import dnnkit.torch.functional as ours
from dnnkit.core import settings
from dnnkit.core.activation import DEFAULTS
from dnnkit.dispatch.primitive import Primitive
from tests.pytorch.functional_cases import (
    CASES,
    IMAGE,
    STRIDED,
    assert_all_close,
    cases,
    integer_calls,
    results_of,
    slow,
    tensors,
    with_gradients,
)


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def primitive_calls():
    return mock.patch.object(Primitive, "call", autospec=True, side_effect=Primitive.call)


def saved_by(function, *arguments):
    found = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: found.append(each) or each, lambda each: each):
        function(*arguments)
    return found


def saved_bytes(function, arguments):
    storages = [each.untyped_storage() for each in saved_by(function, *arguments)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize("name", ours.__all__)
def test_arguments_are_those_of_the_namesake(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert arguments(ours) == [each for each in arguments(dk) if each[0] not in ("out", "blend")]


@cases()
@pytest.mark.parametrize("channels_last", [True, pytest.param(False, marks=slow)], ids=["channels_last", "contiguous"])
def test_results_and_gradients_are_pytorchs(case, device, channels_last):
    arguments = tensors(case.shapes, device, channels_last=channels_last)
    found = with_gradients(case.ours, arguments)
    assert_all_close(found, with_gradients(case.theirs, arguments))
    for argument, gradient in zip(arguments, found[-len(arguments) :]):
        assert significant_strides(gradient) == significant_strides(argument)


@cases()
def test_gradcheck(case, device):
    def recorded(*arguments):
        return results_of(case.ours, arguments)[: 3 if case is CASES["lstm"] else 1]

    assert torch.autograd.gradcheck(recorded, tensors(case.shapes, device), fast_mode=True)


@cases(lambda case: case.twice)
def test_second_derivative(case, device):
    arguments = tensors(case.shapes, device)
    assert torch.autograd.gradgradcheck(lambda *given: results_of(case.ours, given)[0], arguments, fast_mode=True)


@cases(lambda case: not case.twice)
def test_a_missing_second_derivative_is_refused(case, device):
    arguments = tensors(case.shapes, device)
    y = results_of(case.ours, arguments)[0]
    (dx,) = torch.autograd.grad(y.square().sum(), arguments[0], create_graph=True)
    with pytest.raises(dk.Unsupported, match="second derivative"):
        dx.sum().backward()


def test_a_constant_dy_does_not_hide_a_missing_second_derivative():
    (x,) = tensors([IMAGE], "cpu")
    (dx,) = torch.autograd.grad(ours.softmax(x), x, torch.ones_like(x), create_graph=True)
    with pytest.raises(dk.Unsupported, match="second derivative"):
        torch.autograd.grad((dx + x).sum(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from PyTorch's own decompositions
def test_other_kinds_of_derivative_are_refused():
    x = tensors([IMAGE], "cpu")[0].detach()
    with pytest.raises(dk.Unsupported, match="forward-mode"), forward_ad.dual_level():
        ours.softmax(forward_ad.make_dual(x, x))
    with pytest.raises(dk.Unsupported, match=r"torch\.func"):
        torch.func.grad(lambda x: ours.softmax(x).sum())(x)


@pytest.mark.parametrize("activation", DEFAULTS)
def test_every_fused_activation_has_its_slope(activation):
    """The reference compiles no forward kernel."""
    a, b = tensors([(3, 4), (4, 5)], "cpu")
    y = ours.matmul(a, b, activation=activation, algorithm="reference")
    slope = torch.from_numpy(dk.Activation(activation).slope((a @ b).detach().numpy()))
    assert_all_close(torch.autograd.grad(y.sum(), [a]), [slope @ b.T])


@pytest.mark.parametrize("name", ["conv", "conv_whose_output_hides_the_slope", "conv_transpose", "softmax", "lrn"])
def test_no_more_is_saved_than_pytorch_saves(name, device):
    case, arguments = CASES[name], tensors(CASES[name].shapes, device)
    assert saved_bytes(case.ours, arguments) <= saved_bytes(case.theirs, arguments)


def test_an_input_is_not_saved_for_frozen_weights(device):
    x, w = tensors([IMAGE, (4, 3, 3, 3)], device)
    assert saved_bytes(lambda x: ours.conv(x, w.detach(), **STRIDED), [x]) == w.nbytes


def test_fusion_and_narrow_indices_save_memory(device):
    x, scale, shift, residual = tensors(CASES["batch_norm_training"].shapes, device)
    kept = saved_by(CASES["batch_norm_training"].ours, x, scale, shift, residual)
    assert [each.data_ptr() for each in kept if each.nbytes >= x.nbytes // 8] == [x.data_ptr()]
    assert [each.dtype for each in saved_by(CASES["max_pool"].ours, x)] == [torch.int32]


@pytest.mark.parametrize(
    ("name", "wanted", "kernels"),
    [
        ("conv", 0, ["activate_backward", "conv_backward_data"]),
        ("conv", 1, ["activate_backward", "conv_backward_weights"]),
        ("conv", 2, ["activate_backward", "conv_backward_bias"]),
        ("conv", 3, ["activate_backward"]),
        ("matmul_as_a_linear_layer", 1, ["activate_backward", "matmul"]),
        ("batch_norm", 1, ["batch_norm_backward_sums"]),
        ("batch_norm_training", 2, ["batch_norm_backward_sums"]),
        pytest.param("batch_norm", 0, ["batch_norm_backward"], marks=slow),
        pytest.param("batch_norm_training", 3, ["batch_norm_backward"], marks=slow),
    ],
)
def test_only_a_needed_gradient_is_computed(name, wanted, kernels, device):
    case = CASES[name]
    arguments = [each.requires_grad_(place == wanted) for place, each in enumerate(tensors(case.shapes, device))]
    y, expected = (results_of(function, arguments)[0] for function in (case.ours, case.theirs))
    with primitive_calls() as calls:
        found = torch.autograd.grad(y.square().sum(), arguments[wanted])
    assert [call.args[0].function.__name__ for call in calls.call_args_list] == kernels
    assert_all_close(found, torch.autograd.grad(expected.square().sum(), arguments[wanted]))


@pytest.mark.parametrize("name", ["conv", "batch_norm_training", "max_pool"])
@pytest.mark.parametrize("spoil", [lambda y: y.new_ones(()).expand_as(y), torch.Tensor.contiguous])
def test_kernels_get_a_channels_last_dy_whatever_comes_in(name, spoil, device):
    arguments = tensors(CASES[name].shapes, device)
    y = results_of(CASES[name].ours, arguments)[0]
    with primitive_calls() as calls:
        torch.autograd.grad(y, arguments, spoil(y.detach()))
    assert {call.args[1][0].stride() for call in calls.call_args_list} == {y.stride()}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_pointwise_weights_gradient_has_its_very_strides(memory_format):
    x, w = tensors([IMAGE, (4, 3, 1, 1)], "cpu")
    w = torch.empty_like(w, memory_format=memory_format).copy_(w.detach()).requires_grad_()
    assert torch.autograd.grad(ours.conv(x, w, algorithm="reference").sum(), w)[0].stride() == w.stride()


def test_hooks_may_change_the_layout_of_what_is_saved():
    case = CASES["batch_norm_training"]
    arguments = tensors(case.shapes, "cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
        found = with_gradients(case.ours, arguments)
    assert_all_close(found, with_gradients(case.theirs, arguments))


@slow
def test_hooks_may_change_the_layout_of_a_sequence():
    def last_layer(x, *weights):
        return ours.rnn(x.transpose(0, 1), [weights], cell="tanh").y

    arguments = tensors([(2, 3, 16), (16, 16), (16, 16)], "cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
        found = with_gradients(last_layer, arguments)
    assert_all_close(found, with_gradients(last_layer, arguments))


def test_a_changed_input_is_noticed():
    x, w = tensors([IMAGE, (4, 3, 3, 3)], "cpu")
    y = ours.conv(x := x.clone(), w, **STRIDED)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_packed_weights_pass_the_gradient_on(device):
    x, w, a, b = tensors([IMAGE, (4, 3, 3, 3), (3, 4), (4, 5)], device)
    packed_w, packed_b = dk.pack(w.detach()), dk.pack(b.detach().numpy() if device == "cpu" else b.detach())
    found = with_gradients(lambda x, a: (ours.conv(x, packed_w, **STRIDED), ours.matmul(a, packed_b)), [x, a])
    assert_all_close(found, with_gradients(lambda x, a: (torch.conv2d(x, w, **STRIDED), a @ b), [x, a]))


def test_an_empty_batch(device):
    x, w, scale = tensors([(0, *IMAGE[1:]), (4, 3, 3, 3), (4,)], device)
    y = ours.max_pool(ours.batch_norm(ours.conv(x, w, **STRIDED), scale, activation="relu"), 2)
    dx, dw, dscale = torch.autograd.grad(y.sum(), (x, w, scale))
    assert (y.shape, dx.shape, dw.count_nonzero(), dscale.count_nonzero()) == ((0, 4, 1, 1), x.shape, 0, 0)


def test_backward_has_the_settings_of_its_forward_call(device):
    (x,), seen = tensors([IMAGE], device), []
    with dk.config(transforms=False):
        y = ours.softmax(x)
    with mock.patch.object(Primitive, "call", lambda *call: seen.append(settings.current()) or x.detach()):
        y.sum().backward()
    assert [each.transforms for each in seen] == [False]


def _dropped(x):
    return ours.dropout(x, 0.5).y


def _dropped_between_layers(x):
    weights = [[each.detach() for each in tensors([(8, 2), (8, 2), (8,), (8,)], x.device)]] * 2
    return ours.rnn(x, weights, cell="lstm", dropout=0.5, training=True).y


@pytest.mark.parametrize(
    ("function", "shape"), [(_dropped, IMAGE), pytest.param(_dropped_between_layers, (3, 4, 2), marks=slow)]
)
def test_a_drawn_seed_follows_pytorchs_generator(function, shape, device):
    def seeded(x):
        torch.manual_seed(1)
        return function(x)

    (x,) = tensors([shape], device)
    assert not torch.equal(seeded(x), function(x))
    assert torch.autograd.gradcheck(seeded, [x], fast_mode=True)
    expected = with_gradients(seeded, [x])
    torch.manual_seed(1)
    assert_all_close(with_gradients(lambda x: checkpoint(function, x, use_reentrant=False), [x]), expected)


def test_a_given_mask_is_used_and_handed_back(device):
    (x,) = tensors([IMAGE], device)
    y, handed_back = ours.dropout(x, 0.5, mask=(mask := x > 0))
    assert handed_back is mask
    assert_all_close([y, *torch.autograd.grad(y.sum(), x)], [2 * x.relu(), 2 * mask.double()])


@pytest.mark.parametrize("name", integer_calls("cpu"))
def test_integer_primitives_give_what_their_namesakes_do(name, device):
    arrays, options = integer_calls(device)[name]
    expected = getattr(dk, name)(*arrays, **options)
    found = getattr(ours, name)(*[each.requires_grad_(each.is_floating_point()) for each in arrays], **options)
    assert torch.equal(found, expected) and not found.requires_grad


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "conv" else slow) for name in CASES])
def test_autocast_follows_pytorch(name, device):
    case = CASES[name]
    arguments = tensors(case.shapes, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = results_of(case.ours, arguments)[0]
    gradients = torch.autograd.grad(y, arguments, torch.ones_like(y).cumsum(0))
    is_layer = name.startswith(("conv", "matmul", "lstm", "ragged", "last_state"))
    assert y.dtype == (torch.bfloat16 if is_layer else torch.float32)
    assert {each.dtype for each in gradients} == {torch.float32}
    assert_all_close([y.float()], results_of(case.theirs, arguments)[:1], tolerance=4 * 2**-7)


def test_autocast_leaves_float64_and_casts_packed_weights(device):
    x, w = (each.detach() for each in tensors([IMAGE, (4, 3, 3, 3)], device))
    with torch.autocast(device, torch.bfloat16):
        assert ours.conv(x, w, algorithm="reference").dtype == torch.float64
        plain, packed = (ours.conv(x.float(), each, algorithm="reference") for each in (w.float(), dk.pack(w.float())))
    assert plain.dtype == torch.bfloat16 and torch.equal(plain, packed)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ours.conv(x, w[:, :2]), "x has 3 channels"),
        (lambda x, w: ours.conv(x, w.float()), "w has type float32"),
        (lambda x, w: ours.conv(x, None), "w must be an array"),
        (lambda x, w: ours.conv([1.0], w), "x must be a PyTorch tensor, got list"),
        (lambda x, w: ours.conv(x, w, stride=1.5), "stride must be an integer"),
        (lambda x, w: ours.conv(x, w, stride=[1]), "each of 2 spatial axes"),
        (lambda x, w: ours.conv(x, w, padding="full"), "named padding"),
        (lambda x, w: ours.conv(x, w, padding=[(1, 2, 3), 0]), "pair"),
        (lambda x, w: ours.conv(x, w, activation="swish"), "activation must be one of"),
        (lambda x, w: ours.conv(x, w, algorithm="best"), "algorithm must be one of"),
        (lambda x, w: ours.conv_transpose(x, w), "expects 4"),
        (lambda x, w: ours.matmul(x, w), "columns"),
        (lambda x, w: ours.max_pool(x, 9), "do not fit"),
        (lambda x, w: ours.max_pool(x, 2, ceil_mode=1), "ceil_mode must be True or False"),
        (lambda x, w: ours.max_pool(x, 2, return_indices=True, index_dtype="int8"), "index_dtype must be one of"),
        (lambda x, w: ours.adaptive_avg_pool(x, (1, 2, 3)), "output_size"),
        (lambda x, w: ours.batch_norm(x, w[:, 0, 0, 0]), r"scale must have shape \(3,\)"),
        (lambda x, w: ours.batch_norm(x, mean=w[0, 0, 0], variance=w[0, 0, 0]), "mean requires a gradient"),
        (lambda x, w: ours.softmax(x, 4), "axis"),
        (lambda x, w: ours.dropout(x, 2), "p must be from 0 to 1"),
        (lambda x, w: ours.dropout(x, 0.5, seed=-1), "seed must be"),
        (lambda x, w: ours.rnn(x[0], [w], cell="lstm"), "weights must be a list"),
        (lambda x, w: ours.rnn(x[0], [(w[0, 0], w[0, 0])], cell="gru"), "w_hh of layer 0"),
        (lambda x, w: ours.rnn(x[0], [(w, w)], cell="gru", lengths="long"), "lengths must be integers"),
        (lambda x, w: ours.quantize(x, 1.0, 0, torch.float16), "dtype must be one of"),
    ],
)
def test_bad_arguments_are_named_on_both_routes(call, message, place):
    with pytest.raises(dk.InvalidArgument, match=message):
        call(*tensors([IMAGE, (4, 3, 3, 3)], place, channels_last=False))


def test_merged_statistics_are_sent_to_the_distributed_layer():
    with pytest.raises(dk.Unsupported, match="SyncBatchNorm"):
        ours.batch_norm_training(torch.ones(2, 3), statistics=(torch.zeros(3), torch.ones(3), 4))
